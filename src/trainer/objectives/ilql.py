"""Implicit language Q-learning: Q and V heads fitted to scored samples, beside the language model."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from ...core.records import Sample
from ...model.heads import ILQLHeads, Perceptron
from ...model.kernels.logprobs import Head
from ..batching.packing import MicroBatch
from ..batching.passes import Passes, Reading, read_batch, results_by_piece
from ..batching.segments import Piece
from ..config import ILQLConfig
from .base import Gradient, GradientReport, Objective
from .losses import TokenLosses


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
    """A sample's `advantage` is its standardised return, which its last action earns."""

    def __init__(self, config: ILQLConfig, passes: Passes, heads: ILQLHeads) -> None:
        self._config, self._passes, self._heads = config, passes, heads
        # As with the model's own logits, only a chunk of Q's is in memory at a time.
        self._q_heads = [(head, Head(head.outer)) for head in cast(Sequence[Perceptron], heads.q)]

    def gradients(
        self, samples: Sequence[Sample], step: int, cancelled: threading.Event
    ) -> Iterator[Gradient]:
        yield partial(self._accumulate, samples)
        if step % self._config.target_interval == 0:
            self._heads.move_targets(self._config.target_rate)

    def _accumulate(self, samples: Sequence[Sample], cancelled: threading.Event) -> GradientReport:
        pieces = self._passes.pieces(samples)
        report = GradientReport(sum(len(piece.positions) for piece in pieces))
        openings = self._opening_values(pieces, cancelled)
        for batch in self._passes.over(pieces, cancelled):
            result = ilql_losses(self._config, self._inputs(batch, samples, openings))
            report.add(batch, result.losses / report.trainable_tokens, result.metrics)
        return report

    @torch.no_grad()
    def _opening_values(
        self, pieces: Sequence[Piece], cancelled: threading.Event
    ) -> dict[tuple[int, int], float]:
        """V where a piece takes over from another, by rollout and action: a window's end is no episode's."""
        openings: list[tuple[int, int, float]] = []
        for batch in self._passes.over([piece for piece in pieces if piece.first_action], cancelled):
            by_token = self._values(read_batch(self._passes.policy, batch))
            for piece, values in results_by_piece(batch, by_token):
                openings.append((piece.rollout, piece.first_action, values[0].item()))
        return {(rollout, action): value for rollout, action, value in self._passes.pooled(openings)}

    def _inputs(
        self, batch: MicroBatch, samples: Sequence[Sample], openings: Mapping[tuple[int, int], float]
    ) -> ILQLInputs:
        reading = read_batch(self._passes.policy, batch)
        states, actions = reading.states, reading.targets.token_ids
        values = self._values(reading)
        next_values, rewards, end = values.detach().roll(-1), torch.zeros_like(values), -1
        for piece in batch.pieces:
            end += len(piece.positions)
            following = openings.get((piece.rollout, piece.actions.stop))
            next_values[end] = following or 0.0
            rewards[end] = samples[piece.rollout].advantage if following is None else 0.0
        q, q_logprobs = [], []
        for head, chunked in self._q_heads:
            features = head.features(states)
            q.append(head.at(reading.by_token(features), actions))
            q_logprobs.append(chunked.score(features, reading.targets).logprobs)
        with torch.no_grad():
            targets = cast(Sequence[Perceptron], self._heads.target_q)
            target_q = [head.at(reading.by_token(head.features(states)), actions) for head in targets]
        return ILQLInputs(
            logprobs=self._passes.policy.head.score(states, reading.targets).logprobs,
            q=torch.stack(q),
            q_logprobs=torch.stack(q_logprobs),
            target_q=torch.minimum(*target_q),
            values=values,
            next_values=next_values,
            rewards=rewards,
        )

    def _values(self, reading: Reading) -> Tensor:
        return reading.by_token(self._heads.v(reading.states)[:, 0])
