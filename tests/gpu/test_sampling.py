"""The embedded server at a real model's size, where a GPU has many kernels to choose from."""

import pytest

from rl.server.engine.batched import BatchedRunner
from rl.server.engine.generation import SequenceRequest
from rl.server.engine.sampling import SamplingParams
from tests.server.engine.test_engine import crowd, prompt, sample, sample_cold_and_alone, start
from tests.support.models import build_wide_model

pytestmark = pytest.mark.gpu

MODELS = {
    "SmolLM2-135M": {"num_hidden_layers": 30, "vocab_size": 49152},
    "two layers of Qwen3-1.7B": {
        "architecture": "qwen3",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "initializer_range": 0.02,
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_batched_and_the_same_alone_or_crowded_and_cold_or_warm(tmp_path, name):
    path = build_wide_model(tmp_path, **MODELS[name])
    # Softmax changes its kernel with the length of a row.
    orders = [
        *crowd(),
        *(SequenceRequest(prompt(length, 99), length, 3, SamplingParams()) for length in (1023, 1100, 2300)),
    ]
    with start(path) as engine:
        assert isinstance(engine.model.runner, BatchedRunner)
        crowded = sample(engine, orders)
        assert sample(engine, orders[::-1])[::-1] == crowded
        assert sample_cold_and_alone(engine, path, orders[::2]) == crowded[::2]
