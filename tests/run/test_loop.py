"""The schedule, what a run writes, and callbacks."""

import asyncio
import json
import threading
from collections import Counter
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl.trainer.trainer import Trainer
from tests.support.faults import intercepting
from tests.support.runs import callbacks, read_rows, rl
from tests.support.server import running_server


@pytest.mark.any_device
def test_a_tiny_model_learns_and_its_final_folder_opens(run):
    result = run(
        "run", "--max-steps", 40, "--orchestrator.batch-size", 16, "--trainer.optim.lr", 0.01
    ).succeeded()
    rewards = [row["reward/mean"] for row in result.metrics]
    assert fmean(rewards[:3]) < 0.35
    assert fmean(rewards[-5:]) > 0.8
    assert AutoModelForCausalLM.from_pretrained(result.folder / "model").config.model_type == "llama"
    assert AutoTokenizer.from_pretrained(result.folder / "model").chat_template
    assert result.saved_steps == []


@pytest.mark.parametrize("async_level", [0, 1, 2])
@pytest.mark.parametrize("max_steps", [1, 2, 3])
def test_short_runs_end_with_a_full_queue_and_the_scheduled_versions(run, max_steps, async_level):
    result = run("run", "--max-steps", max_steps, "--async-level", async_level, "--ckpt").succeeded()
    assert result.saved_steps == [max_steps]
    for step in range(1, max_steps + 1):
        assert {row["policy_version"] for row in result.rollouts(step)} == {max(0, step - 1 - async_level)}
    queued = result.saved(max_steps, "state/queue/state.json")["batches"]
    assert [batch["step"] for batch in queued] == list(range(max_steps + 1, max_steps + async_level + 1))


def test_a_later_batch_is_sampled_while_a_step_trains(runner_for, tiny_model, monkeypatch):
    training, sampling, requests, overlapped = threading.Event(), threading.Event(), [], []
    step = Trainer.step

    def meet_the_sampler(self, *arguments):
        training.set()
        overlapped.append(sampling.wait(30))
        return step(self, *arguments)

    async def meet_the_trainer(body, app):
        requests.append(body)
        if len(requests) > 8:
            overlapped.append(await asyncio.to_thread(training.wait, 30))
            sampling.set()

    monkeypatch.setattr(Trainer, "step", meet_the_sampler)
    with running_server(tiny_model, wrap=intercepting(meet_the_trainer)) as base_url:
        runner_for(base_url)("run", "--max-steps", 2, "--async-level", 1).succeeded()
    assert overlapped == [True] * 10
    assert len({body["seed"] for body in requests}) == 16


def test_requests_in_flight_stay_within_the_bound(runner_for, tiny_model):
    flying = Counter()

    async def count(body, app):
        flying["now"] += 1
        flying["most"] = max(flying["most"], flying["now"])
        await asyncio.sleep(0.05)
        flying["now"] -= 1

    with running_server(tiny_model, wrap=intercepting(count)) as base_url:
        runner_for(base_url)("run", "--max-steps", 1, "--orchestrator.client.max-concurrent", 3).succeeded()
    assert 1 < flying["most"] <= 3


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_sampler_and_trainer_agree_at_equal_weights(run, temperature):
    flags = ["--max-steps", 3, "--async-level", 0, "--orchestrator.sampling.temperature", temperature]
    assert max(row["mismatch_kl"] for row in run("run", *flags).succeeded().metrics) < 1e-9


def test_heavy_filtering_keeps_the_save_cadence_and_the_ledger(run):
    flags = [
        "--buffer.type",
        "online-difficulty",
        "--buffer.min-reward",
        0.3,
        "--buffer.oversampling-factor",
        3,
    ]
    result = run(
        "run", "--max-steps", 10, "--ckpt.interval", 3, *flags, *callbacks(("Tally", {}))
    ).succeeded()
    assert result.saved_steps == [3, 6, 9, 10]
    assert len(result.saved(10, "state/callbacks/state.json")["Tally"]["steps"]) == 10

    from datasets import load_from_disk

    queue = result.saved(10, "state/queue/state.json")
    logged = Counter((row["draw"], row["status"]) for step in range(1, 11) for row in result.rollouts(step))
    queued = {entry["draw"] for batch in queue["batches"] for entry in batch["entries"]}
    rows = load_from_disk(result.folder / "checkpoints/step_10/buffer")
    held = [group["draw"] for cell in rows["rollouts"] for group in json.loads(cell)]
    assert sorted([*(draw for draw, _ in logged), *queued, *held]) == list(range(queue["draws"]))
    assert set(logged.values()) == {4}
    assert {status for _, status in logged} >= {"trained", "too_hard"}


def test_cut_off_completions_can_be_left_untrained(run):
    result = run("run", "--max-steps", 1, "--orchestrator.mask-truncated-completions").succeeded()
    statuses = {(row["finish_reason"], row["status"]) for row in result.rollouts(1)}
    assert ("length", "truncated") in statuses
    assert statuses <= {("length", "truncated"), ("stop", "trained")}


def test_the_saved_config_starts_the_same_run_and_holds_no_secret(run):
    first = run("run", "--max-steps", 2, "--ckpt.resume-step", "auto", "--log.level", "debug").succeeded()
    rl(f"@{first.folder / 'config.toml'}", "--output-dir", run.root / "again").succeeded()
    weights = "model/model.safetensors"
    assert (first.folder / weights).read_bytes() == (run.root / "again" / weights).read_bytes()
    assert "resume_step" not in (first.folder / "config.toml").read_text()
    assert not any(b"test-token" in path.read_bytes() for path in first.folder.rglob("*") if path.is_file())


def test_a_fresh_start_sets_the_earlier_run_aside_and_a_refused_one_touches_nothing(run):
    first = run("run", "--max-steps", 1, "--ckpt").succeeded()
    before = {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()}
    assert run("run", "--data", run.root / "absent.jsonl").status == 2
    assert {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()} == before

    second = run("run", "--max-steps", 2).succeeded()
    (aside,) = first.folder.glob("previous/*")
    assert str(aside) in second.output
    assert all(
        (aside / path.relative_to(first.folder)).read_bytes() == data for path, data in before.items() if data
    )


def test_callbacks_hear_every_event_and_can_ask_for_a_save_and_a_stop(run):
    hooks = callbacks(("Diary", {}), ("SaveAt", {"step": 1}), ("StopAt", {"step": 3}))
    result = run("run", "--max-steps", 9, "--eval.interval", 2, *hooks).succeeded()
    diary = read_rows(result.folder / "diary.jsonl")
    diary.remove(["save", "step_1", True])
    steps = [["step", 1], ["evaluation", 2], ["step", 2], ["step", 3], ["evaluation", 3]]
    assert diary == [["start", 0], ["evaluation", 0], *steps, ["end", 3]]
    assert result.saved_steps == [1]
    assert (result.folder / "model").is_dir()


def test_early_stopping_counts_across_a_resume_and_stays_stopped(run):
    flags = ["--ckpt", "--trainer.optim.lr", 0, "--eval.interval", 1]
    flags += ["--orchestrator.callbacks", '[{"type": "early-stopping", "patience": 3}]']
    run("run", *flags, "--max-steps", 2).succeeded()
    for _ in range(2):
        resumed = run("run", *flags, "--max-steps", 20, "--ckpt.resume-step", "latest").succeeded()
        assert resumed.metrics[-1]["step"] == 4
        assert "Stopped early" in resumed.output


def test_a_save_by_the_clock_and_keep_best(run):
    assert run("clock", "--max-steps", 3, "--ckpt.interval-minutes", 1e-9).succeeded().saved_steps == [
        1,
        2,
        3,
    ]
    flags = ["--max-steps", 6, "--ckpt.keep-best", 1, "--eval.interval", 1, "--trainer.optim.lr", 0.05]
    result = run("best", *flags).succeeded()
    best = max(result.metrics[1:], key=lambda row: (row["eval/reward/mean"], row["step"]))["step"]
    assert result.saved_steps == sorted({best, 6})
