import pytest

from rl.core.records import Failure, Origin, Rollout, Trace
from rl.orchestrator.batches.batch import advantage_function


def rollout(reward, tokens=1):
    trace = Trace((0,) * (tokens + 1), (False,) + (True,) * tokens, (0.0,) * (tokens + 1))
    error = Failure("reward_error", "no") if reward is None else None
    return Rollout("p", "prompt", "text", (trace,), 1.0, "stop", Origin(), reward, error)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("grpo", [0.5 / 0.5001, 0.0, -0.5 / 0.5001]),
        ("drgrpo", [0.5, 0.0, -0.5]),
        ("drgrpo-negclipped", [0.5, 0.0, 0.0]),
        ("rloo", [0.75, 0.0, -0.75]),
        ("opo", [0.75, 0.25, -0.25]),
    ],
)
def test_each_type_matches_a_hand_worked_group_and_leaves_out_a_failed_rollout(kind, expected):
    advantage = advantage_function(
        kind, [rollout(1.0, 1), rollout(0.5, 2), rollout(None, 9), rollout(0.0, 5)]
    )
    assert [advantage(reward) for reward in (1.0, 0.5, 0.0)] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["grpo", "drgrpo", "drgrpo-negclipped", "rloo", "opo"])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.7], [0.7, None]])
def test_a_group_without_spread_has_advantages_of_exactly_zero(kind, rewards):
    assert advantage_function(kind, [rollout(reward, 3) for reward in rewards])(rewards[0]) == 0.0
