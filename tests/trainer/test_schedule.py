import pytest

from rl.core.errors import UserError
from rl.trainer.config import CosineSchedulerConfig, TrainerConfig, check_schedule, learning_rate


@pytest.mark.parametrize(
    ("scheduler", "max_steps", "rates"),
    [
        ({}, None, [8, 8, 8]),
        ({"warmup_steps": 4}, 5, [2, 4, 6, 8, 8]),
        ({"type": "linear"}, 4, [8, 6, 4, 2]),
        ({"type": "linear", "warmup_steps": 2, "min_lr": 4}, 6, [4, 8, 8, 7, 6, 5]),
        ({"type": "linear", "decay_steps": 2}, 5, [8, 8, 8, 8, 4]),
        ({"type": "linear", "decay_steps": 8}, 3, [8, 7, 6]),
        ({"type": "linear", "decay_steps": 2, "min_lr": 2}, None, [8, 5, 2, 2]),
        ({"type": "cosine", "warmup_steps": 1}, 4, [8, 8, 6, 2]),
        ({"type": "cosine", "warmup_steps": 4}, 2, [2, 4]),
    ],
)
def test_curves(scheduler, max_steps, rates):
    config = TrainerConfig.model_validate({"optim": {"lr": 8}, "scheduler": scheduler})
    assert [learning_rate(config, step + 1, max_steps) for step in range(len(rates))] == pytest.approx(rates)


def test_a_decay_without_an_end_is_refused():
    with pytest.raises(UserError, match="--max-steps"):
        check_schedule(CosineSchedulerConfig(), None)
