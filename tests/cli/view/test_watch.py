from dataclasses import replace

import pytest

from rl.cli.view.widgets import chart
from tests.support.watching import AWKWARD, batch_of, row_of, write_regraded_run, write_rows


def view(watch, width=79, height=22):
    return [line.plain for line in watch.dashboard(width, height)]


def test_without_a_terminal_a_step_is_one_plain_line(watching, capsys):
    with watching() as watch:
        watch.on_phase("training")
        watch.on_step(batch_of(1), row_of(1, reward__mean=0.5, loss=0.25))
    assert capsys.readouterr() == ("Step   1/100  reward 0.500  loss +0.250  2.0 s\n", "")


def test_the_view_says_how_the_run_stands(watching, tmp_path):
    with watching("--eval.interval", 50) as watch:
        watch.on_evaluation(0, {"eval/reward/mean": 0.25, "time/eval": 30})
        for step in range(1, 11):
            watch.on_step(batch_of(step), row_of(step))
        watch.on_save(tmp_path / "step_10")
        watch.on_phase("evaluating")
        watch.on_eval_progress(3, 40)
        text = "\n".join(view(watch, width=200))
    # 90 steps of 2 s, and two evaluations of 30 s.
    expected = ["Step 10/100", "4 min 0 s left", "3/40 problems", "200 completion tokens/s", "step_10"]
    expected += ["trainer 25% of the time, sampler 75%", "10 easy, 50 normal, 5 hard", "0.250 at step 0"]
    assert [part for part in [*expected, "Best  1.00 good", "Worst 0.00 bad"] if part not in text] == []


@pytest.mark.parametrize("width", [1, 12, 39, 79, 200])
def test_the_view_fits_any_terminal_whatever_the_text(watching, width):
    with watching("--max-steps", 100_000) as watch:
        for step in range(1, 4):
            batch = batch_of(step, [f"{AWKWARD}\n\t\r" * 50] * 2, [{"role": "user", "content": AWKWARD}])
            watch.on_step(batch, row_of(step, loss=-1.23456e-7 * step, reward__mean=1e30))
        for height in range(1, 30):
            lines = watch.dashboard(width, height)
            assert 1 <= len(lines) <= height
            assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)


def test_a_resumed_view_carries_the_earlier_curve(watching, tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [row_of(step, reward__mean=step / 8) for step in range(1, 8)])
    with watching(step=7) as watch:
        text = "\n".join(view(watch))
    assert [part for part in ("Step 7/100", "0.125┤", "0.875┤") if part not in text] == []


def test_steps_without_a_reward_show_the_loss(watching, capsys):
    with watching("--max-steps", 2, "--algorithm", "sft") as watch:
        for step in (1, 2):
            batch = replace(batch_of(step), entries=())
            watch.on_step(batch, {"step": step, "loss": 3.0 - step, "time/step": 1.0})
        watch.on_phase("training")
        text = "\n".join(view(watch))
        watch.on_finish(2)
    assert [word for word in ("Loss", "Reward", "Best", "sampler") if word in text] == ["Loss"]
    assert "Training loss    2.000 -> 1.000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("trainable", "trained", "reason"),
    [(9, 0, "no signal"), (0, 0, "no tokens to train on"), (9, 9, "not finite")],
)
def test_a_skipped_step_says_so_and_adds_no_zero_to_the_loss(watching, capsys, trainable, trained, reason):
    tokens = {"tokens__trainable": trainable, "tokens__trained": trained}
    with watching() as watch:
        watch.on_step(batch_of(1), row_of(1, loss=0.25))
        watch.on_step(batch_of(2), row_of(2, reward__mean=1, loss=0.0, grad_norm=0.0, skipped=1, **tokens))
        assert "Loss 0.250" in "\n".join(view(watch))
    assert capsys.readouterr().out.splitlines()[1] == f"Step   2/100  reward 1.000  skipped ({reason})  2.0 s"


def test_the_summary_gives_the_step_lines_rewards_under_their_labels(watching, capsys):
    with watching("--max-steps", 10) as watch:
        for step in range(1, 11):
            watch.on_step(
                batch_of(step), row_of(step, reward__mean=step / 10, reward__sampled_mean=step / 100)
            )
        watch.on_finish(10)
    lines = capsys.readouterr().out.splitlines()
    assert lines[9].startswith("Step 10/10  reward 1.000  sampled 0.100  loss")
    assert lines[11:13] == [
        "  Training reward  0.150 -> 0.950 (means of steps 1-2 and 9-10)",
        "  Sampled reward   0.015 -> 0.095 (means of steps 1-2 and 9-10)",
    ]


@pytest.mark.parametrize(
    ("scores", "shown"),
    [
        (["score/exact", "score/style"], ["Parts      exact 0.500, style 0.500"]),
        (["env/a/score/x", "env/a/score/y", "env/b/score/x"], ["Parts      a/x 0.500, a/y 0.500"]),
        (["eval/scores/exact", "eval/scores/style"], ["  parts    exact 0.500, style 0.500"]),
        (["score/grade", "score/grade/x", "score/grade/y"], ["Parts      x 0.500, y 0.500"]),
        (["score/exact", "eval/scores/exact"], []),
    ],
)
def test_the_view_shows_the_parts_of_a_reward_that_has_several(watching, scores, shown):
    with watching() as watch:
        watch.on_step(batch_of(1), row_of(1, eval__reward__mean=1) | dict.fromkeys(scores, 0.5))
        assert [line for line in view(watch) if "arts" in line] == shown


@pytest.mark.parametrize(("old", "verb"), [(7, "changed"), (None, "may have changed")])
def test_the_view_and_the_summary_start_anew_where_the_grader_changed(watching, tmp_path, capsys, old, verb):
    rows = write_regraded_run(tmp_path / "run", old)
    write_rows(tmp_path / "run/metrics.jsonl", rows[:5])
    with watching("--output-dir", tmp_path / "run", step=4) as watch:
        for row in rows[5:]:
            watch.on_step(batch_of(row["step"]), row)
        text = "\n".join(view(watch))
        watch.on_finish(8)
    change = f"{verb} at step 5 in training and at step 6 in evaluation"
    assert "0.300 at step 8, from 0.150 at step 6" in text and change in text and "0.9┤" not in text
    output = capsys.readouterr()
    assert output.err.count(f"The grader {verb} at step 5") == output.err.count("The grader") == 1
    assert output.out.splitlines()[5:9] == [
        "  Training reward  0.100 -> 0.160 (steps 5 and 8)",
        "  Held-out reward  0.150 -> 0.300 (steps 6 and 8)",
        "  Held-out change  +0.150 (95% CI -0.485 to +0.785, 2 problems): unclear",
        f"  The grader {change}. Rewards are not compared across a change.",
    ]


def test_a_rising_curve_is_drawn_from_bottom_left_to_top_right():
    lines = chart(range(8), width=13, height=2, style="")
    assert [line.plain for line in lines] == ["       7┤  ⡠⠊", "       0┤⡠⠊  "]


def test_the_view_shows_the_users_own_metrics(watching):
    with watching() as watch:
        watch.on_evaluation(0, {"eval/reward/mean": 0.25, "custom/held": 2.0})
        watch.on_step(batch_of(1), row_of(1))
        watch.on_more_metrics(1, {"custom/distinct": 0.625})
        assert "Custom     held 2, distinct 0.625" in view(watch)
