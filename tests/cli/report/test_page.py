"""The report as Chromium shows it."""

import json
from contextlib import contextmanager

import pytest
import tomli_w

from rl.core.text import printable
from tests.support.browser import running_browser
from tests.support.runs import rl
from tests.support.watching import AWKWARD, write_evaluation, write_regraded_run, write_rows, write_run

NAME = "<b>second & <a href='x'>run"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    first = write_run(root / "first", 30, config="seed = 0\nmax_steps = 30\n")
    config = tomli_w.dumps({"seed": 1, "max_steps": 30, "model": {"name": AWKWARD}})
    second = write_run(
        root / NAME, 3, config=config, completions=(AWKWARD, "bad"), prompt=AWKWARD, **{AWKWARD: 1}
    )
    change = {"key": "trainer.optim.lr", "before": 1e-5, "after": 2e-5}
    launches = [{"step": 0, "resumed_from": None}, {"step": 12, "resumed_from": "x", "changes": [change]}]
    write_rows(first / "history.jsonl", launches)
    write_evaluation(first, 3, {"a": [0.1], "b": [0.5], "c": [0.3]})
    write_evaluation(second, 3, {"c": [0.6], "b": [0.7], "a": [0.35]})
    call = {"function": {"name": "add", "arguments": "<b>1</b>"}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call], "tokens": 9}
    aside = {"messages": [{"role": "assistant", "content": "aside"}], "parent": 0, "shared": 1}
    branches = [{"messages": [{"role": "user", "content": "Hi"}, turn]}, aside]
    write_rows(first / "rollouts/step_5.jsonl", [{"completion": "3", "reward": 1, "branches": branches}])
    with shown(root, first, second) as browser:
        yield browser


@pytest.fixture(scope="module")
def regraded(tmp_path_factory):
    """A run whose reward has two parts, and whose grader changed so that no evaluations can be compared."""
    root = tmp_path_factory.mktemp("regraded")
    rows = write_regraded_run(root / "run")
    rows[8] |= {f"{kind}/{name}": 1 for kind in ("score", "eval/scores") for name in ("exact", "<b>")}
    write_rows(root / "run/metrics.jsonl", rows)
    for step in (0, 2, 8):
        (root / f"run/evals/step_{step}.jsonl").unlink()
    with shown(root, root / "run") as browser:
        yield browser


@contextmanager
def shown(root, *folders):
    rl("report", *folders, "--out", root / "report.html").succeeded()
    with running_browser(root / "profile") as browser:
        browser.open(root / "report.html")
        # A chart is drawn when it comes into view.
        for charts in ("#main-charts", "#pools"):
            browser.evaluate(f"document.querySelector('{charts}').scrollIntoView()")
            browser.wait_for(f"document.querySelector('{charts} .scatterlayer path')")
        yield browser


def choose(page, control, value):
    node = f"document.getElementById('{control}')"
    page.evaluate(f"{node}.value = {json.dumps(value)}; {node}.dispatchEvent(new Event('input'))")


def test_runs_are_overlaid_with_their_resumes_marked(page):
    chart = "document.querySelector('#main-charts .plot')"
    assert page.evaluate(f"{chart}.data.map(trace => trace.x.length)") == [30, 3]
    assert page.evaluate(f"{chart}.querySelectorAll('.scatterlayer .js-line').length") == 2
    assert page.evaluate(f"{chart}.layout.shapes.map(shape => shape.x0)") == [12]
    assert page.texts("#launches td")[-2:] == ["Resumed from step 12", "trainer.optim.lr: 1e-05 → 2e-05"]


def test_the_paired_difference_and_the_settings_that_differ_are_shown(page):
    assert page.texts("#evaluations td")[3:] == ["+0.250", "+0.126 to +0.374", "3", "better"]
    assert page.texts("#settings td:first-child") == ["seed", "model.name"]
    page.evaluate("document.getElementById('only-differences').click()")
    assert "max_steps" in page.texts("#settings td:first-child")


def test_a_search_finds_a_group_that_opens_to_its_rollouts(page):
    choose(page, "search", "P17")
    assert page.texts("#found") == ["1 of 39 groups."]
    page.evaluate("document.querySelector('.group summary').click()")
    page.wait_for("document.querySelector('.group td')")
    assert page.texts(".group td") == [
        "1.000",
        "0.500",
        "trained",
        "good",
        "0.000",
        "-0.500",
        "trained",
        "bad",
    ]


def test_an_agents_rollout_opens_to_its_calls_and_branches(page):
    choose(page, "search", "aside")
    page.evaluate("document.querySelector('.group summary').click()")
    page.wait_for("document.querySelector('.group td')")
    assert list(zip(page.texts(".line .label"), page.texts(".line pre"), strict=True)) == [
        ("Branch 1", ""),
        ("1. user", "Hi"),
        ("2. reasoning", "hm"),
        ("2. assistant, 9 tokens", "-> add(<b>1</b>)"),
        ("Branch 2, after message 1 of branch 1", ""),
        ("2. assistant", "aside"),
        ("Graded answer", "3"),
    ]


def test_text_stays_text_and_nothing_is_fetched(page):
    choose(page, "search", "onerror")
    page.evaluate("document.querySelector('.group summary').click()")
    page.wait_for("document.querySelector('.group td')")
    assert page.texts(".group pre")[:2] == [printable(AWKWARD)] * 2
    assert AWKWARD in page.texts("#settings td")
    assert AWKWARD in page.texts("figcaption")
    page.evaluate("void Plotly.Fx.hover(document.querySelector('.plot'), {xval: 2})")
    page.wait_for("document.querySelector('.hoverlayer text')")
    assert any(NAME in text for text in page.texts(".hoverlayer text"))
    assert page.evaluate("document.querySelectorAll('main img, main b, .hoverlayer a').length") == 0
    assert page.evaluate("window.ran") is None
    assert [url.rpartition("/")[2] for url in page.requests] == ["report.html"]
    assert page.complaints == []


def test_a_rewards_parts_are_among_the_first_charts(regraded):
    parts = [f"{kind} part: {name}" for kind in ("Reward", "Held-out") for name in ("<b>", "exact")]
    assert regraded.texts("#main-charts figcaption")[2:7] == [*parts, "Loss"]


def test_no_line_joins_two_graders(regraded):
    charts = "[...document.querySelectorAll('#main-charts .plot')].slice(0, 2)"
    regraded.wait_for(f"{charts}.every(chart => chart.data)")
    steps = regraded.evaluate(f"{charts}.map(chart => chart.data.map(trace => trace.x))")
    assert steps == [[[1, 2, 3, 4], [5, 6, 7, 8]], [[0, 2, 4], [6, 8]]]
    assert regraded.evaluate(f"{charts}.map(chart => chart.layout.shapes.map(mark => mark.x0))") == [[5], [6]]
    assert "changed at step 5 in training and at step 6 in evaluation." in regraded.texts("#runs p")[0]
    assert regraded.texts("#evaluations p")[-1].endswith("No two evaluations in a row had the same grader.")
    assert regraded.complaints == []
