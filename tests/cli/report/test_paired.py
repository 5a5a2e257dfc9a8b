import random

import pytest

from rl.cli.report.paired import compare, compare_over_seeds
from rl.cli.report.run_files import RunFiles
from tests.support.watching import write_evaluation, write_rows


def test_the_interval_is_that_of_a_paired_t_test():
    # Student's sleep data, for which R's t.test gives 1.58, from 0.7001 to 2.4599.
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    change = compare(dict(enumerate(before)), dict(reversed(list(enumerate(after)))))
    assert change.after - change.before == pytest.approx(1.58)
    assert change.interval == pytest.approx((0.7001, 2.4599), abs=1e-3)
    assert change.verdict == "better"
    assert compare(dict(enumerate(after)), dict(enumerate(before))).verdict == "worse"


def test_one_more_solved_problem_is_not_called_an_improvement():
    before = dict.fromkeys(range(20), 0.0)
    assert compare(before, before | {3: 1.0}).verdict == "unclear"
    assert str(compare(before, before)) == "+0.000 (no interval, 20 problems): no change"


def test_the_interval_holds_no_change_that_rewards_cannot_make():
    before, after = dict.fromkeys(range(10), 0.0), dict.fromkeys(range(10), 1.0) | {0: 0.0}
    assert compare(before, after).interval == pytest.approx((0.674, 1), abs=1e-3)
    assert compare(after, before).interval == pytest.approx((-1, -0.674), abs=1e-3)


def test_only_problems_with_a_reward_on_both_sides_are_paired(tmp_path):
    write_evaluation(tmp_path, 0, {"a": [0, 1], "b": [0, None], "failed": [None], "gone": [1]})
    write_evaluation(tmp_path, 5, {"b": [1, 1], "a": [1, 1], "failed": [1], "new": [0]})
    files = RunFiles(tmp_path)
    change = compare(files.held_out_rewards(0), files.held_out_rewards(5))
    assert (change.problems, change.before, change.after) == (2, 0.25, 1.0)


def test_other_problems_under_the_same_ids_are_not_paired(tmp_path):
    write_evaluation(tmp_path, 0, {"1": [0]})
    write_rows(tmp_path / "evals/step_1.jsonl", [{"problem_id": "1", "prompt": "Another", "reward": 1}])
    files = RunFiles(tmp_path)
    assert compare(files.held_out_rewards(0), files.held_out_rewards(1)) is None


@pytest.mark.parametrize(("of_a_run", "of_a_problem"), [(0.1, 0.0), (0.0, 0.3), (0.03, 0.1)])
def test_the_interval_over_seeds_covers_the_luck_of_runs_and_the_choice_of_problems(of_a_run, of_a_problem):
    rng = random.Random(0)

    def sweep(gain):
        def run(effects):
            luck = rng.gauss(0.5, of_a_run)
            return {key: luck + effect + rng.gauss(0, 0.1) for key, effect in enumerate(effects)}

        effects = [rng.gauss(gain, of_a_problem) for _ in range(30)]
        return [(run([0] * 30), run(effects)) for _ in range(3)]

    alike = [sweep(0) for _ in range(200)]
    assert sum(compare_over_seeds(pairs).verdict != "unclear" for pairs in alike) <= 0.07 * 200
    assert sum(compare_over_seeds(sweep(0.6)).verdict == "better" for _ in range(50)) >= 40
    if of_a_run == 0.1:  # One seed's interval takes a run's luck for an effect.
        assert sum(compare_over_seeds(pairs[:1]).verdict != "unclear" for pairs in alike) > 100
