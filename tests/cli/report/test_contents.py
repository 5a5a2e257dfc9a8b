import json

import pytest

from rl.cli.report import contents as module
from rl.cli.report.contents import contents
from tests.support.watching import row_of, write_evaluation, write_regraded_run, write_rows, write_run


def test_a_long_curve_is_thinned_but_keeps_its_spike_and_its_end(tmp_path):
    rows = [row_of(step, loss=99.0 if step == 4321 else 1.0) for step in range(1, 10_002)]
    write_rows(tmp_path / "metrics.jsonl", rows)
    curve = contents([tmp_path])["runs"][0]["curves"]["loss"]
    assert 500 < len(curve["x"]) <= 1000
    assert (curve["x"][-1], max(curve["high"]), min(curve["low"])) == (10_001, 99, 1)


def test_rollouts_stay_within_their_budget_and_span_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_ROLLOUT_BYTES", 100_000)
    write_run(tmp_path / "run", 200, completions=["word " * 100] * 4)
    run = contents([tmp_path / "run"])["runs"][0]
    assert 50_000 < len(json.dumps(run["groups"])) <= 100_000
    assert (run["groups"][0]["step"], run["groups"][-1]["step"]) == (1, 200)
    assert run["stepsShown"] == len(run["groups"]) < run["stepsLogged"] == 200


def test_runs_of_unequal_length_are_also_compared_at_the_same_step(tmp_path):
    for name, steps in (("a/outputs", (0, 2)), ("b/outputs", (0, 2, 4))):
        write_run(tmp_path / name, 1)
        for step in steps:
            write_evaluation(tmp_path / name, step, {"x": [step], "y": [0]})
    found = contents([tmp_path / "a/outputs", tmp_path / "b/outputs"])["comparisons"]
    assert [(row["base"], row["other"], row["after"] - row["before"]) for row in found] == [
        ("a/outputs, step 0", "a/outputs, step 2", 1),
        ("b/outputs, step 0", "b/outputs, step 4", 2),
        ("a/outputs, step 2", "b/outputs, step 2", 0),
        ("a/outputs, step 2", "b/outputs, step 4", 1),
    ]


def compared(report):
    return [(row["base"], row["other"], "before" in row or row["verdict"]) for row in report["comparisons"]]


@pytest.mark.parametrize("old", [7, None])
def test_each_graders_evaluations_are_compared_only_with_each_other(tmp_path, old):
    write_regraded_run(tmp_path / "a", old)
    report = contents([tmp_path / "a"])
    assert compared(report) == [("a, step 0", "a, step 4", True), ("a, step 6", "a, step 8", True)]
    (run,) = report["runs"]
    assert (run["reward"], run["heldOut"]) == (
        "0.100 -> 0.160 (steps 5 and 8)",
        "0.150 -> 0.300 (steps 6 and 8)",
    )
    assert not {"grader", "grader/batch"} & run["curves"].keys()


@pytest.mark.parametrize(
    ("grader", "outcome"), [(2**63, True), (2**63 + 1, "different graders"), (None, True)]
)
def test_two_runs_are_not_compared_if_their_graders_differ(tmp_path, grader, outcome):
    write_regraded_run(tmp_path / "a", new=2**63)
    write_regraded_run(tmp_path / "b", old=grader, new=grader)
    report = contents([tmp_path / "a", tmp_path / "b"])
    assert compared(report)[-1] == ("a, step 8", "b, step 8", outcome)
    assert ["do not identify its grader" in note for note in report["runs"][1]["notes"]] == [True] * (
        not grader
    )


def test_thinning_takes_no_mean_over_two_graders(tmp_path):
    rows = [
        row_of(step, reward__mean=step > 1000, grader__batch=1 + (step > 1000)) for step in range(1, 2502)
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    curve = contents([tmp_path])["runs"][0]["curves"]["reward/mean"]
    assert (set(curve["y"]), curve["cuts"]) == ({0, 1}, [1001])


@pytest.mark.parametrize(
    ("config", "steps", "held_out", "reason"),
    [
        ("orchestrator.eval.holdout = 0.2", [0], "0.243 (step 0)", "The only evaluation is that of step 0."),
        ("orchestrator.eval.holdout = 0.2", [], None, "No evaluation has finished yet."),
        ("", [], None, "To get evaluations, train with --eval.holdout 0.1."),
    ],
)
def test_with_fewer_than_two_evaluations_the_report_says_why(tmp_path, config, steps, held_out, reason):
    folder = write_run(tmp_path / "run", 1, config=config)
    write_rows(
        folder / "metrics.jsonl", [*({"step": 0, "eval/reward/mean": 0.243} for _ in steps), row_of(1)]
    )
    for step in steps:
        write_evaluation(folder, step, {"a": [0.243]})
    report = contents([folder])
    assert (report["runs"][0]["heldOut"], report["comparisons"], report["whyNoComparison"]) == (
        held_out,
        [],
        reason,
    )
