"""`rl sweep` on the tiny model."""

import json
import signal
from statistics import fmean

import pytest
import tomli

from tests.support.runs import assert_twins, callbacks, read_rows, rl

RATES = ("--vary", "trainer.optim.lr=0.003,0.03")
SHORT = ("--eval", "--max-steps", 2, "--async-level", 0)


@pytest.fixture
def sweep(run, one_process):
    return lambda *flags: rl("sweep", *run.args("sweep", *flags))


def held_out(folder):
    return fmean(row["reward"] for row in read_rows(folder / "evals/step_2.jsonl"))


def test_a_stopped_sweep_goes_on_and_compares_its_runs(sweep, run):
    stop = callbacks(("SignalAt", {"step": 1, "signal": int(signal.SIGTERM)}))
    folder, flags = run.root / "sweep", (*SHORT, *stop, *RATES)
    # Each run stops once, after its first step.
    attempts = [sweep(*flags, "--seeds", 1) for _ in range(3)]
    assert [each.status for each in attempts] == [128 + signal.SIGTERM] * 2 + [0]
    assert [each.output.count("\nStep ") for each in attempts] == [1, 2, 1]
    assert "not the luck of a run" in attempts[-1].output
    alone = run("alone", *SHORT, *callbacks(("SignalAt", {})), "--ckpt", "--trainer.optim.lr", 0.03)
    assert_twins(folder / "trainer.optim.lr=0.03/seed_0", alone.succeeded().folder, 2)

    refused = sweep(*flags, "--orchestrator.batch-size", 16)
    assert refused.status == 2 and "compared with them: orchestrator.batch_size." in refused.output

    *_, last = (sweep(*flags, "--seeds", 2) for _ in range(3))
    first, second = read_rows(folder / "results.jsonl")
    rewards = [
        [held_out(folder / each["setting"] / f"seed_{seed}") for seed in (0, 1)] for each in (first, second)
    ]
    assert [list(each["rewards"].values()) for each in (first, second)] == rewards
    seeds = [read_rows(path) for path in folder.glob("*=0.03/seed_*/rollouts/step_1.jsonl")]
    assert seeds[0] != seeds[1]
    difference = second["difference"]
    assert (difference["seeds"], difference["problems"]) == (2, 3)
    assert f"{fmean(rewards[1]) - fmean(rewards[0]):+.3f} (95% CI" in last.succeeded().output


def test_a_run_that_fails_does_not_end_the_sweep_and_a_plan_can_be_swept(sweep, run):
    fail = [{"type": json.loads(callbacks(("FailAt", {}))[1])[0]["type"], "step": 1}]
    plan = ("--eval", "--max-steps", 1, "--stages", '[{}, {"max_attempts": 0}]', "--seeds", 1)
    result = sweep(*plan, "--vary", f"orchestrator.callbacks={json.dumps([fail, []])}")
    assert result.status == 1 and "These runs failed" in result.output
    failed, done = read_rows(run.root / "sweep/results.jsonl")
    assert failed["reward"] is None
    (stage,) = run.root.glob("sweep/*/seed_0/stages/2")
    assert done["reward"] == fmean(row["reward"] for row in read_rows(stage / "evals/step_1.jsonl"))
    assert tomli.loads((stage / "config.toml").read_text())["ckpt"]["keep"] == 1


def test_a_dry_run_lists_the_grid_seed_by_seed(sweep, run):
    flags = (*RATES, "--vary", "buffer.type=simple,adaptive", "--seeds", 2, "--seed", 5, "--dry-run")
    listed = sweep("--eval", *flags).succeeded().output.splitlines()
    assert listed[1] == str(run.root / "sweep/trainer.optim.lr=0.003,buffer.type=adaptive/seed_5")
    assert [line[-1] for line in listed] == list("55556666")
    assert not (run.root / "sweep").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (RATES, "Add --eval.holdout"),
        (("--eval", "--vary", "trainer.optim.lr"), "give a key and its values"),
        (("--eval", "--vary", "trainer.optim.lrr=1,2"), "Did you mean --trainer.optim.lr?"),
        (("--eval", "--vary", "trainer.optim.lr=1e-3,fast"), "trainer.optim.lr=fast: "),
        (("--eval", "--vary", "trainer.optim.lr=1e-3,0.001"), "are the same run"),
        (("--eval", "--vary", "seed=1,2"), "Use --seeds"),
        (("--eval", "--vary", "eval.holdout=0.2,0.4"), "their held-out problems differ"),
        (("--eval", "--vary", "orchestrator.rollouts_per_example=4,1"), "would train nothing"),
        (("--eval", "--stages", '[{"max_steps": 1}]', "--vary", "max_steps=1,2"), "by every stage"),
        (("--eval", *RATES, "--seeds", 501), "at most 1,000"),
    ],
)
def test_a_sweep_that_could_not_compare_or_finish_is_refused_at_once(sweep, run, flags, cause):
    refused = sweep(*flags)
    assert (refused.status, cause in refused.output) == (2, True), refused.output
    assert not (run.root / "sweep").exists()
