"""The parts that each algorithm is made of."""

from ..core.errors import UserError
from ..model.heads import Decoding, Heads, ILQLHeads, ValueHead
from ..model.scorer import Scorer
from .batching.passes import Passes
from .config import Algorithm, ILQLConfig, PPOConfig, TrainerConfig
from .objectives.base import Objective
from .objectives.ilql import ILQL
from .objectives.policy_gradient import PolicyGradient
from .objectives.ppo import PPO
from .objectives.sft import SFT


def choose_parts(
    algorithm: Algorithm, config: TrainerConfig, passes: Passes, seed: int
) -> tuple[Objective, Heads | None]:
    """The objective, and the heads that it trains beside the model. New heads draw from torch's generator."""
    loss, device = config.loss, passes.policy.model.device
    match algorithm:
        case "grpo":
            return PolicyGradient(loss, passes), None
        case "rloo":
            if loss.norm_type is None:
                # A rollout is one action: its tokens are summed, and the mean is over rollouts.
                loss = loss.model_copy(update={"norm_type": "constant", "norm_length": 1})
            return PolicyGradient(loss, passes), None
        case "sft":
            return SFT(passes), None
        case "ppo":
            head = ValueHead(_sizes(passes.policy, algorithm)[0]).to(device)
            return PPO(
                config.ppo or PPOConfig(), passes, head, entropy_coef=loss.entropy_coef, seed=seed
            ), head
        case "ilql":
            ilql = config.ilql or ILQLConfig()
            decoding = Decoding(beta=ilql.beta, top_k=ilql.top_k)
            heads = ILQLHeads(*_sizes(passes.policy, algorithm), decoding).to(device)
            return ILQL(ilql, passes, heads), heads


def _sizes(policy: Scorer, algorithm: Algorithm) -> tuple[int, int]:
    """Of the hidden state and of the vocabulary."""
    if (linear := policy.head.linear) is None:
        raise UserError(
            f"--algorithm {algorithm} puts heads on the state before the model's output layer, and this "
            "model has no plain one. Use grpo, rloo or sft."
        )
    return linear.in_features, linear.out_features
