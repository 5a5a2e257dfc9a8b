from dataclasses import replace

import pytest
import torch

from rl.core.stateful import Slot
from rl.model.loading import load_model
from rl.trainer.config import PPOConfig
from rl.trainer.errors import StepCancelled
from rl.trainer.objectives.ppo import KLControl, generalised_advantages, value_losses, whiten
from tests.support.models import build_model
from tests.support.samples import (
    SetAfter,
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    plain_scores,
    plain_states,
    randomise,
    relative_error,
    saved_files,
    train,
)

ADAPTIVE = {"optim": {"lr": 0.01}, "ppo": {"minibatches": 2, "kl_target": 0.01, "kl_horizon": 10}}


def rewarded():
    return [
        replace(sample, rollout=replace(sample.rollout, reward=sample.advantage)) for sample in make_batch()
    ]


def test_gae_by_hand():
    rewards, values = torch.tensor([0.0, -0.1, 1.0]), torch.tensor([0.5, 0.2, 0.4])
    # The surprises are -0.32, 0.06 and 0.6, and each step back multiplies by 0.45.
    advantages = generalised_advantages(rewards, values, gamma=0.9, lam=0.5)
    assert advantages.tolist() == pytest.approx([-0.1715, 0.33, 0.6])


def test_whitening_by_hand_and_of_a_single_token():
    assert whiten(torch.tensor([1.0, 3.0, 5.0])).tolist() == pytest.approx([-1, 0, 1])
    assert whiten(torch.tensor([7.0])).tolist() == [0]


def test_the_value_clip_stops_only_moves_toward_the_return():
    values = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    losses = value_losses(values, torch.zeros(3), torch.ones(3), clip=0.2)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.5])


@pytest.mark.parametrize(("kl", "coefficient"), [(60, 0.102), (6.6, 0.101), (0, 0.098), (float("nan"), 0.1)])
def test_the_kl_weight_moves_toward_its_target_at_a_bounded_rate(kl, coefficient):
    control = KLControl(PPOConfig(kl_coef=0.1, kl_target=6, kl_horizon=100))
    control.adapt(kl, rollouts=10)
    assert control.coefficient == pytest.approx(coefficient)


@pytest.mark.parametrize("limits", [{}, {"micro_batch_size": 1}])
def test_three_epochs_equal_the_textbooks_on_plain_rows(tiny_model, tmp_path, limits):
    moved, samples = build_model(tmp_path, seed=1), rewarded()
    optim, ppo = {"type": "sgd", "lr": 0.05, "momentum": 0, "max_norm": 0}, {"epochs": 3, "kl_coef": 0.5}
    trainer = make_trainer(tiny_model, algorithm="ppo", weights=moved, optim=optim, ppo=ppo, **limits)
    model, reference, head = load_model(moved, "cpu"), load_model(tiny_model, "cpu"), randomise(trainer.heads)

    def forward(model):
        logprobs = [plain_scores(model, sample.rollout)[0] for sample in samples]
        return logprobs, [head(plain_states(model, sample.rollout)) for sample in samples]

    with torch.no_grad():
        old, old_values = forward(model)
        advantages = []
        for sample, own, theirs, values in zip(samples, old, forward(reference)[0], old_values, strict=True):
            rewards = -0.5 * (own - theirs)
            rewards[-1] += sample.rollout.reward
            advantages.append(generalised_advantages(rewards, values, gamma=1, lam=0.95))
        old, old_values, advantages = map(torch.cat, (old, old_values, advantages))
    traces = [trace for sample in samples for trace in sample.rollout.traces]
    sampler = torch.cat([torch.tensor(trace.logprobs)[list(trace.trainable)] for trace in traces])
    returns, weighted = advantages + old_values, whiten(advantages) * (old - sampler).exp().clamp(max=4)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        logprobs, values = map(torch.cat, forward(model))
        ratios = (logprobs - old).exp()
        policy = -torch.minimum(ratios * weighted, ratios.clamp(0.8, 1.2) * weighted)
        (policy + value_losses(values, old_values, returns, 0.2)).mean().backward()
        optimizer.step()

    metrics = train(trainer, samples)
    assert metrics["clip_share"] > 0
    assert relative_error(gradient_of(trainer.model), gradient_of(model)) < 1e-3
    assert relative_error(gradient_of(trainer.heads), gradient_of(head)) < 1e-3


def test_a_cancelled_step_changes_nothing_or_is_done_whole(tiny_model, tmp_path):
    trainer, samples = make_trainer(tiny_model, algorithm="ppo", **ADAPTIVE), rewarded()
    twin = make_trainer(tiny_model, algorithm="ppo", **ADAPTIVE)
    train(trainer, samples), train(twin, samples), train(twin, samples, step=2)
    before = saved_files(trainer, tmp_path / "before")
    for look in range(20):
        trainer.cancelled = SetAfter(look)
        try:
            trainer.step(samples, 2)
            break
        except StepCancelled:
            assert saved_files(trainer, tmp_path / str(look)) == before
    assert look >= 3
    assert saved_files(trainer, tmp_path / "after") == saved_files(twin, tmp_path / "twin") != before


def test_a_resume_keeps_the_adapted_factor_and_takes_a_new_kl_coef(tiny_model, tmp_path):
    first = make_trainer(tiny_model, algorithm="ppo", **ADAPTIVE)
    train(first, rewarded())
    saved_files(first, tmp_path)
    second = make_trainer(tiny_model, algorithm="ppo", ppo={**ADAPTIVE["ppo"], "kl_coef": 1.0})
    for name, part in second.parts().items():
        part.restore(Slot(tmp_path, name))
    # Seven rollouts at a KL of 0, over a horizon of ten.
    assert train(second, rewarded(), step=2)["kl/coef"] == pytest.approx(1 - 0.2 * 0.7)


def test_a_batch_is_cut_into_as_many_minibatches_as_configured(tiny_model, monkeypatch):
    trainer, sizes = make_trainer(tiny_model, algorithm="ppo", ppo={"minibatches": 12, "epochs": 1}), []
    monkeypatch.setattr(trainer, "forward_backward", lambda batch, _: sizes.append(len(batch.segments)))
    train(trainer, [make_sample(make_trace([1], [token])) for token in range(32)])
    assert sizes == [3] * 8 + [2] * 4


def test_the_kl_factor_stays_on_a_skipped_step(tiny_model):
    trainer, good = make_trainer(tiny_model, algorithm="ppo", **ADAPTIVE), rewarded()
    poisoned = [replace(sample, rollout=replace(sample.rollout, reward=3e38)) for sample in good]
    skipped = train(trainer, poisoned)
    assert skipped["skipped"] == 1
    assert train(trainer, good, 2)["kl/coef"] == skipped["kl/coef"] != train(trainer, good, 3)["kl/coef"]
