"""What the rollout stores hold, and the padded batches that their loaders give. The names are trlX's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlcore.records import Trace


@dataclass(frozen=True, eq=False)
class PPORLElement:
    """A query and its response. Every tensor after the query has one value for each response token."""

    query_tensor: Tensor
    response_tensor: Tensor
    logprobs: Tensor
    values: Tensor
    rewards: Tensor
    action_mask: Tensor | None = None
    """False for the tokens that the environment wrote. Unset means that the policy wrote them all."""
    advantages: Tensor | None = None
    """With `returns`, worked out on the whole episode, of which this may be one window."""
    returns: Tensor | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name in ("logprobs", "values", "rewards", "action_mask", "advantages", "returns"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.shape != self.response_tensor.shape:
                raise ValueError(f"{name} needs one value for each token of response_tensor.")


@dataclass(frozen=True, eq=False)
class PPORLBatch:
    """Queries are padded on the left, and all else on the right."""

    query_tensors: Tensor
    response_tensors: Tensor
    logprobs: Tensor
    values: Tensor
    rewards: Tensor
    attention_mask: Tensor
    """Over each query and its response, side by side."""
    action_mask: Tensor
    advantages: Tensor | None
    returns: Tensor | None
    temperatures: tuple[float, ...]

    @classmethod
    def collate(cls, pad_token_id: int, elements: Sequence[PPORLElement]) -> Self:
        queries, responses = [e.query_tensor for e in elements], [e.response_tensor for e in elements]
        masks = [_all_true(e.response_tensor) if e.action_mask is None else e.action_mask for e in elements]
        attended = [pad([_all_true(q) for q in queries], left=True), pad([_all_true(r) for r in responses])]
        return cls(
            query_tensors=pad(queries, pad_token_id, left=True),
            response_tensors=pad(responses, pad_token_id),
            logprobs=pad([element.logprobs for element in elements]),
            values=pad([element.values for element in elements]),
            rewards=pad([element.rewards for element in elements]),
            attention_mask=torch.cat(attended, dim=1),
            action_mask=pad(masks).bool(),
            advantages=_pad_if_given([element.advantages for element in elements]),
            returns=_pad_if_given([element.returns for element in elements]),
            temperatures=tuple(element.temperature for element in elements),
        )


@dataclass(frozen=True, eq=False)
class ILQLElement:
    """One episode. Action i is the token after position `actions_ixs[i]`, and earns `rewards[i]`."""

    input_ids: Tensor
    attention_mask: Tensor
    rewards: Tensor
    states_ixs: Tensor
    """The position of each action's state, and then of the last state."""
    actions_ixs: Tensor
    dones: Tensor
    """For each state, 1 while the episode is alive."""
    label: str = ""
    """Any text by which to tell where the episode came from."""

    def __post_init__(self) -> None:
        actions = len(self.actions_ixs)
        if self.attention_mask.shape != self.input_ids.shape:
            raise ValueError("attention_mask needs one value for each token of input_ids.")
        if (len(self.rewards), len(self.states_ixs), len(self.dones)) != (actions, actions + 1, actions + 1):
            raise ValueError("rewards needs one value for each action, and states_ixs and dones one more.")

    @classmethod
    def of(cls, trace: Trace, reward: float, label: str = "") -> Self:
        """An episode whose actions are the trainable tokens, with the reward on the last of them."""
        input_ids, acted = torch.tensor(trace.token_ids), torch.tensor(trace.trainable).nonzero()[:, 0]
        states = torch.cat([acted - 1, acted[-1:]])
        rewards, dones = torch.zeros(len(acted)), torch.ones_like(states)
        rewards[-1], dones[-1] = reward, 0
        return cls(input_ids, _all_true(input_ids), rewards, states, states[:-1], dones, label)


@dataclass(frozen=True, eq=False)
class ILQLBatch:
    """Padded on the right with zeros, so `dones[:, :-1]` marks the real actions."""

    input_ids: Tensor
    attention_mask: Tensor
    rewards: Tensor
    states_ixs: Tensor
    actions_ixs: Tensor
    dones: Tensor
    labels: tuple[str, ...]

    @classmethod
    def collate(cls, elements: Sequence[ILQLElement]) -> Self:
        return cls(
            input_ids=pad([element.input_ids for element in elements]),
            attention_mask=pad([element.attention_mask for element in elements]),
            rewards=pad([element.rewards for element in elements]),
            states_ixs=pad([element.states_ixs for element in elements]),
            actions_ixs=pad([element.actions_ixs for element in elements]),
            dones=pad([element.dones for element in elements]),
            labels=tuple(element.label for element in elements),
        )

    def trace(self, row: int) -> Trace:
        token_ids = self.input_ids[row][self.attention_mask[row].bool()]
        trainable = torch.zeros_like(token_ids, dtype=torch.bool)
        trainable[self.actions_ixs[row][self.dones[row, :-1].bool()] + 1] = True
        return Trace(tuple(token_ids.tolist()), tuple(trainable.tolist()), (0.0,) * len(token_ids))


def pad(rows: list[Tensor], value: int = 0, *, left: bool = False) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left" if left else "right")


def _pad_if_given(rows: Sequence[Tensor | None]) -> Tensor | None:
    given = [row for row in rows if row is not None]
    return pad(given) if len(given) == len(rows) else None


def _all_true(like: Tensor) -> Tensor:
    return torch.ones_like(like, dtype=torch.bool)
