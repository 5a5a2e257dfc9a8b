import json

from rl.cli.report import contents as module
from rl.cli.report.contents import contents
from tests.support.watching import row_of, write_evaluation, write_rows, write_run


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
