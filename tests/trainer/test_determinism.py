"""A GPU's strict mode, on a CPU: what it cannot order must not end a run."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from rl.trainer.determinism import MODES
from tests.support.samples import make_batch, make_trainer, train, weights_of


@pytest.mark.parametrize(("from_length", "is_foreseen"), [(1, True), (9, False)])
def test_an_unordered_operation_is_named_and_the_step_is_made(
    tiny_model, monkeypatch, from_length, is_foreseen
):
    plain, forward = make_trainer(tiny_model), LlamaDecoderLayer.forward
    expected = train(plain, make_batch())

    def with_put(self, states, **rest):
        if states.shape[1] >= from_length:
            torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))
        return forward(self, states, **rest)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", with_put)
    monkeypatch.setitem(MODES, "cpu", "error")
    trainer = make_trainer(tiny_model)
    assert (trainer.inexact_reason is not None) == is_foreseen
    assert train(trainer, make_batch()) == expected
    assert torch.equal(weights_of(trainer.model), weights_of(plain.model))
    assert "needs put_" in trainer.inexact_reason
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_run_without_it_says_so_and_marks_its_checkpoints(run):
    result = run("run", "--max-steps", 1, "--ckpt", "--no-trainer.deterministic").succeeded()
    assert "not be bit for bit: trainer.deterministic is off" in result.output
    assert result.saved(1, "manifest.json")["exact"] is False
