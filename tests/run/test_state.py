"""A broken state never takes the place of a good one, and a checkpoint is exact only if it is."""

import datetime
import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl.run import session
from rl.trainer.optimizer import Optimizer
from tests.support.faults import intercepting
from tests.support.runs import assert_twins, callbacks, fingerprint, rl
from tests.support.server import running_server

KEEP_ONE = ["--ckpt.interval", 1, "--ckpt.keep", 1]
RESUME = ["--ckpt.resume-step", "latest"]


@pytest.mark.parametrize("kind", [[], ["--trainer.lora.rank", 2], ["--trainer.workers", 2]], ids=str)
def test_weights_that_overflow_are_never_committed(run, kind):
    run("run", "--max-steps", 2, *KEEP_ONE, *kind).succeeded()
    failed = run("run", "--max-steps", 6, *KEEP_ONE, *kind, *RESUME, "--trainer.optim.lr", 1e38)
    assert (failed.status, failed.saved_steps) == (1, [2])
    assert "left weights that are not finite" in failed.output and "To resume from step 2" in failed.output
    assert not (failed.folder / "model").exists()


def test_a_model_that_is_not_finite_to_begin_with_is_refused(run, tiny_model):
    file = shutil.copytree(tiny_model, run.root / "start") / "model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, file, {"format": "pt"})
    refused = run("run", "--model-name", file.parent, "--ckpt")
    assert (refused.status, refused.saved_steps, "not all finite" in refused.output) == (2, [], True)


def spoil_gradients(monkeypatch, folder, steps):
    finish = Optimizer.finish_gradient

    def spoiled(self):
        return torch.nan if len(list(folder.glob("rollouts/*"))) + 1 in steps else finish(self)

    monkeypatch.setattr(Optimizer, "finish_gradient", spoiled)


@pytest.mark.parametrize(("max_steps", "last"), [(30, 9), (7, 7)])
def test_a_run_of_non_finite_steps_stops_and_keeps_the_last_step_that_worked(
    run, monkeypatch, max_steps, last
):
    flags = ["--max-steps", max_steps, *KEEP_ONE]
    spoil_gradients(monkeypatch, run.root / "run", range(4, 99))
    failed = run("run", *flags)
    # Step 4 is the first to use the weights of step 3, so those are suspect.
    assert (failed.status, failed.saved_steps, failed.metrics[-1]["step"]) == (1, [2, last - 1], last)
    assert failed.output.splitlines()[-1].endswith("--ckpt.resume-step 2")
    assert not (failed.folder / "model").exists()


def test_one_non_finite_step_is_skipped_across_a_resume_and_retention_goes_on(run, monkeypatch):
    results = {}
    for name, ends in {"twin": [5], "run": [3, 5]}.items():
        with monkeypatch.context() as patch:
            spoil_gradients(patch, run.root / name, [3])
            for end in ends:
                results[name] = run(
                    name, "--max-steps", end, *KEEP_ONE, "--ckpt.resume-step", "auto"
                ).succeeded()
    assert [row["skipped"] for row in results["run"].metrics] == [0, 0, 1, 0, 0]
    assert results["run"].saved_steps == [5]
    assert_twins(results["run"].folder, results["twin"].folder, 5)


@pytest.mark.parametrize(
    ("name", "nth"),
    [
        ("rollouts/step_2.jsonl", 1),
        ("metrics.jsonl", 2),
        ("metrics.jsonl", 3),
        (".metrics.jsonl.partial", 1),
        ("metrics.jsonl", 4),
        ("evals/.step_2.jsonl.partial", 1),
        ("evals/.step_3.jsonl.partial", 1),
    ],
)
def test_a_disk_that_fills_at_a_write_of_the_log_loses_no_step(run, monkeypatch, name, nth):
    flags = ["--max-steps", 3, "--ckpt", "--eval.interval", 2, *callbacks(("Tally", {}))]
    target, opened, writes = run.root / "run" / name, Path.open, []

    def fill_up(path, mode="r", *arguments, **keywords):
        if path == target and mode in ("w", "a", "r+b"):
            writes.append(path)
            if len(writes) == nth:
                if mode == "r+b":  # The last row is being written again.
                    os.truncate(path, path.read_bytes().rindex(b"\n", 0, -1) + 1)
                with opened(path, "w" if mode == "w" else "a") as file:
                    file.write('{"step": ')
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return opened(path, mode, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fill_up)
        failed = run("run", *flags)
    named = target.with_name(target.name.removeprefix(".").removesuffix(".partial"))
    assert (failed.status, f"Cannot write {named}: No space left" in failed.output) == (1, True)
    resumed = run("run", *flags, *RESUME).succeeded()
    twin = run("twin", *flags).succeeded()
    assert "inexact" not in resumed.output
    assert fingerprint(resumed.folder, 3)["metrics"] == fingerprint(twin.folder, 3)["metrics"]
    # A last step that was saved at the failure still holds what was left to do, so compare one step on.
    longer = [run(each, *flags, *RESUME, "--max-steps", 4).succeeded().folder for each in ("run", "twin")]
    assert_twins(*longer, 4)


def test_a_template_that_prints_the_date_keeps_the_day_that_the_run_began(run, tiny_model, monkeypatch):
    model = shutil.copytree(tiny_model, run.root / "dated")
    template = "{{ strftime_now('%d %b') }}" + (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").write_text(template)

    def on(day, name, *flags):
        class Calendar:
            def today():
                return datetime.date(2020, 1, day)

        monkeypatch.setattr(session, "date", Calendar)
        return run(name, "--model-name", model, "--ckpt", "--async-level", 0, *flags).succeeded()

    twin, other = on(1, "twin", "--max-steps", 2), on(2, "other", "--max-steps", 2)
    on(1, "run", "--max-steps", 1)
    assert_twins(on(2, "run", "--max-steps", 2, *RESUME).folder, twin.folder, 2)
    with pytest.raises(AssertionError):
        assert_twins(other.folder, twin.folder, 2)
    assert (twin.folder / "model/chat_template.jinja").read_text() == template


SLOW_ONCE = """
import asyncio, pathlib, rl
class Slow(rl.Environment):
    def dataset(self):
        return [{"prompt": f"say {index}"} for index in range(5)]
    async def score(self, episode):
        if (marker := pathlib.Path(__file__).with_name("stall")).exists():
            marker.unlink()
            await asyncio.sleep(30)
        return len(episode.completion)
def load_environment():
    return Slow()
"""


def test_one_timeout_marks_every_later_checkpoint_inexact_and_says_why(run):
    (run.root / "slow.py").write_text(SLOW_ONCE)
    flags = ["--ckpt", "--async-level", 0, "--orchestrator.environment.id", run.root / "slow.py"]
    flags += ["--orchestrator.environment-timeout", 1]
    assert run("run", *flags, "--max-steps", 1).succeeded().saved(1, "manifest.json")["exact"]
    (run.root / "stall").touch()
    for step in (2, 3):
        manifest = run("run", *flags, "--max-steps", step, *RESUME).succeeded().saved(step, "manifest.json")
        assert (manifest["exact"], "timed out in step 2" in manifest["inexact_reason"]) == (False, True)
    assert "timed out in step 2" in rl("ckpt", "list", run.root / "run").output


def test_a_run_with_a_judge_is_marked_inexact_and_says_why(run, tiny_model):
    (run.root / "data.jsonl").write_text(json.dumps({"prompt": "say a"}))

    async def grade(body, app):
        return 200, {
            "choices": [{"message": {"role": "assistant", "content": "Score: 7"}, "finish_reason": "stop"}]
        }

    with running_server(tiny_model, wrap=intercepting(grade, "/v1/chat/completions")) as base_url:
        judge = json.dumps({"type": "judge", "base_url": base_url, "model": "judge"})
        result = run("run", "--max-steps", 1, "--ckpt", "--data", run.root / "data.jsonl", "--reward", judge)
    manifest = result.succeeded().saved(1, "manifest.json")
    assert (manifest["exact"], "a judge" in manifest["inexact_reason"]) == (False, True)


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_a_group_of_one_rollout_is_refused_where_it_would_train_nothing(run, algorithm):
    flags = ["--max-steps", 1, "--orchestrator.rollouts-per-example", 1, "--algorithm"]
    refused = run("run", *flags, algorithm)
    assert (refused.status, "would train nothing" in refused.output) == (2, True)
    assert run("run", *flags, "ppo").succeeded().metrics[0]["grad_norm"] > 0
