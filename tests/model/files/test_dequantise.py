import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, MetalConfig, Mxfp4Config

from rl.core.config import ModelConfig
from rl.core.errors import UserError
from rl.model.files.dequantise import plain_tensors
from rl.model.files.source import resolve_model
from rl.model.loading import load_model
from rl.model.weights import named_weights, write_weights
from tests.support import sources
from tests.support.architectures import build_family
from tests.support.models import build_model
from tests.support.sources import quantise_fp8, store, tensors_in

LAYER = "model.layers.0.mlp.up_proj"


def fp8_experts(folder):
    quantise_fp8(build_family(folder, "qwen3_moe"))
    return FineGrainedFP8Config(dequantize=True)


def mxfp4(folder):
    sources.build_mxfp4(folder)
    return Mxfp4Config(dequantize=True)


def metal(folder):
    tensors = tensors_in(build_model(folder))
    tensors[f"{LAYER}.weight"] = torch.randint(-(2**31), 2**31, (64, 4)).int().view(torch.uint32)
    tensors |= {f"{LAYER}.scales": torch.rand(64, 2), f"{LAYER}.qbiases": torch.randn(64, 2)}
    store(folder, tensors, quantization_config={"quant_method": "metal", "bits": 4, "group_size": 16})
    return MetalConfig(dequantize=True)


@pytest.mark.parametrize("build", [fp8_experts, mxfp4, metal])
def test_a_known_method_gives_what_transformers_makes_of_it_and_is_saved_plain(tmp_path, caplog, build):
    source, out = tmp_path / "source", tmp_path / "out"
    undo = build(source)
    expected = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, quantization_config=undo, device_map="cpu"
    ).float()
    resolve_model(ModelConfig(name=str(source)))
    assert f"is quantised with {undo.quant_method.value}" in caplog.text
    model = load_model(source, "cpu")
    torch.testing.assert_close(named_weights(model), named_weights(expected), rtol=0, atol=0)
    write_weights(model, out)
    assert "quantization_config" not in (out / "config.json").read_text()
    saved = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(named_weights(saved), named_weights(expected), rtol=0, atol=0)


def test_short_last_blocks_and_layers_that_are_never_loaded_are_undone_too(tmp_path):
    source = sources.build_multimodal(tmp_path / "source", "qwen3_5")
    # 32 rows are two blocks of 24 and 8, and not two of 16.
    meant = quantise_fp8(source, block=24)
    write_weights(load_model(source, "cpu"), tmp_path / "out")
    saved = tensors_in(tmp_path / "out")
    assert saved.keys() == meant.keys() and saved["mtp.fc.weight"].dtype == torch.bfloat16
    assert all(torch.equal(tensor, meant[name].to(tensor.dtype)) for name, tensor in saved.items())


def words(*numbers):
    return torch.tensor(numbers, dtype=torch.uint32).view(torch.int32)


@pytest.mark.parametrize(
    ("weights", "parts", "expected"),
    [
        (
            {"type": "float", "num_bits": 8},
            {
                "weight": torch.tensor([[1.0, -2], [3, 4]]).to(torch.float8_e4m3fn),
                "weight_scale": [[2], [0.5]],
            },
            [[2, -4], [1.5, 2]],
        ),
        (
            {"type": "int", "num_bits": 8},
            {"weight": torch.tensor([[5, -3]]).char(), "weight_scale": [2.0], "weight_zero_point": [1]},
            [[8, -8]],
        ),
        (
            {"type": "int", "num_bits": 4, "group_size": 4},
            {"weight_packed": words([0x00F0A987]), "weight_scale": [[1, 0.5]], "weight_shape": [1, 6]},
            [[-1, 0, 1, 2, -4, 3.5]],
        ),
        (
            {"type": "float", "num_bits": 4, "group_size": 2},
            {
                "weight_packed": torch.tensor([[0x71, 0x3A]]).byte(),
                "weight_scale": [[4.0, 8]],
                "weight_global_scale": [2.0],
            },
            [[1, 12, -4, 6]],
        ),
    ],
    ids=["fp8", "int8", "int4", "nvfp4"],
)
def test_the_formats_of_compressed_tensors(tmp_path, weights, parts, expected):
    (tmp_path / "config.json").write_text("{}")
    tensors = {f"layer.{name}": torch.as_tensor(part) for name, part in {**parts, "input_scale": 1.0}.items()}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    plain = plain_tensors(store(tmp_path, tensors, quantization_config=settings))
    assert {name: tensor.read().tolist() for name, tensor in plain.items()} == {"layer.weight": expected}


@pytest.mark.parametrize(
    ("settings", "extra", "message"),
    [
        ({"quant_method": "awq"}, {}, "with awq"),
        ({"quant_method": "own"}, {}, "with own"),
        ({"load_in_4bit": True}, {}, "a method that has no name"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, {}, "rotated"),
        (None, {}, f"does not name .see {LAYER}.weight"),
        ({"quant_method": "fp8"}, {}, f"variant of fp8 .see {LAYER}.weight"),
        ({"quant_method": "fp8"}, {"weight_scale": 1.0, "weight_g_idx": 1}, "weight_g_idx"),
    ],
)
def test_what_cannot_be_undone_is_refused(tiny_model, tmp_path, settings, extra, message):
    tensors = tensors_in(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    tensors[f"{LAYER}.weight"] = tensors[f"{LAYER}.weight"].to(torch.float8_e4m3fn)
    tensors |= {f"{LAYER}.{name}": torch.tensor(value) for name, value in extra.items()}
    with pytest.raises(UserError, match=message):
        load_model(store(folder, tensors, quantization_config=settings), "cpu")
