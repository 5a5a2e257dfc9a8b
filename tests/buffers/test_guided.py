import json
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from datasets import Dataset, load_from_disk
from pydantic import ValidationError

from rl.buffers.forecast import Forecast, features_of
from rl.core.errors import UserError
from rl.core.records import Branch, Help, Problem
from tests.support.buffers import Simulation, buffer_of, dataset_of, group_of, metadata_of, saved_rows

RATES = {"copy": 1.0, "sort": 0.4, "guess": 0.0}
FAILED, SOLVED, MIXED = [0.0] * 4, [1.0] * 4, [0.0, 1.0] * 2


def kinds_of_problems(size, told_by="prompt"):
    """The rate is nested, so that it is no label."""
    rng, kinds = random.Random(0), [list(RATES)[n % 3] for n in range(size)]
    texts = [" ".join(rng.choices("abcdefghijklmnop", k=4)) for _ in kinds]
    if told_by == "prompt":
        return Dataset.from_dict(
            {"prompt": list(map(" ".join, zip(kinds, texts, strict=True))), "is": nest(kinds)}
        )
    return Dataset.from_dict({"prompt": texts, "level": kinds, "is": nest(kinds)})


def nest(kinds):
    return [[kind] for kind in kinds]


def drawn_kinds(buffer, steps, rates=RATES, shaped=lambda reward, rng: reward):
    rng, drawn = random.Random(0), Counter()
    for _ in range(steps):
        for problem in buffer.sample_problems(4):
            drawn[kind := problem.info["is"][0]] += 1
            rewards = [shaped(float(rng.random() < rates[kind]), rng) for _ in range(8)]
            buffer.update([group_of(problem.id, rewards)])
        buffer.release(4)
    return drawn


def attempt(buffer, rewards, **changes):
    """One batch of one group of p0, as the buffer plans it after a draw without help. Returns the plan."""
    buffer.state.may_help = True
    plan = buffer._plan_draw(buffer.problem("p0"))
    group = group_of("p0", rewards, help_tokens=3 if plan.help else 0)
    buffer.update([replace(group, rollouts=tuple(replace(each, **changes) for each in group.rollouts))])
    buffer.release(1)
    return plan


def with_solutions(**options):
    return buffer_of(dataset_of(1, worked=["a b c d"]), "guided", solution_column="worked", **options)


@pytest.mark.parametrize("told_by", ["prompt", "column"])
def test_untried_problems_are_chosen_by_how_similar_ones_went(told_by):
    buffer = buffer_of(kinds_of_problems(3000, told_by), "guided")
    drawn_kinds(buffer, 10)
    drawn = drawn_kinds(buffer, 40)
    assert buffer.take_metrics()["buffer/tried"] > 190
    assert drawn["sort"] > 0.75 * drawn.total()
    assert drawn["copy"] and drawn["guess"]


@pytest.mark.parametrize(
    "shaped",
    [
        lambda right, rng: right + (right or rng.random() > 0.15),
        lambda right, rng: right * (1 - 0.02 * rng.random()),
        lambda right, rng: 200 * right - 100,
        lambda right, rng: -100.0 if rng.random() < 0.002 else right,
    ],
    ids=["with a part for the form", "less a little for length", "from -100 to 100", "with a rare penalty"],
)
def test_rewards_need_not_be_0_or_1(shaped):
    buffer = buffer_of(kinds_of_problems(3000), "guided")
    drawn_kinds(buffer, 10, shaped=shaped)
    drawn = drawn_kinds(buffer, 40, shaped=shaped)
    assert drawn["sort"] > 0.6 * drawn.total()
    assert drawn["copy"] < 0.15 * drawn.total()


def test_hard_and_solved_problems_return_long_before_an_epoch_ends():
    rows = dataset_of(20_000, worked=["a b c d"] * 20_000)
    run = Simulation(buffer_of(rows, "guided", solution_column="worked"), groups=8).run(60)
    helped = [group for group in run.trained if group.had_help]
    assert 0.05 < len(helped) / run.draws < 0.2
    solved = Counter(
        group.problem_id for group in run.trained if group.mean_reward == 1 and not group.had_help
    )
    assert max(solved.values()) > 1
    assert len(run.buffer.state.hard) <= 512


def test_every_batch_has_a_draw_without_help_so_every_problem_is_tried_alone_again():
    run = Simulation(with_solutions(), groups=2).run(20)
    helped = [plan.help for entry in run.log if isinstance(entry, tuple) for plan in entry]
    assert any(helped) and not any(map(all, pairwise(helped)))


def test_rewards_that_never_tie_are_not_sampled_in_halves():
    buffer = buffer_of(dataset_of(1), "guided")
    assert not any(attempt(buffer, [0.4, 0.41, 0.42, 0.43]).may_stop_early for _ in range(3))


def test_a_resume_without_one_of_the_environments_never_reads_its_problems(tmp_path):
    rows = dataset_of(10, environment=["a", "b"] * 5)
    Simulation(buffer_of(rows, "guided", shares={"a": 1, "b": 1})).run(3).buffer.save(tmp_path)
    buffer = buffer_of(rows, "guided", shares={"a": 1})
    buffer.load(tmp_path)
    assert {example.row % 2 for example in buffer.state.examples} == {0}


@pytest.mark.parametrize(
    "parts", [{"prompt": None}, {"info": None}, {"info": {"n": 9**9999}, "answer": 9**9999}]
)
def test_any_problem_that_an_environment_makes_has_features(parts):
    assert np.isfinite(features_of(Problem(**{"id": "p", "prompt": "q"} | parts))).all()


@pytest.mark.parametrize(
    ("cell", "success"),
    [
        (["one", "two"], "one"),
        ([{"role": "user", "content": "q"}, {"role": "assistant", "content": "one"}], "one"),
        ('[{"role": "assistant", "content": "one", "reasoning_content": "so"}]', "<think>so</think>one"),
        (1234, "1234"),
        (float("nan"), None),
        ([], None),
    ],
)
def test_a_solution_may_be_a_list_or_a_chat(cell, success):
    buffer = buffer_of(dataset_of(1, worked=[cell]), "guided", solution_column="worked")
    assert [attempt(buffer, FAILED).help for _ in range(2)] == [None, success and Help(success, 0.5)]


def test_the_choice_follows_the_model_when_it_solves_one_kind_and_forgets_another():
    buffer = buffer_of(kinds_of_problems(600), "guided")
    drawn_kinds(buffer, 30)
    later = RATES | {"sort": 1.0, "copy": 0.4}
    drawn_kinds(buffer, 20, later)
    drawn = drawn_kinds(buffer, 20, later)
    assert drawn["copy"] > 0.75 * drawn.total()


def test_a_problems_own_groups_decide_where_its_text_says_nothing():
    rates = [(0.0, 1.0, 0.5, 1.0, 0.0)[n % 5] for n in range(50)]
    kinds = [[str(rate)] for rate in rates]
    buffer = buffer_of(Dataset.from_dict({"id": range(50), "prompt": ["q"] * 50, "is": kinds}), "guided")
    by_kind = {str(rate): rate for rate in rates}
    drawn_kinds(buffer, 25, by_kind)
    assert drawn_kinds(buffer, 25, by_kind)["0.5"] > 55


@pytest.mark.parametrize("rates", [RATES, dict.fromkeys(RATES, 1.0)], ids=["choose off", "all solved"])
def test_without_a_choice_to_make_it_draws_in_plain_epochs(rates, tmp_path):
    buffer = buffer_of(kinds_of_problems(12), "guided", choose=rates is not RATES)
    drawn_kinds(buffer, 9, rates)
    assert {row["attempts"] for row in saved_rows(buffer, tmp_path).values()} == {3}


def test_noise_is_not_mistaken_for_a_pattern():
    rng = np.random.default_rng(0)
    features, outcomes = rng.normal(size=(300, 512)), rng.random((200, 1)).round()
    forecast = Forecast.fit(features[:200], outcomes, np.ones(200))
    assert forecast(features[200:]).std() < 0.05


def test_a_shared_instruction_does_not_hide_what_sets_prompts_apart():
    system = {"role": "system", "content": " ".join(f"rule{n}" for n in range(300))}
    prompts = [[system, {"role": "user", "content": f"{('加', '乘')[n % 2]}法 w{n}"}] for n in range(10, 50)]
    features = np.array([features_of(Problem("p", prompt)) for prompt in prompts])
    outcomes = (np.arange(40) % 2.0)[:, None]
    forecast = Forecast.fit(features[:30], outcomes[:30], np.ones(30))
    assert forecast(features[30:]) == pytest.approx(outcomes[30:], abs=0.2)


def test_the_scale_of_the_rewards_does_not_matter():
    small, large = (buffer_of(dataset_of(1), "guided", solved_at=top) for top in (1.0, 500.0))
    attempt(small, [0.0, 0.0, 0.0, 1.0])
    attempt(large, [-500.0, -500.0, -500.0, 500.0])
    assert small.state.examples == large.state.examples


@pytest.mark.parametrize(
    ("rewards", "options", "stops"),
    [(SOLVED, {}, True), (FAILED, {}, True), (MIXED, {}, False), (SOLVED, {"stop_early": False}, False)],
)
def test_only_a_group_that_is_unlikely_to_differ_may_stop_early(rewards, options, stops):
    buffer = buffer_of(dataset_of(1), "guided", **options)
    assert [attempt(buffer, rewards).may_stop_early for _ in range(2)] == [False, stops]


def released(buffer, version, *rewards):
    """The draws that are replayed beside these groups."""
    buffer.expire(version - 1)
    buffer.update([group_of("p0", each, 10 * version + at, version) for at, each in enumerate(rewards)])
    release = buffer.release(len(rewards))
    assert len(release.fresh) == len(rewards)
    return [group.draw for group in release.replayed]


def test_a_recent_group_with_rare_successes_is_replayed_for_each_that_teaches_nothing():
    buffer = buffer_of(dataset_of(1), "guided")
    assert released(buffer, 0, MIXED, [0.0, 1.0, 1.0, 1.0], [0.0, 0.0, 0.0, 1.0], FAILED) == []
    assert released(buffer, 1, SOLVED, FAILED, FAILED) == [0, 2]
    assert released(buffer, 2, [0.0, 1.0, 1.0, 1.0]) == []
    assert released(buffer, 8, FAILED) in ([0], [2])
    assert released(buffer, 9, FAILED) == []


@pytest.mark.parametrize(("options", "replayed"), [({"replay": False}, []), ({"capacity": 1}, [1])])
def test_replay_can_be_limited(options, replayed):
    buffer = buffer_of(dataset_of(1), "guided", **options)
    released(buffer, 0, MIXED, MIXED)
    assert released(buffer, 1, FAILED, FAILED) == replayed


def test_help_begins_after_a_failure_grows_with_more_and_is_withdrawn_by_successes():
    buffer = with_solutions()
    results = [FAILED, FAILED, MIXED, SOLVED, SOLVED, SOLVED, MIXED, FAILED]
    plans = [attempt(buffer, rewards) for rewards in results]
    assert [plan.help and plan.help.share for plan in plans] == [None, 0.5, 0.75, 0.75, 0.5, 0.25, None, None]
    assert plans[1].help == Help("a b c d", 0.5)


def test_help_that_is_in_vain_waits_for_another_attempt_alone():
    buffer = with_solutions(max_help=0.6661)
    shares = [plan.help and plan.help.share for plan in (attempt(buffer, FAILED) for _ in range(6))]
    assert shares == [None, 0.5, 0.6661, None, 0.6661, None]


def test_groups_with_help_are_trained_but_stay_out_of_the_history(tmp_path):
    buffer = with_solutions()
    attempt(buffer, FAILED)
    assert attempt(buffer, SOLVED).help
    metrics, row = buffer.take_metrics(), saved_rows(buffer, tmp_path)["p0"]
    assert (metrics["buffer/helped"], metrics["buffer/dropped"]) == (1, 0)
    assert (row["attempts"], row["reward_recent"], json.loads(row["best_rollout"])["reward"]) == (1, [0], 0)
    assert json.loads(row["metadata"]) == {"pass_rate": 0, "signal": 0, "help": 0.25}


@pytest.mark.parametrize(
    ("said", "success"),
    [
        ({"completion": "mine"}, "mine"),
        (
            {"messages": ({"role": "assistant", "content": "first"}, {"role": "user", "content": "x"})},
            "first",
        ),
        ({"branches": (Branch(()),)}, None),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_the_models_own_success_helps_once_it_keeps_failing(said, success, saved, tmp_path):
    buffer = buffer_of(dataset_of(1), "guided")
    attempt(buffer, [0.0, 0.0, 0.0, 1.0], **said)
    assert [attempt(buffer, FAILED).help for _ in range(2)] == [None] * 2
    if saved:
        buffer.save(tmp_path)
        buffer.load(tmp_path)
    assert attempt(buffer, FAILED).help == (success and Help(success, 0.5, is_sampled=True))


@pytest.mark.parametrize("options", [{"max_help": 0}, {"solved_at": 2.0}])
def test_there_is_no_help_when_it_is_off_or_nothing_succeeded(options):
    buffer = buffer_of(dataset_of(1), "guided", **options)
    attempt(buffer, MIXED)
    assert not any(attempt(buffer, FAILED).help for _ in range(8))


def test_a_solved_problem_that_fails_is_counted_and_drawn_often_again():
    buffer = buffer_of(dataset_of(2), "guided")
    buffer.update([group_of("p0", SOLVED), group_of("p1", MIXED)])
    buffer.release(2)
    assert 0 < [problem.id for problem in buffer.sample_problems(200)].count("p0") < 25
    attempt(buffer, FAILED)
    assert buffer.take_metrics()["buffer/forgotten"] == 1
    assert [problem.id for problem in buffer.sample_problems(200)].count("p0") > 50


@pytest.mark.parametrize("before", ["simple", "guided"])
def test_a_new_stage_knows_from_the_dataset_alone_which_untried_problems_to_choose(before, tmp_path):
    first = buffer_of(kinds_of_problems(900), before)
    drawn_kinds(first, 15)
    first.save(tmp_path)
    second = buffer_of(load_from_disk(tmp_path / "buffer").shuffle(0), "guided", from_scratch=False)
    assert Counter(problem.info["is"][0] for problem in second.sample_problems(100))["sort"] > 70


def test_a_new_stage_samples_every_kind_of_a_history_that_cycles_through_them():
    rows = dataset_of(1500, metadata=['{"reward": 0.5}'] * 1500, rollouts=["[]"] * 1500)
    examples = buffer_of(rows, "guided", from_scratch=False).state.examples
    assert min(Counter(example.row % 3 for example in examples)[kind] for kind in range(3)) > 140


def test_metadata_reads_the_same_however_it_is_spelled(tmp_path):
    written = metadata_of(saved_rows(Simulation(buffer_of(dataset_of(30), "guided")).run(5).buffer, tmp_path))
    assert {marks["signal"] is None for marks in written.values()} == {True, False}
    dataset = load_from_disk(tmp_path / "buffer")
    respelled = dataset.map(lambda row: {"metadata": json.dumps(json.loads(row["metadata"]), indent=1)})
    for number, rows in enumerate((dataset, respelled)):
        again = buffer_of(rows, "guided", from_scratch=False)
        assert metadata_of(saved_rows(again, tmp_path / str(number))) == written


def test_a_users_own_metadata_keys_are_left_alone_and_wrong_shares_are_refused():
    def start(marks):
        rows = dataset_of(1, metadata=[json.dumps(marks)], rollouts=["[]"])
        return buffer_of(rows, "guided", from_scratch=False)

    assert start({"help": "see page 3"}).state.examples == []
    with pytest.raises(UserError, match=r"metadata in row 0.*from 0 to 1"):
        start({"pass_rate": 40, "signal": 0, "help": None})


def test_options_that_would_have_no_effect_are_refused():
    with pytest.raises(UserError, match=r"no column 'workd'.*worked"):
        buffer_of(dataset_of(1, worked=["x"]), "guided", solution_column="workd")
    with pytest.raises(UserError, match="which is not text"):
        buffer_of(dataset_of(1, worked=[{"steps": 3}]), "guided", solution_column="worked")
    with pytest.raises(ValidationError, match="max_help 0 turns off"):
        with_solutions(max_help=0)
    with pytest.raises(ValidationError, match="no effect without replay"):
        buffer_of(dataset_of(1), "guided", replay=False, capacity=5)
    with pytest.raises(ValidationError, match="no effect without choose"):
        buffer_of(dataset_of(1), "guided", choose=False, exploration=0.5)


def test_a_resume_brings_back_the_same_hard_and_solved_problems(tmp_path):
    rows = dataset_of(2000, worked=["a b c d"] * 2000)
    twin, resumed = (Simulation(buffer_of(rows, "guided", solution_column="worked"), 8).run(15) for _ in "ab")
    waiting = dict(twin.buffer.state.solved)
    resumed.buffer.save(tmp_path)
    resumed.buffer = buffer_of(rows, "guided", solution_column="worked", seed=9)
    resumed.buffer.load(tmp_path)
    assert resumed.run(30).log == twin.run(30).log
    assert resumed.replayed == twin.replayed != []
    assert not waiting.items() <= twin.buffer.state.solved.items()
