import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rl.model.loading import load_model
from rl.model.original import Original
from rl.model.weights import WeightLayout, named_weights
from rl.trainer.handover import HandOver, WeightWriter
from tests.support.models import ARCHITECTURES, build_model

FILE = "model.safetensors"


def writer_of(model):
    return WeightWriter(model, Original(model, Path(model.name_or_path)), rank=0)


def rounded(tensors):
    return {name: each.bfloat16() if each.dim() > 1 else each for name, each in tensors.items()}


@pytest.mark.parametrize("slot", [None, 0], ids=["file", "memory"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba", "mixtral"])
def test_matrices_are_rounded_and_named_as_the_server_wants(tmp_path, architecture, slot):
    # Odd sizes, after which a float32 tensor would be out of line.
    settings = {**ARCHITECTURES["llama"], "intermediate_size": 33} if architecture == "mixtral" else {}
    folder = build_model(tmp_path / "model", architecture, **settings)
    model = load_model(folder, "cpu")
    for as_published, expected in [(True, load_file(folder / FILE)), (False, named_weights(model))]:
        writer = writer_of(model)
        writer.write(tmp_path / "out", HandOver("bfloat16", as_published, slot))
        torch.testing.assert_close(load_file(tmp_path / "out" / FILE), rounded(expected), rtol=0, atol=0)
        assert (tmp_path / "out" / FILE).is_symlink() == (slot is not None)
        assert WeightLayout.of(model).read(tmp_path / "out").keys() == named_weights(model).keys()


def test_a_slot_is_written_over_and_leaves_the_others_alone(tiny_model, tmp_path):
    model = load_model(tiny_model, "cpu")
    writer = writer_of(model)
    for version, slot in enumerate([0, 1, 0]):
        named_weights(model)["model.norm.weight"].fill_(version)
        writer.write(tmp_path / str(version), HandOver(slot=slot))
    files = [tmp_path / str(version) / FILE for version in range(3)]
    assert [load_file(file)["model.norm.weight"][0] for file in files] == [2, 1, 2]
    del writer
    assert not any(file.exists() for file in files)


def test_without_shared_memory_the_weights_go_through_a_file(tiny_model, tmp_path, monkeypatch):
    def forbidden(name):
        raise PermissionError

    monkeypatch.setattr(os, "memfd_create", forbidden)
    writer_of(load_model(tiny_model, "cpu")).write(tmp_path, HandOver(slot=0))
    assert not (tmp_path / FILE).is_symlink()
    torch.testing.assert_close(load_file(tmp_path / FILE), load_file(tiny_model / FILE), rtol=0, atol=0)


def test_another_process_reads_a_slot_that_has_no_name_to_outlive_it(tiny_model, tmp_path):
    writer = writer_of(load_model(tiny_model, "cpu"))
    writer.write(tmp_path, HandOver(slot=0))
    script = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"
    read = subprocess.run([sys.executable, "-c", script, tmp_path / FILE], capture_output=True, check=True)
    assert read.stdout == (tmp_path / FILE).read_bytes()
    assert (tmp_path / FILE).stat().st_nlink == 0
