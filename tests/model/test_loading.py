import json
import mmap
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rl.model.files.shards import Share
from rl.model.loading import empty_model, load_model
from tests.support.models import ARCHITECTURES, build_model, build_wide_model

EXPERTS = ARCHITECTURES["llama"] | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {"llama": {}, "gpt2": {}, "gemma2": {}, "mamba": {}, "qwen3_moe": EXPERTS}


def store_as(folder, dtype):
    file = folder / "model.safetensors"
    save_file({name: tensor.to(dtype) for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    return folder


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", MODELS)
def test_a_model_holds_what_transformers_loads_in_any_precision_and_share(tmp_path, architecture, stored_as):
    folder = store_as(build_model(tmp_path, architecture, **MODELS[architecture]), stored_as)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected, matrices = (
        tensors_of(model),
        {name for name, each in model.named_parameters() if each.dim() > 1},
    )
    torch.testing.assert_close(tensors_of(load_model(folder, "cpu")), expected, rtol=0, atol=0)

    rounded = {name: each.bfloat16() if name in matrices else each for name, each in expected.items()}
    torch.testing.assert_close(tensors_of(load_model(folder, "cpu", torch.bfloat16)), rounded, rtol=0, atol=0)

    shapes = frozenset(expected[name].shape for name in matrices)
    shares = [tensors_of(load_model(folder, "cpu", share=Share(rank, 2, shapes))) for rank in range(2)]
    for name in matrices:
        halves = [share[name].chunk(2)[rank] for rank, share in enumerate(shares)]
        assert torch.equal(torch.cat(halves), expected[name])
        assert not shares[0][name].chunk(2)[1].any()
    assert {name: each.shape for name, each in tensors_of(empty_model(folder)).items()} == {
        name: each.shape for name, each in expected.items()
    }


MEASURE = """
import json, pathlib, re, sys, torch
from rl.model.loading import empty_model, load_model
from rl.model.files.shards import Share

def resident(kind):
    return int(re.search(kind + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024

folder, peaks = pathlib.Path(sys.argv[1]), []
shapes = frozenset(each.shape for each in empty_model(folder).parameters() if each.dim() > 1)
for share in Share(), Share(), Share(1, 4, shapes):
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    peaks.append((load_model(folder, "cpu", torch.bfloat16, share), resident("VmHWM") - before))
print(json.dumps([peak for _, peak in peaks[1:]]))
"""


@pytest.mark.skipif(sys.platform != "linux" or mmap.PAGESIZE > 4096, reason="counts small pages in /proc")
def test_loading_needs_little_more_memory_than_what_is_kept(tmp_path):
    folder = store_as(build_wide_model(tmp_path, num_hidden_layers=24), torch.bfloat16)
    size = (folder / "model.safetensors").stat().st_size
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, folder], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    whole, quarter = json.loads(done.stdout)
    assert size < whole < 1.3 * size
    assert quarter < 0.5 * size
