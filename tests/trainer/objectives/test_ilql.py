"""ILQL's loss, and SFT's, which is one of its terms."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from rl.core.records import Trace
from rl.model.loading import load_model
from rl.trainer.batching.segments import Windows, tile
from rl.trainer.config import ILQLConfig
from rl.trainer.objectives.ilql import ILQLInputs, ilql_losses
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    plain_scores,
    plain_states,
    randomise,
    relative_error,
    train,
    weights_of,
)

STILL = {"lr": 0.0, "max_norm": 0.0}


def untempered():
    return [replace(sample, rollout=replace(sample.rollout, temperature=1.0)) for sample in make_batch()]


def test_the_loss_by_hand():
    values = torch.tensor([0.5, 1.0], requires_grad=True)
    inputs = ILQLInputs(
        logprobs=torch.tensor([-1.0, -2.0]),
        q=torch.tensor([[0.4, 1.0], [1.9, 4.0]]),
        q_logprobs=torch.tensor([[-1.0, -3.0], [-2.0, -4.0]]),
        target_q=torch.tensor([1.5, -1.0]),
        values=values,
        next_values=values[1] * torch.tensor([1.0, 0.0]),
        rewards=torch.tensor([0.0, 2.0]),
    )
    result = ilql_losses(ILQLConfig(gamma=0.9), inputs)
    assert result.metrics["loss/q"].tolist() == pytest.approx([0.25 + 1, 1 + 4])
    assert result.metrics["loss/v"].tolist() == pytest.approx([0.7 * 1, 0.3 * 4])
    assert result.losses.tolist() == pytest.approx([1.25 + 0.7 + 0.3 + 1, 5 + 1.2 + 0.7 + 2])
    result.losses.sum().backward()
    assert values.grad.tolist() == pytest.approx([-1.4, 1.2])


@pytest.mark.parametrize("windows", [None, Windows(4, 2)])
def test_the_gradient_equals_the_textbooks_also_across_the_edges_of_windows(tiny_model, windows):
    keys = {"max_seq_len": 4, "burn_in_len": 2, "micro_batch_tokens": 9} if windows else {}
    trainer, samples = make_trainer(tiny_model, algorithm="ilql", optim=STILL, **keys), untempered()
    model, heads, total = load_model(tiny_model, "cpu"), randomise(trainer.heads), 0
    for sample in samples:
        traces = [
            Trace(ids, tuple(at in positions for at in range(len(ids))), (0.0,) * len(ids))
            for trace in sample.rollout.traces
            for ids, positions in tile(trace, windows or Windows(len(trace.token_ids), 0))
        ]
        rollout = replace(sample.rollout, traces=traces)
        states = plain_states(model, rollout)
        actions = torch.cat([torch.tensor(trace.token_ids)[list(trace.trainable)] for trace in traces])
        taken, values = (range(len(actions)), actions), heads.v(states)[:, 0]
        aims = torch.cat([0.99 * values[1:].detach(), torch.tensor([sample.advantage])])
        gaps = torch.minimum(*(head(states)[taken] for head in heads.target_q)).detach() - values
        total += ((0.7 - (gaps < 0).float()).abs() * gaps**2).sum() - plain_scores(model, rollout)[0].sum()
        for q in (head(states) for head in heads.q):
            total += ((q[taken] - aims) ** 2).sum() + 0.1 * cross_entropy(q, actions, reduction="sum")
    (total / 35).backward()

    assert train(trainer, samples)["loss"] == pytest.approx(total.item() / 35, rel=1e-5)
    assert relative_error(gradient_of(trainer.model), gradient_of(model)) < 1e-4
    assert relative_error(gradient_of(trainer.heads), gradient_of(heads)) < 1e-4


def test_the_targets_move_by_their_rate_at_their_interval_and_not_on_a_skipped_step(tiny_model):
    ilql = {"target_interval": 2, "target_rate": 0.25}
    trainer = make_trainer(tiny_model, algorithm="ilql", optim={"lr": 0.01}, ilql=ilql)
    start = weights_of(trainer.heads.target_q)
    train(trainer, untempered(), step=1)
    assert torch.equal(weights_of(trainer.heads.target_q), start)
    train(trainer, untempered(), step=2)
    moved = weights_of(trainer.heads.target_q) - start
    assert relative_error(moved, 0.25 * (weights_of(trainer.heads.q) - start)) < 1e-4

    assert train(trainer, [], step=4)["skipped"] == 1
    assert torch.equal(weights_of(trainer.heads.target_q) - start, moved)


def test_a_saved_model_opens_with_from_pretrained_and_a_next_stage_goes_on_from_its_heads(
    tiny_model, tmp_path
):
    trainer = make_trainer(tiny_model, algorithm="ilql", optim={"lr": 0.01})
    train(trainer, untempered())
    trainer.save_model(tmp_path)
    assert torch.equal(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path)), weights_of(trainer.model))
    assert torch.equal(weights_of(make_trainer(tmp_path, algorithm="ilql").heads), weights_of(trainer.heads))


def test_sft_is_the_cross_entropy_of_the_answers_alone(tiny_model):
    trainer, model = make_trainer(tiny_model, algorithm="sft", optim=STILL), load_model(tiny_model, "cpu")
    samples = [make_sample(make_trace(*pair), advantage=0.0) for pair in [([1, 2], [3, 4]), ([1, 5, 6], [7])]]
    labels = torch.tensor([[-100, -100, 3, 4], [-100, -100, -100, 7]])
    expected = model(torch.tensor([[1, 2, 3, 4], [1, 5, 6, 7]]), labels=labels).loss
    expected.backward()
    assert train(trainer, samples)["loss"] == pytest.approx(expected.item())
    assert relative_error(gradient_of(trainer.model), gradient_of(model)) < 1e-5
