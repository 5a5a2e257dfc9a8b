import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl.cli.report.contents import contents
from tests.support.runs import PLUGINS, assert_twins, callbacks


def test_a_callbacks_metrics_reach_every_reader_and_survive_a_resume(run):
    stop = {"type": "early-stopping", "metric": "custom/total", "mode": "min", "patience": 3}
    flags = ["--orchestrator.callbacks", json.dumps([{"type": f"{PLUGINS}/hooks.py:Gauge"}, stop])]
    flags += ["--max-steps", 9, "--eval.interval", 3, "--ckpt.interval", 2]
    whole = run("whole", *flags, "--log.tensorboard").succeeded()

    rows = whole.metrics
    assert [row.get("custom/total") for row in rows] == [None, 1, 3, 6, 10]
    evaluated = [row for row in rows if "custom/doubled" in row]
    assert [row["step"] for row in evaluated] == [0, 3, 4]
    assert all(row["custom/doubled"] == 2 * row["eval/reward/mean"] for row in evaluated)
    assert "loss" in rows[-1] and "custom/undefined" not in rows[-1]
    assert "\n  total 6\n" in whole.output

    events = EventAccumulator(str(whole.folder / "logs/tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("custom/total")][-2:] == [(3, 6), (4, 10)]
    assert [each.step for each in events.Scalars("custom/doubled")] == [0, 3, 4]
    report = contents([whole.folder])
    assert report["parts"]["custom/total"] == "Custom: total"
    assert report["runs"][0]["curves"]["custom/total"]["y"] == [1, 3, 6, 10]

    assert_twins(run.resume("resumed", whole, 2, *flags).folder, whole.folder, 4)


def test_a_metric_that_belongs_to_no_step_is_refused(run):
    refused = run("run", "--max-steps", 1, *callbacks(("LogAtStart", {})))
    assert (refused.status, "only in on_step_end and on_evaluation" in refused.output) == (1, True)
