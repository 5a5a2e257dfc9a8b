import asyncio
import logging
import math
import sys
import threading

import numpy as np
import pytest

from rl import Environment, Problem, Score
from rl.core.errors import RunError
from rl.core.records import Group
from rl.orchestrator.clients.connection import RequestFailed
from tests.support.episodes import Chat, ScriptedModel, chat_tokenizer, play, scripted


def says_its_seed():
    return ScriptedModel(chat_tokenizer(), lambda prompt, seed: str(seed))


class Graded(Environment):
    def __init__(self, grade):
        self.grade = grade

    def score(self, episode):
        return self.grade(int(episode.completion))


def test_rewards_that_are_not_finite_numbers_are_failures():
    verdicts = [1, 0, None, math.nan, math.inf, "1", {}, {"a": None}, [1.0]]
    rollouts = play(Graded(verdicts.__getitem__), says_its_seed(), count=len(verdicts))
    assert [rollout.reward for rollout in rollouts] == [1.0, 0.0, *[None] * 7]
    assert {rollout.error.kind for rollout in rollouts[2:]} == {"reward_error"}
    assert Group(0, "p", tuple(rollouts)).mean_reward == 0.5


def test_a_reward_that_would_overflow_is_a_failure_that_names_its_environment():
    rollouts = play(Graded([1e308, -1e308].__getitem__), says_its_seed(), count=2)
    assert all("The environment Graded" in rollout.error.message for rollout in rollouts)


def test_the_first_sum_of_named_scores_gets_a_notice(caplog):
    rollouts = play(Graded(lambda _: {"score": 1, "acc": 1}), says_its_seed(), count=2)
    assert [rollout.reward for rollout in rollouts] == [2, 2]
    assert caplog.text.count("their sum is the reward") == 1


@pytest.mark.parametrize(
    ("verdict", "reward", "scores"),
    [
        (True, 1.0, {}),
        (np.float32(0.5), 0.5, {}),
        ({"a": 1, "b": 0.5}, 1.5, {"a": 1.0, "b": 0.5}),
        ({"reward": 0.25, "a": 7, "absent": None}, 0.25, {"a": 7.0}),
        (Score(2, {"a": 3}), 2.0, {"a": 3.0}),
    ],
)
def test_each_form_of_verdict_gives_a_reward_and_its_parts(verdict, reward, scores):
    (rollout,) = play(Graded(lambda seed: verdict), says_its_seed())
    assert (rollout.reward, rollout.scores, rollout.error) == (reward, scores, None)


def test_a_grader_that_raises_fails_its_rollouts_and_logs_one_traceback(caplog):
    with caplog.at_level(logging.WARNING):
        rollouts = play(Graded(lambda seed: 1 / (seed % 10)), says_its_seed(), count=30)
    assert [index for index, rollout in enumerate(rollouts) if rollout.error] == [0, 10, 20]
    assert "ZeroDivisionError" in rollouts[0].error.message
    assert caplog.text.count("Traceback") == 1


@pytest.mark.parametrize("escape", [lambda seed: sys.exit(3), lambda seed: next(iter(()))])
def test_exit_and_stop_iteration_in_a_grader_are_ordinary_failures(escape):
    assert play(Graded(escape), says_its_seed())[0].error.kind == "reward_error"


def test_a_spinning_grader_is_stopped_while_the_others_finish():
    stopped = threading.Event()

    def grade(seed):
        try:
            while seed == 1:
                pass
        finally:
            if seed == 1:
                stopped.set()
        return 1.0

    rollouts = play(Graded(grade), says_its_seed(), count=3, timeout=1)
    assert [rollout.reward for rollout in rollouts] == [1.0, None, 1.0]
    assert rollouts[1].error.kind == "timeout"
    assert stopped.wait(30)


def test_a_blocked_method_runs_on_a_thread_that_cannot_keep_the_process_alive():
    release, threads = threading.Event(), []

    class Stuck(Chat):
        def respond(self, episode):
            threads.append(threading.current_thread())
            release.wait()

    (rollout,) = play(Stuck(), scripted("x"), timeout=1)
    assert rollout.error.kind == "timeout"
    assert threads[0].is_alive() and threads[0].daemon
    release.set()


def test_waiting_for_the_server_does_not_count_against_the_environment():
    class Instant(Environment):
        async def messages(self, problem):
            return "hi"

        async def respond(self, episode):
            return None

        async def score(self, episode):
            return 1.0

    model = ScriptedModel(chat_tokenizer(), lambda prompt, seed: asyncio.sleep(0.2, "late"))
    assert play(Instant(), model, timeout=0.05)[0].reward == 1.0


def test_one_failed_request_leaves_the_group_whole_and_in_order():
    async def script(prompt, seed):
        await asyncio.sleep((3 - seed) / 100)
        if seed == 1:
            raise RequestFailed("HTTP 500")
        return str(seed)

    rollouts = play(Graded(float), ScriptedModel(chat_tokenizer(), script), count=3)
    assert [rollout.reward for rollout in rollouts] == [0.0, None, 2.0]
    assert (rollouts[1].error.kind, rollouts[1].finish_reason) == ("request_failed", "error")
    assert {rollout.origin.policy_version for rollout in rollouts} == {3}


def test_a_dead_server_ends_the_group_and_its_other_requests():
    async def script(prompt, seed):
        if seed == 0:
            raise RunError("dead")
        await asyncio.Event().wait()

    with pytest.raises(RunError, match="dead"):
        play(Chat(), ScriptedModel(chat_tokenizer(), script), count=3)


def test_each_episode_has_its_own_state_and_dice_that_follow_from_its_seed():
    class Dice(Environment):
        max_turns = 3

        def respond(self, episode):
            episode.problem.info["rolls"].append(episode.rng.random())
            episode.state["turns"] = episode.state.get("turns", 0) + 1
            return "roll"

        def score(self, episode):
            rolls = episode.problem.info["rolls"]
            return {"reward": sum(rolls), "rolls": len(rolls), "turns": episode.state["turns"]}

    problem = Problem("p", "hi", info={"rolls": []})
    first, second = (play(Dice(), scripted(*"abc"), count=4, problem=problem) for _ in range(2))
    assert first == second
    assert len({rollout.reward for rollout in first}) == 4
    assert all(rollout.scores == {"rolls": 3, "turns": 3} for rollout in first)


def test_a_reply_of_the_wrong_kind_names_the_method():
    class Wrong(Chat):
        def respond(self, episode):
            return 7

    (rollout,) = play(Wrong(2), scripted("x"))
    assert rollout.error.kind == "environment_error"
    assert "respond() must return" in rollout.error.message


class Together(Environment):
    def __init__(self, grade):
        self.grade = grade

    def respond(self, episode):
        assert episode.completion != "1"

    def score_group(self, episodes):
        return self.grade([int(episode.completion) for episode in episodes])


def test_a_group_is_scored_at_once_without_its_failed_episodes():
    environment = Together(
        lambda seeds: [KeyError("x") if seed == 2 else seed + len(seeds) for seed in seeds]
    )
    rollouts = play(environment, says_its_seed(), count=4)
    assert [rollout.reward for rollout in rollouts] == [3.0, None, None, 6.0]
    assert [rollout.error.kind for rollout in rollouts[1:3]] == ["environment_error", "reward_error"]


def test_too_few_rewards_for_a_group_fail_all_of_it():
    rollouts = play(Together(lambda seeds: [1.0]), says_its_seed(), count=3)
    assert all(rollout.reward is None for rollout in rollouts)
    assert "1 rewards for 2 episodes" in rollouts[0].error.message
