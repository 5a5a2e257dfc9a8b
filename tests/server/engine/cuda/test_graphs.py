"""What can be shown of full-sized models without a GPU: a pass's calls, and that its kernels compile."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from rl.server.engine.sampling import Draw, SamplingParams, _draw_rows
from tests.support.dry_passes import build, captured_calls, decoding
from tests.support.interpreter import Recording

SHARED_MEMORY = 99 * 1024  # Of an A10 or an RTX 4090. An H100 has more.
EXPERT_KERNELS = ["route", "group_pairs", "expert_product", "mix_pairs"]
RECURRENT_KERNELS = ["convolution", "scan", "gated_norm"]


@pytest.fixture
def device():
    """Nothing is emulated here."""


def describe(calls):
    """The calls with each tensor's shape in its place."""
    parts = [(call.func, call.args, call.keywords) for call in calls]
    parts = [
        describe(args[1:]) if func.__name__ == "_compute_into" else (func, args, more)
        for func, args, more in parts
    ]
    return tree_map_only(torch.Tensor, lambda tensor: (tuple(tensor.shape), tensor.stride()), parts)


@pytest.mark.parametrize(
    "name", ["Llama 3.1 8B", "Qwen3 4B", "Gemma 2 9B", "gpt-oss-120b", "GLM-4.5-Air", "Qwen3.5 4B"]
)
def test_a_pass_never_waits_and_makes_the_same_few_calls_whatever_its_tokens(name):
    """A meta tensor has no numbers to read, and the recording refuses a copy from the host."""
    two, four = (build(name, torch.bfloat16, layers, rank=16) for layers in (2, 4))
    calls = captured_calls(two, decoding([5] * 17))
    assert describe(calls) == describe(captured_calls(two, decoding(range(1, 6000, 190))))
    assert describe(calls) != describe(captured_calls(two, decoding([5] * 33)))
    assert 10 < (len(captured_calls(four, decoding([5] * 17))) - len(calls)) / 2 < 40


@pytest.mark.parametrize(
    "work", [torch.Tensor.item, torch.nonzero, lambda x: x[x > 0], lambda x: x * torch.tensor([2.0])]
)
def test_the_recording_refuses_what_a_graph_cannot_hold(work):
    on_device = torch.ones(1)
    with pytest.raises(RuntimeError, match=r"waits for the device|copies from the host"), Recording():
        work(on_device)


@pytest.mark.parametrize("ranked", [False, True])
def test_drawing_reads_nothing_on_the_host_but_ids_and_logprobs(ranked):
    draws = [Draw(torch.empty(151936, device="meta"), SamplingParams(alternatives=5), 0.5)] * 32
    assert _draw_rows(draws, ranked).shape == (32, 6, 2)


def test_the_kernels_compile_for_an_h100(tmp_path):
    wanted = [("Gemma 2 9B", "bfloat16", 90), ("Phi-3 mini", "float32", 90)]
    wanted += [(name, "bfloat16", 90, EXPERT_KERNELS) for name in ("GLM-4.5-Air", "gpt-oss-120b")]
    wanted += [(name, "bfloat16", 90, RECURRENT_KERNELS) for name in ("Qwen3.5 4B", "Bamba 9B")]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.dry_passes", json.dumps(wanted)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=280).stdout
    built = [json.loads(line) for line in printed.splitlines()]
    assert len({(each["kernel"], each["dtype"]) for each in built}) == 5 * 2 + len(
        EXPERT_KERNELS + RECURRENT_KERNELS
    )
    for each in built:
        assert each["size"] > 0 and each["shared"] <= SHARED_MEMORY
        # TF32 would round float32's inputs, and atomic sums have no fixed order.
        assert not {"tf32", "atom."} & set(each["uses"])
        multiplies = each["kernel"] in ("product", "expert_product", "attention")
        assert ("wgmma" in each["uses"]) == (multiplies and each["dtype"] == "bfloat16")
