"""The GPU path of full-sized models on the meta device, where a tensor has a shape and no numbers.

Run as a program, it compiles their kernels for a GPU that need not be there, and prints what it built.
"""

import json
import sys
from unittest import mock

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from rl.model.files.adapter_files import Factors
from rl.server.engine.cuda import model as graph_model
from rl.server.engine.forward.layers import Linear
from rl.server.engine.forward.prefixes import BLOCK_SIZE, Block, Node
from tests.support.interpreter import Recording

_MATRIX = ("grid", "INPUTS", "OUTPUTS", "PAIRS_A_ROW")
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# Name: architecture, layers, vocabulary, and the sizes above.
# Those of experts and of recurrent layers are the configs' defaults.
MODELS = {
    "Llama 3.1 8B": ("llama", 32, 128256, 4096, 14336, 32, 8, 128),
    "Qwen2.5 0.5B": ("qwen2", 24, 151936, 896, 4864, 14, 2, 64),
    "Qwen3 4B": ("qwen3", 36, 151936, 2560, 9728, 32, 8, 128),
    "Gemma 2 9B": ("gemma2", 42, 256000, 3584, 14336, 16, 8, 256),
    "Phi-3 mini": ("phi3", 32, 32064, 3072, 8192, 32, 32, 96),
    "OLMo 3 7B": ("olmo3", 32, 100278, 4096, 11008, 32, 32, 128),
    "Qwen3 30B-A3B": ("qwen3_moe", 48, 151936, 2048, 6144, 32, 4, 128),
    "gpt-oss-120b": ("gpt_oss", 36, 201088, 2880, 2880, 64, 8, 64),
    "GLM-4.5-Air": ("glm4_moe", 46, 151552, 4096, 10944, 96, 8, 128),
    "Qwen3.5 4B": ("qwen3_5_text", 32, 248320, 2560, 9216, 16, 4, 256),
    "Bamba 9B": ("bamba", 32, 128256, 4096, 14336, 32, 8, 128),
}


def build(name, dtype, layers=None, rank=0):
    """A `GraphModel`. With a rank, each matrix of its layers has an adapter."""
    architecture, depth, vocabulary, *sizes = MODELS[name]
    sizes = dict(zip(_SIZES, sizes, strict=True), norm_topk_prob=True)
    config = AutoConfig.for_model(
        architecture, num_hidden_layers=layers or depth, vocab_size=vocabulary, **sizes
    )
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    model = graph_model.GraphModel(stock, 128)
    for layer in stock.base_model.modules():
        if rank and isinstance(layer, Linear):
            weight = layer._parts[0]
            layer.adapt(Factors(weight.new_empty(rank, weight.shape[1]), weight.new_empty(len(weight), rank)))
    return model


def decoding(lengths):
    """The next token of some sequences of these lengths."""
    tables = [
        tuple(range(100 * row, 100 * row + length // BLOCK_SIZE + 1)) for row, length in enumerate(lengths)
    ]
    return [Node(1, length, Block(table)) for length, table in zip(lengths, tables, strict=True)]


@torch.inference_mode()
def captured_calls(model, nodes):
    """The device calls in the graph that a `GraphModel` would replay for these tokens."""
    recordings = []

    def run(rows, work, is_trial):
        recordings[:] = Recording(), Recording()
        for recording in recordings:
            with recording:
                work()

    with mock.patch.object(graph_model, "Graphs", lambda: mock.Mock(run=run)):
        model.run(model.new_store(4096, 256), nodes, [], range(min(len(nodes), 128)))
    return recordings[1].calls


def compile_kernels(name, dtype, capability, only=None):
    """Through Triton's own launcher, so that the arguments are specialised as they would be on the GPU."""
    driver = mock.Mock(get_current_device=lambda: capability)
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    model, built = build(name, dtype, layers=2, rank=8), {}
    for rows in (32, 512):
        for call in captured_calls(model, decoding([70] * rows)):
            if isinstance(call.args[0], triton.JITFunction) and (not only or call.args[0].__name__ in only):
                # Of the products that differ only in the size of their matrix, one stands for all.
                options = [value for key, value in call.keywords.items() if key not in _MATRIX]
                if (kind := (call.args[0], *options)) not in built:
                    built[kind] = call(warmup=True)
    return built.values()


if __name__ == "__main__":
    for name, dtype, *options in json.loads(sys.argv[1]):
        for kernel in compile_kernels(name, getattr(torch, dtype), *options):
            facts = {"model": name, "dtype": dtype, "kernel": kernel.name, "size": len(kernel.asm["cubin"])}
            uses = [word for word in ("wgmma", "tf32", "cp.async", "atom.") if word in kernel.asm["ptx"]]
            print(json.dumps({**facts, "shared": kernel.metadata.shared, "uses": uses}))
