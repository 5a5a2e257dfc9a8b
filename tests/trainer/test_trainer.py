import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from rl.core.errors import UserError
from rl.core.records import Trace
from rl.core.stateful import Slot
from rl.model.loading import load_model
from rl.trainer.errors import StepCancelled, StepFailed
from tests.support.models import ARCHITECTURES, build_model
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    plain_scores,
    saved_files,
    train,
    weights_of,
)


def save(trainer, root):
    for name, part in trainer.parts().items():
        part.snapshot()(Slot(root, name))
    return root


def restore(trainer, root):
    for name, part in trainer.parts().items():
        part.restore(Slot(root, name))
    return trainer


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_training_raises_what_was_rewarded_and_lowers_what_was_not(tiny_model):
    trainer = make_trainer(tiny_model, optim={"lr": 1e-2})
    good, bad = (make_sample(make_trace([1, 2], [token]), advantage=a) for token, a in ((7, 1.0), (8, -1.0)))
    for step in range(1, 31):
        train(trainer, [good, bad], step)
    assert plain_scores(trainer.model, good.rollout)[0].item() > -3
    assert plain_scores(trainer.model, bad.rollout)[0].item() < -7


@pytest.mark.parametrize(
    ("optim", "build"),
    [
        (
            {"betas1": 0.5, "betas2": 0.8},
            lambda parameters: torch.optim.AdamW(parameters, betas=(0.5, 0.8), weight_decay=0.1),
        ),
        (
            {"type": "sgd", "momentum": 0.5},
            lambda parameters: torch.optim.SGD(parameters, momentum=0.5, nesterov=True, weight_decay=0.1),
        ),
        ({"type": "sgd", "momentum": 0}, lambda parameters: torch.optim.SGD(parameters, weight_decay=0.1)),
    ],
)
def test_updates_equal_those_of_torchs_optimizer_on_the_clipped_gradient(tiny_model, optim, build):
    optim = {**optim, "lr": 0.03, "weight_decay": 0.1, "max_norm": 0.5}
    trainer = make_trainer(tiny_model, optim=optim, scheduler={"warmup_steps": 3})
    plain = load_model(tiny_model, "cpu")
    optimizer = build(plain.parameters())
    for step in (1, 2, 3):
        assert train(trainer, make_batch(step), step)["grad_norm"] > 0.5
        assert gradient_of(trainer.model).norm().item() == pytest.approx(0.5, rel=1e-4)
        for theirs, ours in zip(plain.parameters(), trainer.model.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        optimizer.param_groups[0]["lr"] = 0.01 * step
        optimizer.step()
        torch.testing.assert_close(weights_of(trainer.model), weights_of(plain), atol=1e-6, rtol=0)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_equal_weights_give_a_ratio_of_one_at_any_temperature(tmp_path, temperature):
    folder = build_model(tmp_path, initializer_range=0.2)
    end = 257  # Also the padding token.
    sample = make_sample(make_trace([1, end, 3], [4, 5, end]), temperature=temperature)
    logprobs, entropies = plain_scores(load_model(folder, "cpu"), sample.rollout)
    trace = replace(sample.rollout.traces[0], logprobs=(0, 0, 0, *logprobs.tolist()))
    metrics = train(make_trainer(folder), [make_sample(trace, temperature=temperature)])
    assert metrics["mismatch_kl"] < 1e-9
    assert metrics["entropy"] == pytest.approx(entropies.mean().item(), abs=1e-5)
    assert metrics["tokens/trained"] == 3


@pytest.mark.parametrize(
    ("reason", "samples"),
    [
        ("no_tokens", []),
        ("no_tokens", [make_sample(), make_sample(Trace((1, 2), (False, False), (0.0, 0.0)))]),
        ("no_signal", [make_sample(make_trace([1], [2]), advantage=0.0)]),
        ("non_finite", [make_sample(make_trace([1], [2], logprob=math.nan))]),
        ("non_finite", [make_sample(make_trace([1], [2]), advantage=1e38)]),
    ],
)
def test_a_step_that_cannot_train_is_a_counted_skip_that_leaves_no_trace(tiny_model, reason, samples):
    trainer, twin = (make_trainer(tiny_model, optim={"lr": 1e-2, "weight_decay": 0.1}) for _ in range(2))
    train(trainer, make_batch(1), 1)
    metrics = train(trainer, samples, 2)
    assert (metrics["skipped"], metrics[f"skips/{reason}"]) == (1, 1)
    assert all(map(math.isfinite, metrics.values()))
    assert train(trainer, make_batch(3), 3)["skipped"] == 0
    for step in (1, 3):
        train(twin, make_batch(step), step)
    assert torch.equal(weights_of(trainer.model), weights_of(twin.model))


@pytest.mark.parametrize("passes", [1, 7])
def test_a_cancelled_step_stops_after_its_pass_and_changes_nothing(tiny_model, tmp_path, passes):
    trainer, twin = (make_trainer(tiny_model, micro_batch_size=1) for _ in range(2))
    seen = []

    def count(*_):
        seen.append(None)
        if len(seen) == passes:
            trainer.cancelled.set()

    trainer.model.register_forward_hook(count)
    with pytest.raises(StepCancelled):
        trainer.step(make_batch(), 1)
    trainer.cancelled.clear()
    assert len(seen) == passes
    assert train(trainer, make_batch()) == train(twin, make_batch())
    assert files(save(trainer, tmp_path / "a")) == files(save(twin, tmp_path / "b"))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("architecture", "optimizer", "stop"),
    [("llama", "adamw", 0), ("llama", "adamw", 3), ("gpt2", "sgd", 3), ("mamba", "adamw", 3)],
)
def test_a_restored_trainer_equals_its_twin_byte_for_byte(tmp_path, architecture, optimizer, stop):
    folder = build_model(tmp_path / "start", architecture)
    config = {
        "optim": {"type": optimizer, "lr": 1e-2},
        "scheduler": {"type": "cosine", "warmup_steps": 2},
        "loss": {"kl_coef": 0.1},
    }

    def run(trainer, first, last):
        return [
            train(trainer, [] if step == 2 else make_batch(step), step) for step in range(first, last + 1)
        ]

    twin = make_trainer(folder, **config)
    run(twin, 1, stop)
    snapshots = {name: part.snapshot() for name, part in twin.parts().items()}
    expected = run(twin, stop + 1, 5)
    # Written only after the twin has moved on, as a background save is.
    for name, write in snapshots.items():
        write(Slot(tmp_path / "stopped", name))

    resumed = restore(make_trainer(folder, **config), tmp_path / "stopped")
    assert run(resumed, stop + 1, 5) == expected
    assert expected[-1]["kl"] > 0
    assert files(save(resumed, tmp_path / "a")) == files(save(twin, tmp_path / "b"))


@pytest.mark.usefixtures("two_threads")
def test_threads_do_not_race_over_the_gradient_of_a_mixture_of_experts(tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 8, "hidden_size": 128}
    folder = build_model(tmp_path, "qwen3_moe", **{**ARCHITECTURES["llama"], **experts})
    trainer, gradients = make_trainer(folder, optim={"lr": 0}), set()
    for _ in range(6):
        train(trainer, [make_sample(make_trace(range(200), [1, 2]))])
        gradients.add(gradient_of(trainer.model).numpy().tobytes())
    assert len(gradients) == 1


def test_a_changed_learning_rate_takes_effect_on_a_resume(tiny_model, tmp_path):
    first = make_trainer(tiny_model, optim={"lr": 1e-2})
    train(first, make_batch(1), 1)
    resumed = restore(make_trainer(tiny_model, optim={"lr": 3e-2}), save(first, tmp_path))
    before = weights_of(first.model)
    train(first, make_batch(2), 2)
    assert train(resumed, make_batch(2), 2)["lr"] == 3e-2
    torch.testing.assert_close(weights_of(resumed.model) - before, 3 * (weights_of(first.model) - before))


@pytest.mark.parametrize(
    ("model", "optim", "lost", "reason"),
    [
        ({}, {"type": "sgd"}, None, "is adamw, and this run's is sgd"),
        ({"intermediate_size": 48}, {}, None, r"shape \[32, 64\]"),
        ({"num_hidden_layers": 1}, {}, None, "absent in this run"),
        ({}, {}, "optimizer.safetensors", "is absent in"),
        ({}, {}, "state.json", "Cannot read"),
    ],
)
def test_optimizer_state_that_does_not_fit_is_refused(tiny_model, tmp_path, model, optim, lost, reason):
    slot = Slot(save(make_trainer(tiny_model), tmp_path / "saved"), "optimizer")
    if lost:
        (slot.state / lost).unlink()
    other = make_trainer(build_model(tmp_path / "other", **model), optim=optim)
    with pytest.raises(UserError, match=f"{reason}.*--ckpt.skip-optimizer"):
        other.parts()["optimizer"].restore(slot)


def test_a_half_precision_model_trains_and_is_saved_in_full_precision(tmp_path):
    folder = build_model(tmp_path / "start", dtype="bfloat16")
    trainer = make_trainer(folder, optim={"lr": 1e-6})
    train(trainer, make_batch())
    trainer.save_model(tmp_path / "out")
    saved = weights_of(load_model(tmp_path / "out", "cpu"))
    assert torch.equal(saved, weights_of(trainer.model))
    assert (saved != weights_of(load_model(folder, "cpu"))).float().mean() > 0.99
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_pass_that_fails_before_the_first_update_leaves_the_trainer_whole(tiny_model, tmp_path, algorithm):
    trainer = make_trainer(tiny_model, algorithm=algorithm, micro_batch_tokens=16, optim={"lr": 0.01})
    train(trainer, make_batch())
    before, passes = saved_files(trainer, tmp_path / "before"), iter(range(2))

    def run_out(*_):
        if next(passes, None) is None:
            raise torch.OutOfMemoryError("no room")

    trainer.model.model.layers[1].register_forward_pre_hook(run_out)
    with pytest.raises(StepFailed, match="OutOfMemoryError: no room") as failure:
        train(trainer, make_batch(1), 2)
    assert isinstance(failure.value.__cause__, torch.OutOfMemoryError)
    assert saved_files(trainer, tmp_path / "after") == before


def test_a_failure_after_the_first_update_does_not_claim_that_the_trainer_is_whole(tiny_model):
    trainer = make_trainer(tiny_model, algorithm="ppo", optim={"lr": 0.01}, loss={"entropy_coef": 0.1})
    before = weights_of(trainer.model)

    def run_out(*_):
        if not torch.equal(weights_of(trainer.model), before):
            raise torch.OutOfMemoryError("no room")

    trainer.model.model.layers[1].register_forward_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        train(trainer, make_batch())
