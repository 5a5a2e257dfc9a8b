"""Implicit language Q-learning: Q and V heads fitted to scored samples, beside the language model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from ...model.heads import Decoding, ILQLHeads, Perceptron
from ...model.kernels.logprobs import Head
from ..batching.packing import MicroBatch
from ..batching.passes import Passes, Reading, read_batch
from ..batching.segments import TrainBatch
from ..config import ILQLConfig, TrainerConfig
from .base import Objective, TokenLosses


@dataclass(frozen=True)
class ILQLInputs:
    """One value for each action of a pass. `q` and `q_logprobs` have a row for each Q head."""

    logprobs: Tensor
    q: Tensor
    q_logprobs: Tensor
    """The action's logprob when Q is read as logits."""
    target_q: Tensor
    """The smaller of the two."""
    values: Tensor
    next_values: Tensor
    """0 after an episode's last action."""
    rewards: Tensor


def ilql_losses(config: ILQLConfig, tokens: ILQLInputs) -> TokenLosses:
    gaps = tokens.target_q.detach() - tokens.values
    terms = {
        "q": (tokens.q - (tokens.rewards + config.gamma * tokens.next_values.detach())).square().sum(dim=0),
        "v": torch.where(gaps < 0, 1 - config.tau, config.tau) * gaps.square(),
        "cql": -tokens.q_logprobs.sum(dim=0),
        "lm": -tokens.logprobs,
    }
    losses = terms["q"] + terms["v"] + config.cql_coef * terms["cql"] + config.lm_coef * terms["lm"]
    metrics = {f"loss/{name}": term.detach() for name, term in terms.items()}
    return TokenLosses(losses, {**metrics, "value": tokens.values.detach()})


class ILQL(Objective):
    heads: ILQLHeads

    def __init__(self, config: TrainerConfig, passes: Passes, seed: int) -> None:
        super().__init__(config, passes, seed)
        self._config = config.ilql or ILQLConfig()
        decoding = Decoding(beta=self._config.beta, top_k=self._config.top_k)
        self.heads = ILQLHeads(*self._head_sizes(), decoding).to(passes.policy.model.device)
        # As with the model's own logits, only a chunk of Q's is in memory at a time.
        self._q_heads = [(head, Head(head.outer)) for head in cast(Sequence[Perceptron], self.heads.q)]

    def minibatches(self, batch: TrainBatch, step: int) -> Iterator[TrainBatch]:
        """A window's end is no episode's, so it needs V where the next window takes over."""
        later = [segment for segment in batch.segments if segment.first_action]
        values = self._passes.collect(later, lambda each: self._values(read_batch(self._passes.policy, each)))
        openings = {
            (each.rollout, each.first_action): own[0].item() for each, own in zip(later, values, strict=True)
        }
        segments = [
            each.with_columns(following_value=openings.get((each.rollout, each.actions.stop), 0.0))
            for each in batch.segments
        ]
        yield replace(batch, segments=segments)

    def losses(self, batch: MicroBatch) -> TokenLosses:
        return ilql_losses(self._config, self._inputs(batch))

    def after_update(self, step: int) -> None:
        if step % self._config.target_interval == 0:
            self.heads.move_targets(self._config.target_rate)

    def _inputs(self, batch: MicroBatch) -> ILQLInputs:
        reading = read_batch(self._passes.policy, batch)
        states, actions = reading.states, reading.targets.token_ids
        values = self._values(reading)
        ends = [end - 1 for end in accumulate(len(segment.positions) for segment in batch.segments)]
        next_values = values.detach().roll(-1)
        next_values[ends] = self._passes.column(batch, "following_value")[ends]
        q, q_logprobs = [], []
        for head, chunked in self._q_heads:
            features = head.features(states)
            q.append(head.at(reading.by_token(features), actions))
            q_logprobs.append(chunked.score(features, reading.targets).logprobs)
        with torch.no_grad():
            targets = cast(Sequence[Perceptron], self.heads.target_q)
            target_q = [head.at(reading.by_token(head.features(states)), actions) for head in targets]
        return ILQLInputs(
            logprobs=self._passes.policy.head.score(states, reading.targets).logprobs,
            q=torch.stack(q),
            q_logprobs=torch.stack(q_logprobs),
            target_q=torch.minimum(*target_q),
            values=values,
            next_values=next_values,
            rewards=self._passes.column(batch, "standardised_rewards"),
        )

    def _values(self, reading: Reading) -> Tensor:
        return reading.by_token(self.heads.v(reading.states)[:, 0])
