import json
import re

import pytest

from tests.support.runs import rl
from tests.support.watching import write_run


def data_of(page):
    return json.loads(re.search('id="data"[^>]*>(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def test_a_real_resumed_run_is_reported(run, tmp_path):
    flags = ["--ckpt.resume-step", "auto", "--eval.interval", 2]
    run("run", *flags, "--max-steps", 2).succeeded()
    result = run("run", *flags, "--max-steps", 3).succeeded()
    rl("report", result.folder, "--out", tmp_path / "report.html").succeeded()
    data = data_of(tmp_path / "report.html")
    (shown,) = data["runs"]
    assert shown["curves"]["reward/mean"]["y"] == pytest.approx(
        [row["reward/mean"] for row in result.metrics[1:]], rel=1e-5
    )
    assert [(launch["step"], launch["resumed"]) for launch in shown["launches"]] == [(0, False), (2, True)]
    assert [len(group["rollouts"]) for group in shown["groups"] if "heldOut" not in group] == [4] * 6
    (change,) = data["comparisons"]
    first, last = (result.metrics[index]["eval/reward/mean"] for index in (0, -1))
    assert (change["before"], change["after"]) == pytest.approx((first, last))
    assert f"Held-out reward  {first:.3f} -> {last:.3f} (steps 0 and 3)" in result.output


def test_a_real_step_without_signal_reads_as_skipped(run):
    result = run("run", "--max-steps", 1, "--orchestrator.environment.args", '{"constant": 1}').succeeded()
    assert "Step 1/1  reward 1.000  skipped (no signal)" in result.output and "loss" not in result.output


def test_a_run_that_was_killed_in_the_middle_of_a_line_is_reported(tmp_path):
    folder = write_run(tmp_path / "run", 3, loss=float("nan"))
    for name in ("metrics.jsonl", "rollouts/step_3.jsonl"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    result = rl("report", folder, "--out", tmp_path / "new/report.html").succeeded()
    (shown,) = data_of(tmp_path / "new/report.html")["runs"]
    assert (shown["step"], "loss" in shown["curves"], "Note" in result.output) == (2, False, False)


def test_a_damaged_line_is_named(tmp_path):
    metrics = write_run(tmp_path / "run", 2) / "metrics.jsonl"
    metrics.write_text("oops\n" + metrics.read_text())
    assert "metrics.jsonl, line 1" in rl("report", metrics.parent, "--out", tmp_path / "r.html").output


def test_only_an_earlier_report_is_overwritten(tmp_path):
    folder = write_run(tmp_path / "run", 1)
    for _ in range(2):
        rl("report", folder, "--out", tmp_path / "report.html").succeeded()
    before = (folder / "metrics.jsonl").read_bytes()
    for out in (folder / "metrics.jsonl", folder):
        result = rl("report", folder, "--out", out)
        assert (result.status, "--out" in result.output) == (2, True)
    assert (folder / "metrics.jsonl").read_bytes() == before


def test_a_folder_that_is_no_run_is_refused_with_a_hint(tmp_path):
    folder = write_run(tmp_path / "outputs", 1)
    result = rl("report", tmp_path, "--out", tmp_path / "report.html")
    assert (result.status, f"Did you mean {folder}?" in result.output) == (2, True)
    assert not (tmp_path / "report.html").exists()
