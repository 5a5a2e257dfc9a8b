from dataclasses import replace

import pytest

from rl.cli.view.widgets import chart
from tests.support.watching import AWKWARD, batch_of, row_of, write_rows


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


def test_a_rising_curve_is_drawn_from_bottom_left_to_top_right():
    lines = chart(range(8), width=13, height=2, style="")
    assert [line.plain for line in lines] == ["       7┤  ⡠⠊", "       0┤⡠⠊  "]
