"""The streaming schedule, and its ledger: every draw is trained, dropped or pending, and only one of them."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import pytest
from datasets import load_from_disk

from rl.core.seeds import derive_seed
from rl.trainer.trainer import Trainer
from tests.support.faults import delaying, error, intercepting
from tests.support.runs import callbacks, launched, wait_for
from tests.support.server import running_server
from tests.support.stand_ins import Vllm, serving

STREAMING = ["--orchestrator.schedule", "streaming"]


def assert_ledger(result, step):
    """Returns the draws that checkpoint `step` has in flight."""
    queue = result.saved(step, "state/queue/state.json")
    rows = [row for number in range(1, step + 1) for row in result.rollouts(number)]
    assert set(Counter(row["draw"] for row in rows).values()) == {4}
    buffer = load_from_disk(str(result.folder / f"checkpoints/step_{step}/buffer"))
    held = [group["draw"] for cell in buffer["rollouts"] for group in json.loads(cell)]
    pending = [draw["number"] for draw in queue["filling"]["pending"]]
    dropped = [drop["group"]["draw"] for drop in queue["filling"]["dropped"]]
    queued = {entry["draw"] for batch in queue["batches"] for entry in batch["entries"]}
    named = [*{row["draw"] for row in rows}, *pending, *held, *dropped, *queued]
    assert sorted(named) == list(range(queue["draws"]))
    progress = result.saved(step, "progress.json")
    assert progress["groups_trained"] + sum(progress["groups_dropped"].values()) == len(rows) // 4
    return pending


def draws(result, step, status="trained"):
    return {row["draw"] for row in result.rollouts(step) if row["status"] == status}


def holding_draw_0(until):
    async def hook(route, body):
        while body.get("seed") == derive_seed(0, 0, 0) and not until():
            await asyncio.sleep(0.01)

    return hook


def test_steps_pass_a_slow_group_which_is_dropped_if_it_comes_too_late(runner_for, tiny_model):
    hook = holding_draw_0(lambda: server.label.endswith("-3"))
    with serving(Vllm(tiny_model, hook=hook)) as server:
        result = runner_for(server.base_url)("run", *STREAMING, "--max-steps", 8, "--ckpt").succeeded()
    assert "groups finish first" in result.output
    assert [len(draws(result, step)) for step in range(1, 9)] == [2] * 8
    assert 0 in set().union(*(draws(result, step, "stale") for step in range(4, 9)))
    assert max(row["policy_lag/max"] for row in result.metrics) <= 2
    # It was sent once, and answered by later weights.
    assert [
        int(label[-1]) >= 3 for label, body in server.sampled if body["seed"] == derive_seed(0, 0, 0)
    ] == [True]
    assert_ledger(result, 8)


def test_our_server_takes_new_weights_in_the_middle_of_a_slow_request(runner_for, tiny_model, monkeypatch):
    versions = []

    def stall_draw_0(app):
        """Its first rollout gets one token from each version."""
        engine, step = app.state.engine, app.state.engine._step

        def slow_step():
            for context, (_, generation) in list(engine._running.items()):
                if generation.order.seed == derive_seed(derive_seed(0, 0, 0), 0):
                    if engine.weight_version in versions:
                        del engine._running[context]
                        time.sleep(0.002)
                    else:
                        versions.append(engine.weight_version)
            step()

        engine._step = slow_step
        monkeypatch.setattr(engine.model.runner, "recall", lambda contexts: [])
        return app

    flags = [*STREAMING, "--max-steps", 8, "--buffer.max-age", 8, "--orchestrator.client.timeout", 30]
    with running_server(tiny_model, wrap=stall_draw_0) as base_url:
        result = runner_for(base_url)("run", *flags, "--ckpt").succeeded()
    assert len(versions) > 1 and versions[0].endswith("-0")
    (step,) = [step for step in range(1, 9) if 0 in draws(result, step)]
    assert step > int(versions[-1][-1])
    assert {row["policy_version"] for row in result.rollouts(step) if row["draw"] == 0} == {0}
    assert result.metrics[step - 1]["policy_lag/max"] == step - 1
    assert_ledger(result, 8)


def test_an_adapter_and_its_folder_stay_until_its_last_request_has_ended(runner_for, tiny_model):
    pytest.importorskip("peft")
    folders, oldest_at_version_2 = [], []
    hold = holding_draw_0(lambda: len(folders) > 2)

    async def hook(route, body):
        if route == "/v1/load_lora_adapter":
            folders.append(Path(body["lora_path"]))
            oldest_at_version_2.extend([folders[0].is_dir()] if len(folders) == 3 else [])
        await hold(route, body)

    flags = ["--max-steps", 5, "--trainer.lora.rank", 8, "--orchestrator.eval.interval", 4]
    with serving(Vllm(tiny_model, lora=True, hook=hook)) as server:
        result = runner_for(server.base_url)("run", *STREAMING, *flags).succeeded()
    slow = [label for label, body in server.sampled if body["seed"] == derive_seed(0, 0, 0)]
    assert ([label[-2:] for label in slow], oldest_at_version_2, server.adapters) == (["-0"], [True], {})
    assert [row["step"] for row in result.metrics if "eval/reward/mean" in row] == [0, 4, 5]


def test_sampling_goes_on_while_a_step_trains_within_its_bound(runner_for, tiny_model, monkeypatch):
    requests, step = [], Trainer.step

    async def note(body, app):
        requests.append(body)

    def wait_for_two_more_batches(self, *arguments):
        wait_for(lambda: len(requests) >= 3 * 8, 30)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", wait_for_two_more_batches)
    with running_server(tiny_model, wrap=intercepting(note)) as base_url:
        run = runner_for(base_url)
        result = run("run", *STREAMING, "--ckpt", *callbacks(("StopAt", {"step": 1}))).succeeded()
    assert result.saved(1, "state/queue/state.json")["draws"] == 3 * 2


def test_the_ledger_holds_across_a_kill_with_groups_in_flight(runner_for, tiny_model, tmp_path):
    folder = tmp_path / "run"
    hook = holding_draw_0((tmp_path / "killed").exists)
    flags = [*STREAMING, "--max-steps", 7, "--ckpt.interval", 2]
    with serving(Vllm(tiny_model, hook=hook)) as server:
        run = runner_for(server.base_url)
        with launched(run.args("run", *flags, *callbacks(("PauseAt", {"steps": [3]}))), tmp_path / "log"):
            wait_for((folder / "paused").exists)
            wait_for((folder / "checkpoints/step_2").exists)
        (tmp_path / "killed").touch()
        resumed = run("run", *flags, *callbacks(("PauseAt", {})), "--ckpt.resume-step", "latest").succeeded()
    assert 0 in assert_ledger(resumed, 2)
    assert any(0 in draws(resumed, step) | draws(resumed, step, "stale") for step in range(3, 8))
    for step in (4, 6, 7):
        assert_ledger(resumed, step)


def test_the_ledger_holds_under_a_filter_and_across_changes_of_schedule(runner_for, tiny_model):
    flags = ["--buffer.type", "online-difficulty", "--buffer.min-reward", 0.2, "--ckpt.interval", 1]
    flags += ["--ckpt.resume-step", "auto", "--orchestrator.client.max-concurrent", 12]
    with running_server(tiny_model, wrap=delaying(seed=1)) as base_url:
        for last, schedule in [(1, "exact"), (5, "streaming"), (7, "exact")]:
            result = runner_for(base_url)(
                "run", *flags, "--max-steps", last, "--orchestrator.schedule", schedule
            )
            result.succeeded()
    for step in range(1, 8):
        assert_ledger(result, step)
    assert result.saved(7, "progress.json")["groups_dropped"]["too_hard"] > 0


def test_a_failure_in_the_background_ends_the_run_resumably(run, runner_for, tiny_model):
    seen = []

    async def refuse_later(body, app):
        seen.append(body)
        return error(401) if len(seen) > 26 else None

    with running_server(tiny_model, wrap=intercepting(refuse_later)) as base_url:
        failed = runner_for(base_url)("run", *STREAMING, "--max-steps", 6)
    assert (failed.status, "--ckpt.resume-step" in failed.output) == (1, True)
    assert assert_ledger(failed, failed.saved_steps[-1])
    assert_ledger(run("run", *STREAMING, "--max-steps", 6, "--ckpt.resume-step", "latest").succeeded(), 6)


def test_a_filter_that_passes_nothing_stops_within_its_bound(run):
    flags = ["--buffer.type", "online-difficulty", "--buffer.max-draws-factor", 3]
    stopped = run("run", *STREAMING, *flags, "--orchestrator.environment.args", '{"constant": 1}')
    assert (stopped.status, "6 too_easy" in stopped.output) == (1, True)


@pytest.mark.parametrize("flag", ["--async-level", "--buffer.max-age"])
def test_streaming_without_any_lag_is_refused(run, flag):
    refused = run("run", *STREAMING, flag, 0, "--dry-run")
    assert (refused.status, "cannot be 0" in refused.output) == (2, True)
