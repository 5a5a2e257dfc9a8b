import pytest
from pydantic import ValidationError

from rl.trainer.config import TrainerConfig


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"workers": 0}, "greater than or equal to 1"),
        ({"max_seq_len": 8, "burn_in_len": 8}, "must be larger"),
        ({"burn_in_len": 8}, "needs max_seq_len"),
        ({"ppo": {"kl_coef": 0, "kl_target": 1}}, "cannot be 0"),
        ({"ppo": {"kl_horizon": 5}}, "only applies"),
        ({"loss": {"norm_type": "constant"}}, "needs norm_length"),
        ({"loss": {"norm_length": 8}}, "only applies"),
        ({"loss": {"epsilon_low": 0.1}}, "epsilon_low"),
        ({"optim": {"momentum": 0.5}}, "momentum"),
        ({"scheduler": {"min_lr": 0}}, "min_lr"),
        ({"scheduler": {"type": "cosine", "min_lr": 1}}, "above the peak"),
    ],
)
def test_a_setting_that_would_not_take_effect_is_refused(keys, reason):
    with pytest.raises(ValidationError, match=reason):
        TrainerConfig.model_validate(keys)
