"""Servers, graders, callbacks and disks that fail."""

import asyncio
import errno
import json
import os
import signal
import threading
from collections import Counter

import pytest

from rl.model.scorer import Scorer
from rl.orchestrator.checkpoint import store
from rl.orchestrator.evaluation import Evaluator
from rl.trainer.trainer import Trainer
from tests.support.faults import error, intercepting
from tests.support.runs import assert_twins, callbacks
from tests.support.server import running_server

ARGS = "--orchestrator.environment.args"


@pytest.fixture
def run_with(runner_for, tiny_model):
    def run(handle, *flags):
        with running_server(tiny_model, wrap=intercepting(handle)) as base_url:
            return runner_for(base_url)("run", *flags)

    return run


def after(count, fault):
    """Lets `count` requests through."""
    seen = []

    async def handle(body, app):
        seen.append(body)
        return await fault(body, app) if len(seen) > count else None

    return handle


async def refuse(body, app):
    return error(401)


def test_errors_that_pass_are_retried_and_change_nothing(run, run_with):
    tries = Counter()

    async def fail_twice(body, app):
        tries[body["seed"]] += 1
        return error(500) if len(tries) <= 8 and tries[body["seed"]] <= 2 else None

    result = run_with(fail_twice, "--max-steps", 2, "--ckpt").succeeded()
    assert max(tries.values()) >= 2
    assert_twins(result.folder, run("twin", "--max-steps", 2, "--ckpt").folder, 2)


def test_a_server_that_loses_the_weights_gets_them_again_before_it_samples(run, run_with, tiny_model):
    seen = []

    async def swap(body, app):
        seen.append(body)
        if len(seen) == 25:
            await asyncio.wrap_future(app.state.engine.update_weights(tiny_model, "a stranger's"))

    result = run_with(swap, "--max-steps", 4, "--ckpt").succeeded()
    assert "holds other weights" in result.output
    assert_twins(result.folder, run("twin", "--max-steps", 4, "--ckpt").folder, 4)


def test_a_prompt_that_never_gets_a_reply_is_named_and_the_run_finishes(run_with):
    tries = Counter()

    async def ignore(body, app):
        if "say 3" in app.state.engine.tokenizer.decode(body["prompt"]):
            tries[body["seed"]] += 1
            await asyncio.sleep(2.5)

    flags = ["--orchestrator.client.timeout", 2, "--orchestrator.client.max-retries", 1, "--async-level", 0]
    result = run_with(ignore, "--max-steps", 1, "--orchestrator.batch-size", 20, *flags).succeeded()
    failed = {(row["problem_id"], row["status"]) for row in result.rollouts(1) if row["status"] != "trained"}
    assert failed == {("p3", "request_failed")}
    assert "problem p3" in result.output
    assert set(tries.values()) == {2}


def test_a_server_without_token_ids_is_an_error_that_says_so(run_with):
    async def text_only(body, app):
        return 200, {"choices": [{"text": "hi", "finish_reason": "stop"}]}

    result = run_with(text_only, "--max-steps", 1)
    assert (result.status, "no token ids" in result.output) == (1, True)


def test_when_sampling_fails_the_trained_step_is_saved_inexact_and_no_draw_is_lost(run, run_with):
    failed = run_with(after(3 * 8, refuse), "--max-steps", 5)
    assert (failed.status, failed.saved_steps) == (1, [3])
    assert "--ckpt.resume-step" in failed.output
    assert not failed.saved(3, "manifest.json")["exact"]
    assert "batches ahead" in failed.saved(3, "manifest.json")["inexact_reason"]

    resumed = run("run", "--max-steps", 5, "--ckpt.resume-step", "latest").succeeded()
    assert "will differ" in resumed.output
    assert [row["draw"] for step in range(1, 6) for row in resumed.rollouts(step)[::4]] == list(range(10))
    assert [resumed.rollouts(step)[0]["policy_version"] for step in (3, 4, 5)] == [1, 3, 3]


def test_a_failure_to_sample_past_the_end_does_not_fail_the_run(run_with):
    result = run_with(after(2 * 8, refuse), "--max-steps", 2, "--async-level", 2, "--ckpt").succeeded()
    assert not result.saved(2, "manifest.json")["exact"]
    assert (result.folder / "model").is_dir()


def test_when_the_grace_runs_out_in_sampling_the_draws_in_flight_are_kept(run, run_with):
    async def stall(body, app):
        os.kill(os.getpid(), signal.SIGUSR1)
        await asyncio.sleep(1.5)

    flags = ["--max-steps", 4, "--async-level", 0, "--ckpt.grace", 0.1]
    # Late requests signal again after the run has put the earlier handler back.
    earlier = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        stopped = run_with(after(2 * 8 + 3, stall), *flags)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (stopped.status, stopped.saved_steps) == (128 + signal.SIGUSR1, [2])
    assert len(stopped.saved(2, "state/queue/state.json")["filling"]["pending"]) == 2
    resumed = run("run", *flags, "--ckpt.resume-step", 2).succeeded()
    assert_twins(resumed.folder, run("twin", *flags).folder, 4)


def test_when_the_grace_runs_out_in_training_the_step_before_is_saved_exact(run, monkeypatch):
    step = Trainer.step

    def slow_third(self, samples, number):
        if number == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            self.cancelled.wait(30)
        return step(self, samples, number)

    flags = ["--max-steps", 4, "--ckpt.grace", 0.1]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", slow_third)
        stopped = run("run", *flags)
    assert (stopped.status, stopped.saved_steps) == (128 + signal.SIGTERM, [2])
    resumed = run("run", *flags, "--ckpt.resume-step", 2).succeeded()
    assert_twins(resumed.folder, run("twin", *flags).folder, 4)


def test_a_trainer_that_hangs_ends_the_run_at_its_deadline_unsaved(run, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Trainer, "step", lambda *_: release.wait(30))
    result = run("run", "--max-steps", 2, "--ckpt", "--orchestrator.step-timeout", 2)
    release.set()
    assert (result.status, result.saved_steps) == (1, [])
    assert "step-timeout" in result.output


def test_a_grader_that_sometimes_raises_is_counted_and_one_that_always_does_stops_the_run(run):
    result = run("run", "--max-steps", 6, "--ckpt", ARGS, '{"failing": 0.1}').succeeded()
    failed = [row for step in range(1, 7) for row in result.rollouts(step) if row["status"] != "trained"]
    assert {(row["status"], row["reward"], row["advantage"]) for row in failed} == {
        ("reward_error", None, None)
    }
    assert sum(row.get("rollouts/reward_error", 0) for row in result.metrics) == len(failed)
    assert result.output.count("Traceback") == 1

    stopped = run("run", "--max-steps", 20, "--ckpt.resume-step", 6, ARGS, '{"failing": 1}')
    assert (stopped.status, "the grader broke" in stopped.output) == (1, True)
    run("run", "--max-steps", 9, "--ckpt.resume-step", "latest").succeeded()


@pytest.mark.parametrize(("reward", "reason"), [(0, "too_hard"), (1, "too_easy")])
def test_a_filter_that_passes_nothing_stops_within_its_bound_and_resumes(run, reward, reason):
    flags = ["--max-steps", 2, "--buffer.type", "online-difficulty", "--buffer.max-draws-factor", 3]
    stopped = run("run", *flags, ARGS, json.dumps({"constant": reward}))
    assert (stopped.status, f"6 {reason}" in stopped.output) == (1, True)
    resumed = run("run", *flags, "--ckpt.resume-step", "latest").succeeded()
    assert resumed.saved(2, "progress.json")["groups_dropped"][reason] >= 6


def test_prompts_that_are_all_too_long_stop_the_run_and_point_to_seq_len(run):
    stopped = run("run", "--orchestrator.seq-len", 8, "--buffer.max-draws-factor", 2)
    assert (stopped.status, "All 4 draws for batch 1" in stopped.output) == (1, True)
    assert "Raise --orchestrator.seq-len" in stopped.output and "max-draws-factor" not in stopped.output


def test_a_full_disk_at_the_second_save_fails_the_run_and_the_first_still_resumes(run, monkeypatch):
    write_manifest = store.write_manifest

    def fill_up(folder, summary):
        if summary.step > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_manifest(folder, summary)

    flags = ["--max-steps", 4, "--ckpt.interval", 1, "--ckpt.keep", 1]
    with monkeypatch.context() as patch:
        patch.setattr(store, "write_manifest", fill_up)
        failed = run("run", *flags)
    assert (failed.status, failed.saved_steps, "No space left" in failed.output) == (1, [1], True)
    resumed = run("run", *flags, "--ckpt.resume-step", "latest").succeeded()
    assert_twins(resumed.folder, run("twin", *flags).folder, 4)


def test_a_callback_that_raises_is_named_and_its_step_is_saved(run):
    failed = run("run", "--max-steps", 4, *callbacks(("FailAt", {"step": 2})))
    assert (failed.status, failed.saved_steps) == (1, [2])
    assert "FailAt failed in on_step_end: ValueError: the callback broke" in failed.output


def test_a_stop_during_an_evaluation_changes_neither_early_stopping_nor_the_saved_reward(run, monkeypatch):
    evaluate = Evaluator.evaluate

    async def stall_at_step_two(self, origin, *arguments, **keywords):
        if origin.policy_version == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(30)
        return await evaluate(self, origin, *arguments, **keywords)

    stall = json.dumps([{"type": "early-stopping", "patience": 2, "min_delta": 9}])
    flags = ["--ckpt.grace", 0, "--eval.interval", 1, "--orchestrator.callbacks", stall]
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "evaluate", stall_at_step_two)
        assert run("run", *flags).saved_steps == [2]
    resumed = run("run", *flags, "--ckpt.resume-step", 2).succeeded()
    assert_twins(resumed.folder, run("twin", *flags).folder, 3)
    assert resumed.saved(2, "manifest.json")["eval_reward"] == resumed.metrics[2]["eval/reward/mean"]


def test_running_out_of_memory_in_a_pass_saves_the_step_before(run, monkeypatch):
    states = Scorer.states

    def run_out_in_step_three(self, *arguments, **keywords):
        if len(list((run.root / "run").glob("rollouts/*"))) == 2:
            raise MemoryError("out of memory")
        return states(self, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "states", run_out_in_step_three)
        failed = run("run", "--max-steps", 4)
    assert (failed.status, failed.saved_steps, "out of memory" in failed.output) == (1, [2], True)
    resumed = run("run", "--max-steps", 4, "--ckpt.resume-step", 2).succeeded()
    assert_twins(resumed.folder, run("twin", "--max-steps", 4, "--ckpt").folder, 4)


def test_a_users_buffer_that_raises_is_named_and_the_saved_ledger_adds_up(run):
    (run.root / "brittle.py").write_text(
        "import rl\nclass Brittle(rl.Buffer):\n"
        "    def observe(self, group):\n        assert group.draw != 5\n"
    )
    flags = ["--max-steps", 4, "--async-level", 0, "--buffer.type", f"{run.root / 'brittle.py'}:Brittle"]
    failed = run("run", *flags)
    assert (failed.status, failed.saved_steps) == (1, [2])
    assert "brittle.py, line 4" in failed.output and "Traceback" not in failed.output
    progress = run("run", *flags, "--ckpt.resume-step", 2).succeeded().saved(4, "progress.json")
    assert (progress["groups_trained"], progress["groups_dropped"]) == (8, {"buffer_error": 1})


def test_the_printed_command_repeats_a_skip_that_no_checkpoint_holds_yet(run, run_with):
    run("run", "--max-steps", 1, "--ckpt").succeeded()
    failed = run_with(refuse, "--max-steps", 3, "--ckpt.resume-step", 1, "--ckpt.skip-buffer")
    assert failed.output.splitlines()[-1].endswith("--ckpt.resume-step latest --ckpt.skip-buffer")
