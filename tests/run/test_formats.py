"""A checkpoint of each format, as that format's first release wrote it. Never regenerate one."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import load_from_disk
from safetensors.torch import load_file

from rl.orchestrator.checkpoint.manifest import FORMAT_VERSION
from tests.support.runs import Result, read_rows, rl
from tests.support.server import running_server

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_every_format_resumes_whole(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format_{version}", tmp_path / "copy"))
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    run, old, new = Result(0, "", Path("run")), Path("run/checkpoints/step_2"), Path("run/checkpoints/step_4")
    with running_server(old / "model") as base_url:
        # At a rate of 0, the weights that come out must be the ones that were read.
        flags = ["--max-steps", 4, "--trainer.optim.lr", 0, "--orchestrator.client.base-url", base_url]
        rl("--output-dir", "run", "--ckpt.resume-step", 2, *flags).succeeded()

    before, after = (load_file(step / "model/model.safetensors") for step in (old, new))
    assert all(after[name].equal(value) for name, value in before.items())

    def updates(step):
        state = load_file(step / "state/optimizer/optimizer.safetensors")
        return {float(value) for name, value in state.items() if name.endswith(".step")}

    assert updates(old) == {2}
    assert updates(new) == {4 - sum(row["skipped"] for row in run.metrics)}

    (queued,) = run.saved(2, "state/queue/state.json")["batches"]
    assert [row["completion"] for row in run.rollouts(3)] == [
        e["rollout"]["completion"] for e in queued["entries"]
    ]
    saved_rows, rows = load_from_disk(old / "buffer"), load_from_disk(new / "buffer")
    held = {group["draw"] for cell in saved_rows["rollouts"] for group in json.loads(cell)}
    assert held and held <= {row["draw"] for row in run.rollouts(4)}
    assert list(rows["info"]) == list(saved_rows["info"])
    assert sum(rows["attempts"]) == run.saved(4, "state/queue/state.json")["draws"]

    best = run.saved(2, "state/callbacks/state.json")["EarlyStopping"]["best"]
    rewards = [best, *(row["reward/mean"] for row in run.metrics)]
    assert run.saved(4, "state/callbacks/state.json")["EarlyStopping"]["best"] == max(rewards)


@pytest.mark.parametrize("name", ["ppo", "sft", "ilql", "lora_replay", "two_workers"])
def test_each_kind_of_checkpoint_goes_on_as_its_release_did(name, tmp_path, monkeypatch):
    """`went_on.jsonl` is what the release did next. Batches 3 and 4 were queued, so no sampling decides them.

    Step 3 shows the weights, heads and KL factor, step 4 the optimizer, and step 5 the buffer or the cursor.
    """
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy"))
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    with running_server(Path("tiny")) as base_url:
        server = [] if name in ("sft", "ilql") else ["--orchestrator.client.base-url", base_url]
        rl("--output-dir", name, "--ckpt.resume-step", 2, *server).succeeded()

    run, went_on = Result(0, "", Path(name)), read_rows(Path(name, "went_on.jsonl"))
    for released, metrics in zip(went_on, run.metrics, strict=True):
        rollouts = run.rollouts(released["step"])
        assert [[row["draw"], row["problem_id"], row["status"]] for row in rollouts] == released["draws"]
        expected = released.get("metrics", {})
        # Another CPU rounds differently.
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert all(released["metrics"]["grad_norm"] > 0 for released in went_on[:2])
