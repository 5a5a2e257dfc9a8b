"""Trials at the start, which show whether a way of running a model is right and repeats its bits."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.errors import first_line
from ...model.experts import find_experts
from ...model.precision import widened
from ...model.recurrent import reroute, without_kernels
from .batched import BlockModel
from .forward.attention import BlockStore
from .forward.layers import Linear
from .forward.prefixes import Block, Node
from .forward.states import ZERO_SLOT, Strand
from .plain import PlainRunner
from .runner import Context, Runner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Expected:
    """The logits of a plain forward pass."""

    exact: Tensor
    """Computed in float32."""
    rounded: Tensor
    """Computed in the server's precision."""
    may_reroute: bool
    """Whether that rounding may send a token to other experts, which changes its logits outright."""


class _StockLayers(BlockModel):
    def _swap_layers(self, model: PreTrainedModel) -> dict[str, Linear]:
        return {}


def plain_logits(model: PreTrainedModel, tokens: list[int], dtype: torch.dtype) -> Expected:
    inputs = {"input_ids": torch.tensor([tokens], device=model.device), "use_cache": False}
    reroute(model)
    with widened(dtype), without_kernels():
        exact = model(**inputs).logits[0]
    with without_kernels():
        rounded = exact if dtype == torch.float32 else model(**inputs).logits[0]
    return Expected(exact, rounded, dtype != torch.float32 and bool(find_experts(model)))


def try_attention(stock: PreTrainedModel, tokens: list[int], expected: Expected, dtype: torch.dtype) -> None:
    """In float32, since bfloat16's rounding would hide a small feature that our attention lacks."""
    model = _StockLayers(stock)
    with widened(dtype):
        logits = _run(model, model.new_store(1, 1), [_chain(tokens, 0)])
    if not _close(logits, expected.exact):
        raise NotImplementedError("its logits differ from a plain forward pass")


def try_batching(model: BlockModel, tokens: list[int], expected: Expected, length: int) -> BlockStore:
    """Raise unless the model is right, and gives the same bits in a crowd. Returns the store that it used."""
    store = model.new_store(3, 2)
    ours, theirs = _chain(tokens, 0), _chain(tokens[::-1] * 3, 1)[:length]
    # A token at the last position exposes rotary embeddings that change with the longest sequence.
    far = Node(tokens[0], length - 1, Block((2,)))
    model.check(ours)
    last = len(ours) - 1
    alone = [
        model.run(store, ours[:last], [], range(last), [Strand(0, last, ZERO_SLOT, {last - 1: 1})]),
        model.run(store, ours[last:], [], [0], [Strand(0, 1, 1, {0: 1})]),
    ]
    if not _close(torch.cat(alone), expected.exact, expected.rounded, expected.may_reroute):
        raise NotImplementedError("its logits differ from a plain forward pass")
    if not torch.equal(torch.cat(alone), _run(model, store, [theirs, [far], ours])):
        raise NotImplementedError("its logits depend on the batch")
    return store


def _run(model: BlockModel, store: BlockStore, chains: list[list[Node]]) -> Tensor:
    """The logits of the last of several sequences in one pass."""
    nodes: list[Node] = []
    strands = []
    for chain in chains:
        strands.append(Strand(len(nodes), len(chain), ZERO_SLOT))
        nodes += chain
    return model.run(store, nodes, [], range(strands[-1].start, len(nodes)), strands)


def _chain(tokens: list[int], block: int) -> list[Node]:
    return [Node(token, position, Block((block,))) for position, token in enumerate(tokens)]


def _close(
    logits: Tensor, expected: Tensor, rounded: Tensor | None = None, may_reroute: bool = False
) -> bool:
    """Trained models magnify rounding a hundredfold at the odd position, so the strict test is the median."""
    if logits.shape != expected.shape:
        return False
    wanted = expected.clamp(min=-1e4)  # Some models rule tokens out.

    def errors(found: Tensor) -> Tensor:
        return (found.float().clamp(min=-1e4) - wanted).abs().amax(1) / wanted.abs().median()

    ours, slack = errors(logits), 4 * errors(expected if rounded is None else rounded)
    if may_reroute:  # A fault in the experts would show at every position.
        return bool(ours.topk(min(2, len(ours)), largest=False).values.max() < 1e-3 + slack.median())
    return bool(ours.median() < 1e-3 + slack.median() and ours.max() < 0.05 + slack.max())


def plain_runner(
    model: PreTrainedModel, tokens: list[int], expected: Tensor, dtype: torch.dtype
) -> tuple[PlainRunner, bool]:
    """A runner that carries the model's state only if that is right, and whether it repeats its bits."""
    runner = PlainRunner(model, carry_state=True)
    try:
        with widened(dtype):
            logits = step_through(runner, tokens)
        if _close(logits, expected[-len(logits) :]):
            return runner, torch.equal(step_through(runner, tokens), step_through(runner, tokens))
    except Exception as error:
        logger.debug("The model's state cannot be carried: %s", first_line(error), exc_info=True)
    runner = PlainRunner(model, carry_state=False)
    return runner, torch.equal(step_through(runner, tokens), step_through(runner, tokens))


def step_through(runner: Runner, tokens: list[int]) -> Tensor:
    """The logits after each of the last few tokens, fed one at a time."""
    context, logits = Context(tokens[:-3]), []
    for token in tokens[-3:]:
        context.tokens.append(token)
        logits.append(runner.predict([context])[0].logits)
    runner.forget(context)
    runner.tokens_computed = 0
    return torch.stack(logits)
