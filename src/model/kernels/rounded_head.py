"""The head in bfloat16: its products are rounded, and its softmax and logprobs are float32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .logprobs import Head, Scores, Targets, gradient_of, row_sums

CHUNK_LOGITS = {"cpu": 2**27, "cuda": 2**27}
"""Each product reads the whole matrix, so it takes many rows."""
# On a CPU, the softmax takes as many as stay in the cache.
_BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**26}
_SLAB_NUMBERS = {"cpu": 2**21, "cuda": 2**26}


class RoundedHead(Head):
    linear: nn.Linear

    def score(self, states: Tensor, targets: Targets) -> Scores:
        return Scores(*_RoundedScores.apply(states, self, targets))  # type: ignore[no-untyped-call]

    def _slabs(self) -> Iterator[tuple[slice, Tensor]]:
        """The matrix is rounded a part at a time, so that no copy of it is held."""
        weight = self.linear.weight
        for rows in _ranges(len(weight), _SLAB_NUMBERS[weight.device.type] // weight.shape[1]):
            yield rows, weight[rows].bfloat16()

    def _project(self, states: Tensor) -> Tensor:
        """The logits before bias, scale and cap, in the workspace."""
        size = len(states) * self.linear.out_features
        if self._workspace.numel() < size:
            self.drop_workspace()
            self._workspace = states.new_empty(size, dtype=torch.float32 if states.is_cuda else states.dtype)
        raw, self._holds = self._workspace[:size].view(len(states), -1), None
        for columns, slab in self._slabs():
            raw[:, columns] = _product(states, slab.T)
        return raw

    def _finish(self, raw: Tensor) -> Tensor:
        logits = raw.to(torch.float32, copy=True)
        return self._adjust(logits if self.linear.bias is None else logits.add_(self.linear.bias))

    def _pass_back(self, states: Tensor, gradient: Tensor) -> Tensor:
        weight, bias = self.linear.weight, self.linear.bias
        if bias is not None and bias.requires_grad:
            gradient_of(bias).add_(gradient.sum(dim=0, dtype=torch.float32))
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        for rows, slab in self._slabs():
            part = gradient[:, rows].bfloat16().contiguous()
            grad_states.add_(_product(part, slab))
            if weight.requires_grad:
                gradient_of(weight)[rows].add_(_product(part.T, states))
        return grad_states


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Only a GPU can return the sum as it was added up, in float32."""
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left @ right


def _ranges(count: int, most: int) -> list[slice]:
    return [slice(start, start + max(most, 1)) for start in range(0, count, max(most, 1))]


def _blocks(raw: Tensor) -> list[slice]:
    return _ranges(len(raw), _BLOCK_LOGITS[raw.device.type] // raw.shape[1])


class _RoundedScores(torch.autograd.Function):
    """Backward computes each chunk's logits again, but for the last, which is still in the workspace."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: RoundedHead, targets: Targets) -> tuple[Tensor, Tensor]:
        scores, entropies = states.new_empty(len(targets.token_ids)), states.new_empty(len(states))
        normalisers, states = torch.empty_like(entropies), states.bfloat16()
        ctx.chunks = _ranges(len(states), CHUNK_LOGITS[states.device.type] // head.linear.out_features)
        for chunk in ctx.chunks:
            raw, temperatures = head._project(states[chunk]), targets.temperatures[chunk]
            for block in _blocks(raw):
                logits = head._finish(raw[block]).div_(temperatures[block, None])
                peaks = logits.amax(dim=1, keepdim=True)
                shares = logits.sub_(peaks).exp()
                totals = shares.sum(dim=1)
                normalisers[chunk][block] = peaks[:, 0] + totals.log()
                entropies[chunk][block] = totals.log() - shares.mul_(logits).sum(dim=1) / totals
            inside, rows, token_ids = targets.within(chunk)
            chosen = raw[rows, token_ids].float()
            chosen = head._adjust(
                chosen if head.linear.bias is None else chosen + head.linear.bias[token_ids]
            )
            scores[inside] = (chosen / temperatures[rows] - normalisers[chunk][rows]).clamp_(max=0)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, entropies, normalisers, scores)
        ctx.head, ctx.targets = head, targets
        head._holds = ctx.ticket = object()
        return scores, entropies[targets.distributions]

    @staticmethod
    def backward(
        ctx: Any, grad_logprobs: Tensor | None, grad_entropies: Tensor | None
    ) -> tuple[Tensor, None, None]:
        states, entropies, normalisers, scores = ctx.saved_tensors
        head: RoundedHead = ctx.head
        targets: Targets = ctx.targets
        grad_logprobs = torch.zeros_like(scores) if grad_logprobs is None else grad_logprobs
        slopes, rows = head.scale / targets.temperatures, targets.distributions
        # For tempered logits z: d logprob(t) / dz = onehot(t) - p, and dH / dz = -p (log p + H).
        factors = -row_sums(grad_logprobs, rows, slopes)
        weights = None if grad_entropies is None else row_sums(grad_entropies, rows, slopes)
        # By row, so that each block's targets lie together.
        order = rows.argsort(stable=True)
        rows, token_ids, pulls = rows[order], targets.token_ids[order], (grad_logprobs * slopes[rows])[order]
        starts = torch.searchsorted(rows, torch.arange(len(states) + 1, device=rows.device)).tolist()
        grad_states = torch.empty_like(states, dtype=torch.float32)
        for chunk in reversed(ctx.chunks):
            if head._holds is ctx.ticket:
                size = len(states[chunk]) * head.linear.out_features
                raw, head._holds = head._workspace[:size].view(len(states[chunk]), -1), None
            else:
                raw = head._project(states[chunk])
            for block in _blocks(raw):
                own = slice(chunk.start + block.start, chunk.start + min(block.stop, len(raw)))
                logits = head._finish(raw[block])
                through_cap = None if head.cap is None else 1 - (logits / head.cap).square_()
                logprobs = logits.div_(targets.temperatures[own, None]).sub_(normalisers[own, None])
                factor = factors[own]
                if weights is not None:
                    factor = factor - weights[own] * (logprobs + entropies[own, None])
                gradient, mine = logprobs.exp_().mul_(factor), slice(starts[own.start], starts[own.stop])
                # Before the rounding: for a likely token the two terms nearly cancel.
                flat = (rows[mine] - own.start) * raw.shape[1] + token_ids[mine]
                gradient.view(-1).index_add_(0, flat, pulls[mine])
                raw[block] = gradient if through_cap is None else gradient.mul_(through_cap)
            grad_states[chunk] = head._pass_back(states[chunk], raw)
        return grad_states, None, None
