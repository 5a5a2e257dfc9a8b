import pytest

from rl.core.records import Failure, Group, Origin, Rollout, Trace
from rl.orchestrator.batches.advantages import AdvantageFunction
from rl.orchestrator.batches.batch import make_batch
from rl.orchestrator.config import OrchestratorConfig
from rl.trainer.config import BUILT_IN_ADVANTAGES


def rollout(reward, tokens=1):
    trace = Trace((0,) * (tokens + 1), (False,) + (True,) * tokens, (0.0,) * (tokens + 1))
    error = Failure("reward_error", "no") if reward is None else None
    return Rollout("p", "prompt", "text", (trace,), 1.0, "stop", Origin(), reward, error)


def batch_of(kind, rollouts, **config):
    group, advantage = Group(0, "p", tuple(rollouts)), kind and AdvantageFunction(kind)
    return make_batch(1, [group], [], OrchestratorConfig(**config), advantage)


def advantages(kind, rollouts, **config):
    return [sample.advantage for sample in batch_of(kind, rollouts, **config).samples]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("grpo", [0.5 / 0.5001, 0.0, -0.5 / 0.5001]),
        ("drgrpo", [0.5, 0.0, -0.5]),
        ("drgrpo-negclipped", [0.5, 0.0, 0.0]),
        ("rloo", [0.75, 0.0, -0.75]),
        ("opo", [0.75, 0.25, -0.25]),
        ("maxrl", [1.0, 0.0, -1.0]),
    ],
)
def test_each_type_matches_a_hand_worked_group_and_leaves_out_a_failed_rollout(kind, expected):
    group = [rollout(1.0, 1), rollout(0.5, 2), rollout(None, 9), rollout(0.0, 5)]
    assert advantages(kind, group) == pytest.approx(expected)


@pytest.mark.parametrize("kind", BUILT_IN_ADVANTAGES)
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.0] * 2, [0.7], [0.7, None]])
def test_a_group_without_spread_has_advantages_of_exactly_zero(kind, rewards):
    assert set(advantages(kind, [rollout(reward, 3) for reward in rewards])) == {0.0}


def test_the_length_penalty_is_trained_on_and_stays_out_of_the_rewards_that_are_logged():
    group = [rollout(1.0, tokens) for tokens in (2, 6, 8, 10)]
    config = {"length_penalty": {"margin": 4, "coef": 2}, "sampling": {"max_tokens": 10}}
    assert advantages("drgrpo", group, **config) == [0.75, 0.75, -0.25, -1.25]
    batch = batch_of(None, group, **config)
    assert [sample.rollout.reward for sample in batch.samples] == [1, 1, 0, -1]
    assert [entry.rollout.reward for entry in batch.entries] == [1, 1, 1, 1]
    assert (batch.metrics["reward/mean"], batch.metrics["reward/length_penalty"]) == (1, -0.75)
