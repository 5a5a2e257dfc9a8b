"""From hidden states to the logprobs of chosen tokens, with one chunk of logits in memory at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .linear import project_into

# On a CPU, a few hundred rows already run at full speed. A GPU needs more to stay busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**26}


@dataclass(frozen=True)
class Targets:
    """The tokens to score. Several may be drawn from one distribution, which is computed once."""

    temperatures: Tensor
    """One for each distribution."""
    distributions: Tensor
    """For each token, the index of its distribution."""
    token_ids: Tensor

    def within(self, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Those that `chunk` scores: their indices, their rows in the chunk, and their token ids."""
        inside = ((self.distributions >= chunk.start) & (self.distributions < chunk.stop)).nonzero()[:, 0]
        return inside, self.distributions[inside] - chunk.start, self.token_ids[inside]


@dataclass(frozen=True)
class Scores:
    """One value for each target token."""

    logprobs: Tensor
    entropies: Tensor


class Head:
    """The vocabulary projection, and what a model does after it: `cap * tanh(scale * logits / cap)`.

    Without `linear`, the states that it is given are the logits themselves.
    """

    def __init__(self, linear: nn.Linear | None, scale: float = 1.0, cap: float | None = None) -> None:
        self.linear, self.scale, self.cap = linear, scale, cap
        # Kept between calls: on a CPU, mapping fresh memory costs more than the softmax that fills it.
        self._workspace = torch.empty(2, 0, 0)
        self._holds: object = None  # The ticket of the forward pass whose last chunk is still there.

    def score(self, states: Tensor, targets: Targets) -> Scores:
        """Score `targets`, given one row of `states` for each distribution.

        The backward pass adds the projection's own gradient straight to its `.grad`, which spares a
        temporary of the vocabulary's size. So use `backward()`, not `torch.autograd.grad`.
        """
        return Scores(*_ChunkedScores.apply(states, self, targets))  # type: ignore[no-untyped-call]

    def drop_workspace(self) -> None:
        self._workspace, self._holds = torch.empty(2, 0, 0), None

    def _logits(self, states: Tensor, out: Tensor) -> Tensor:
        if self.linear is None:
            # A model may rule tokens out with minus infinity, and 0 times that is not a number.
            return torch.clamp(states, min=-1e30, out=out)
        logits = project_into(out, states, self.linear.weight)
        return self._adjust(logits if self.linear.bias is None else logits.add_(self.linear.bias))

    def _adjust(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def _chunks(self, states: Tensor) -> list[slice]:
        """Row ranges that fit the workspace. The last, which is not computed again, is a full one."""
        count = len(states)
        vocabulary = states.shape[1] if self.linear is None else self.linear.out_features
        most = max(CHUNK_LOGITS[states.device.type] // vocabulary, 1)
        if self._workspace.shape[1:] != (most, vocabulary):
            self._workspace = states.new_empty(2, most, vocabulary)
        return [slice(max(stop - most, 0), stop) for stop in reversed(range(count, 0, -most))]

    def _distributions(self, states: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logprobs and probabilities, both in the workspace, and the log of each row's normaliser."""
        logprobs, probabilities = self._workspace[:, : len(states)]
        self._holds = None
        self._logits(states, out=logprobs).div_(temperatures[:, None])
        peaks = logprobs.amax(dim=1, keepdim=True)
        totals = torch.exp(logprobs.sub_(peaks), out=probabilities).sum(dim=1, keepdim=True)
        return logprobs.sub_(totals.log()), probabilities.div_(totals), peaks + totals.log()

    def _backward(self, states: Tensor, gradient: Tensor) -> Tensor:
        """Take a gradient through the projection, to its parameters and to `states`."""
        if self.linear is None:
            return gradient
        weight, bias = self.linear.weight, self.linear.bias
        if bias is not None and bias.requires_grad:
            gradient_of(bias).add_(gradient.sum(dim=0))
        if weight.requires_grad:
            gradient_of(weight).addmm_(gradient.T, states)
        return gradient @ weight


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class _ChunkedScores(torch.autograd.Function):
    """Backward computes each chunk's logits again, but for the last, which is still in the workspace."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Head, targets: Targets) -> tuple[Tensor, Tensor]:
        scores, entropies = states.new_empty(len(targets.token_ids)), states.new_empty(len(states))
        for chunk in head._chunks(states):
            logprobs, probabilities, normalisers = head._distributions(
                states[chunk], targets.temperatures[chunk]
            )
            inside, rows, token_ids = targets.within(chunk)
            scores[inside] = logprobs[rows, token_ids]
            entropies[chunk] = -probabilities.mul_(logprobs).sum(dim=1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, entropies, normalisers)
        ctx.head, ctx.targets = head, targets
        head._holds = ctx.ticket = object()
        return scores, entropies[targets.distributions]

    @staticmethod
    def backward(
        ctx: Any, grad_logprobs: Tensor | None, grad_entropies: Tensor | None
    ) -> tuple[Tensor, None, None]:
        states, entropies, normalisers = ctx.saved_tensors
        head: Head = ctx.head
        targets: Targets = ctx.targets
        if grad_logprobs is None:
            grad_logprobs = states.new_zeros(len(targets.token_ids))
        grad_states = torch.empty_like(states)
        for chunk in reversed(head._chunks(states)):
            temperatures = targets.temperatures[chunk]
            if head._holds is ctx.ticket:
                head._holds = None
                logprobs, gradient = head._workspace[:, : len(temperatures)]
                torch.exp(logprobs, out=gradient)
            else:
                logprobs, gradient, normalisers = head._distributions(states[chunk], temperatures)
            inside, rows, token_ids = targets.within(chunk)
            slopes = head.scale / temperatures

            # For tempered logits z: d logprob(t) / dz = onehot(t) - p, and dH / dz = -p (log p + H).
            factors = -row_sums(grad_logprobs[inside], rows, slopes)
            if grad_entropies is not None:
                weights = row_sums(grad_entropies[inside], rows, slopes)
                factors = torch.addcmul(factors - weights * entropies[chunk, None], logprobs, -weights)
            gradient.mul_(factors)
            flat = rows * gradient.shape[1] + token_ids
            gradient.view(-1).index_add_(0, flat, grad_logprobs[inside] * slopes[rows])
            if head.cap is not None:
                tanh = logprobs.add_(normalisers).mul_(temperatures[:, None] / head.cap)
                gradient.mul_(tanh.square_().neg_().add_(1))
            grad_states[chunk] = head._backward(states[chunk], gradient)
        return grad_states, None, None


def row_sums(values: Tensor, rows: Tensor, slopes: Tensor) -> Tensor:
    """`values` summed by row and scaled by `slopes`, as a column."""
    return (torch.zeros_like(slopes).index_add_(0, rows, values) * slopes)[:, None]
