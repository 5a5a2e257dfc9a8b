"""Trials at the start, which show whether a way of running a model is right and repeats its bits."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.errors import first_line
from ...model.precision import widened
from .batched import BlockModel
from .layers import Linear
from .plain import PlainRunner
from .prefixes import Block, Node
from .runner import Context, Runner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Expected:
    """The logits of a plain forward pass."""

    exact: Tensor
    """Computed in float32."""
    rounded: Tensor
    """Computed in the server's precision."""


class _StockLayers(BlockModel):
    def _swap_layers(self, model: PreTrainedModel) -> dict[str, Linear]:
        return {}


def plain_logits(model: PreTrainedModel, tokens: list[int], dtype: torch.dtype) -> Expected:
    inputs = {"input_ids": torch.tensor([tokens], device=model.device), "use_cache": False}
    with widened(dtype):
        exact = model(**inputs).logits[0]
    return Expected(exact, exact if dtype == torch.float32 else model(**inputs).logits[0])


def try_attention(stock: PreTrainedModel, tokens: list[int], expected: Expected, dtype: torch.dtype) -> None:
    """In float32, since bfloat16's rounding would hide a small feature that our attention lacks."""
    model = _StockLayers(stock)
    with widened(dtype):
        logits = model.run(model.new_store(1), _chain(tokens, 0), [], range(len(tokens)))
    if not _close(logits, expected.exact):
        raise NotImplementedError("its logits differ from a plain forward pass")


def try_batching(model: BlockModel, tokens: list[int], expected: Expected, length: int) -> int:
    """Raise unless the model is right, and gives the same bits in a crowd. Returns the bytes of a block."""
    store = model.new_store(3)
    ours, theirs = _chain(tokens, 0), _chain(tokens[::-1] * 3, 1)[:length]
    # A token at the last position exposes rotary embeddings that change with the longest sequence.
    far = Node(tokens[0], length - 1, Block((2,)))
    model.check(ours)
    alone = [model.run(store, part, [], range(len(part))) for part in (ours[:-1], ours[-1:])]
    if not _close(torch.cat(alone), expected.exact, expected.rounded):
        raise NotImplementedError("its logits differ from a plain forward pass")
    crowd = [*theirs, far, *ours]
    crowded = model.run(store, crowd, [], range(len(crowd) - len(ours), len(crowd)))
    if not torch.equal(torch.cat(alone), crowded):
        raise NotImplementedError("its logits depend on the batch")
    return store.bytes_per_block


def _chain(tokens: list[int], block: int) -> list[Node]:
    return [Node(token, position, Block((block,))) for position, token in enumerate(tokens)]


def _close(logits: Tensor, expected: Tensor, rounded: Tensor | None = None) -> bool:
    """Trained models magnify rounding a hundredfold at the odd position, so the strict test is the median."""
    if logits.shape != expected.shape:
        return False
    wanted = expected.clamp(min=-1e4)  # Some models rule tokens out.

    def errors(found: Tensor) -> Tensor:
        return (found.float().clamp(min=-1e4) - wanted).abs().amax(1) / wanted.abs().median()

    ours, slack = errors(logits), 4 * errors(expected if rounded is None else rounded)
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
