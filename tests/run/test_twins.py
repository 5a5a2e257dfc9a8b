"""The first promise: an interrupted run equals the same run without interruption."""

import signal
from pathlib import Path

import pytest

from rl.model.kernels import linear
from rl.model.kernels.tree_attention import BLOCK_NODES
from rl.orchestrator import learner
from rl.orchestrator.clients.connection import Connection
from tests.support.faults import delaying
from tests.support.runs import assert_twins, callbacks
from tests.support.server import running_server
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401

MY_BUFFER = Path(__file__).parents[2] / "examples" / "my_buffer.py"
BUFFERS = {
    "simple": [],
    "online-difficulty": ["--buffer.min-reward", 0.2, "--buffer.oversampling-factor", 1.5],
    "difficulty-pool": ["--buffer.easy-border", 0.25, "--buffer.hard-border", 0.15],
    "adaptive": [],
    "guided": ["--buffer.solved-at", 0.5],
    f"{MY_BUFFER}:RestSolved": [],
}
STATEFUL = [
    *("--trainer.scheduler", '{"type": "cosine", "warmup_steps": 2}'),
    *("--trainer.loss.kl-coef", 0.1),
    *("--eval.interval", 2),
]


@pytest.fixture(scope="module")
def uneven_server(tiny_model):
    with running_server(tiny_model, wrap=delaying(seed=0)) as base_url:
        yield base_url


@pytest.fixture
def run(runner_for, uneven_server):
    return runner_for(uneven_server)


@pytest.mark.parametrize("async_level", [0, 1, 2])
@pytest.mark.parametrize("buffer", BUFFERS, ids=lambda name: name.rpartition(":")[2])
def test_a_run_stopped_by_sigterm_and_then_cleanly_equals_its_twin(run, buffer, async_level):
    flags = ["--max-steps", 6, "--ckpt", "--async-level", async_level, "--buffer.type", buffer]
    flags += [*BUFFERS[buffer], *STATEFUL]

    def hooks(signal_at=None, stop_at=None):
        signalled = {"step": signal_at, "signal": signal.SIGTERM} if signal_at else {}
        return callbacks(("Tally", {}), ("SignalAt", signalled), ("StopAt", {"step": stop_at}))

    twin = run("twin", *flags, *hooks()).succeeded()
    stopped = run("broken", *flags, *hooks(signal_at=1))
    assert (stopped.status, stopped.saved_steps) == (128 + signal.SIGTERM, [1])
    run("broken", *flags, *hooks(stop_at=4), "--ckpt.resume-step", "latest").succeeded()
    resumed = run("broken", *flags, *hooks(), "--ckpt.resume-step", "auto").succeeded()

    assert resumed.saved_steps == [1, 4, 6]
    assert_twins(resumed.folder, twin.folder, 6)
    assert resumed.metrics[-1]["kl"] > 0


@pytest.mark.parametrize("async_level", [0, 2])
def test_a_resume_from_every_step_around_an_epochs_end_reaches_the_same_end(run, async_level):
    flags = ["--max-steps", 6, "--ckpt.interval", 1, "--async-level", async_level]
    twin = run("twin", *flags).succeeded()
    for step in range(1, 6):
        resumed = run.resume(f"from{step}", twin, step, *flags)
        assert_twins(resumed.folder, twin.folder, 6)


def test_a_reward_that_reads_the_step_sees_the_same_steps_after_a_resume(run, tmp_path):
    source = """
        def grade(completion_ids, trainer_state, **kwargs):
            return [trainer_state.global_step + ids[0] % 7 / 10 for ids in completion_ids]
    """
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"say {index}"} for index in range(12)])
    flags = [
        "--data",
        data,
        "--reward",
        write_grader(tmp_path, source),
        "--max-steps",
        4,
        "--ckpt.interval",
        2,
    ]
    flags += ["--async-level", 2, "--eval.holdout", 0.3, "--eval.interval", 2]
    twin = run("twin", *flags).succeeded()
    assert [int(row["reward/mean"]) for row in twin.metrics if "reward/mean" in row] == [0, 1, 2, 3]
    assert [int(row["eval/reward/mean"]) for row in twin.metrics if "eval/reward/mean" in row] == [0, 2, 4]
    assert_twins(run.resume("resumed", twin, 2, *flags).folder, twin.folder, 4)


@pytest.mark.parametrize("async_level", [0, 1, 2])
def test_a_finished_run_that_is_extended_equals_a_longer_one(run, async_level):
    flags = ["--ckpt", "--async-level", async_level]
    twin = run("twin", *flags, "--max-steps", 6).succeeded()
    run("short", *flags, "--max-steps", 3).succeeded()
    extended = run("short", *flags, "--max-steps", 6, "--ckpt.resume-step", 3).succeeded()
    assert_twins(extended.folder, twin.folder, 6)


def test_evaluating_changes_nothing_in_training(run):
    plain = run("plain", "--max-steps", 4).succeeded()
    evaluated = run("evaluated", "--max-steps", 4, "--eval.interval", 1).succeeded()
    weights = "model/model.safetensors"
    assert (plain.folder / weights).read_bytes() == (evaluated.folder / weights).read_bytes()
    assert [row["step"] for row in evaluated.metrics if "eval/reward/mean" in row] == [0, 1, 2, 3, 4]


def test_the_comparison_tells_different_runs_apart(run):
    first = run("first", "--max-steps", 2, "--ckpt").succeeded()
    second = run("second", "--max-steps", 2, "--ckpt", "--trainer.optim.betas2", 0.99).succeeded()
    with pytest.raises(AssertionError):
        assert_twins(first.folder, second.folder, 2)


@pytest.fixture(scope="module")
def rounded_server(rounded_model):
    with running_server(rounded_model, dtype="bfloat16") as base_url:
        yield base_url


@pytest.mark.parametrize(
    "kind",
    [STATEFUL, [*STATEFUL, "--trainer.lora.rank", 2], ["--algorithm", "ppo"]],
    ids=["whole", "lora", "ppo"],
)
def test_a_run_in_bfloat16_equals_its_twin(runner_for, rounded_server, rounded_model, monkeypatch, kind):
    monkeypatch.setitem(BLOCK_NODES, "cpu", 7)
    run, flags = runner_for(rounded_server), ["--max-steps", 4, "--ckpt.interval", 2, *kind]
    flags += ["--trainer.dtype", "bfloat16", "--model-name", rounded_model]
    twin = run("twin", *flags).succeeded()
    assert_twins(run.resume("resumed", twin, 2, *flags).folder, twin.folder, 4)
    assert 1e-9 < twin.metrics[-1]["mismatch_kl"] < 0.05


def test_giving_memory_back_between_turns_changes_no_bit_on_the_fast_kernels(runner_for, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 0)
    monkeypatch.setitem(BLOCK_NODES, "cpu", 7)
    answers, post = [], Connection.post

    async def noting(connection, route, body=None):
        answers.append((route, await post(connection, route, body)))
        return answers[-1][1]

    monkeypatch.setattr(Connection, "post", noting)
    run, flags = runner_for(None), ["--ckpt", "--async-level", 0, "--max-steps", 4, "--eval.interval", 2]
    twin = run("twin", *flags, "--ckpt.interval", 2).succeeded()
    assert "/sleep" not in dict(answers)
    monkeypatch.setattr(learner, "LONG_TURN_TOKENS", 1)
    resumed = run.resume("resumed", twin, 2, *flags, "--ckpt.interval", 2)
    assert answers.count(("/sleep", {"status": "ok"})) == 2
    assert_twins(resumed.folder, twin.folder, 4)
