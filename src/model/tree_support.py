"""Whether a model gives the same results on a prefix tree as on plain rows, and up to what size."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from .recurrent import CONVOLUTION, reroute, without_kernels
from .scorer import Scorer, agree, rope_length, sliding_window
from .tree import Layout, build_rows, build_tree

logger = logging.getLogger(__name__)

_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
_SCANNED_LAYERS = {"linear_attention", "hybrid"}
# Sizes that some models apply to a token's index in the row, which in a tree is not its position.
_INDEX_LIMITS = ("max_position_embeddings", "attention_chunk_size", "window_size", "index_topk")
_PROBE = ((3, 4, 5, 6, 7, 8, 9, 10), (3, 4, 11, 12, 13), (14, 15))
_PROBE_WINDOW = 3
_PROBE_BLOCK = 5


def largest_tree(scorer: Scorer) -> int:
    """The most nodes that a tree may have for this model, or 0 if it needs plain rows.

    A short probe finds models that ignore the mask or the positions. The config tells what a short probe
    cannot reach.
    """
    config = scorer.model.config.get_text_config()
    if _obstacle(scorer.model):
        return 0
    limits = [getattr(config, key, None) for key in _INDEX_LIMITS]
    if (length := rope_length(config)) is not None:
        limits.append(length - 1)
    window = sliding_window(config)
    with _window_set(config, window and _PROBE_WINDOW):
        passed = _probe(scorer)
    if not passed and window is not None:
        # The model does not slide its window as our mask does, but a small tree never reaches its edge.
        limits.append(window)
        passed = _probe(scorer)
    sizes = [limit for limit in limits if isinstance(limit, int) and limit > 0]
    return min(sizes, default=sys.maxsize) if passed else 0


def why_no_tree(model: PreTrainedModel) -> str:
    """For a model whose largest tree is 0."""
    return _obstacle(model) or "in a trial, it failed on a tree or gave other results there"


def _obstacle(model: PreTrainedModel) -> str | None:
    if _has_unknown_recurrence(model):
        return "it has a kind of recurrent layer that cannot branch"
    has_alibi = getattr(model.config.get_text_config(), "alibi", False)
    return "its ALiBi biases follow a token's place in the row" if has_alibi else None


def _has_unknown_recurrence(model: PreTrainedModel) -> bool:
    """In a model that is new, too little may leak through such a layer for a probe to see."""
    functions = reroute(model)
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _MASKED_LAYERS
    if functions - {CONVOLUTION}:
        return bool(kinds - _SCANNED_LAYERS)
    if functions and kinds == {"conv"}:
        return False
    return bool(kinds) or getattr(model, "_is_stateful", False)


def takes_blocks(scorer: Scorer) -> bool:
    """Whether the model's attention over a tree can be computed in blocks."""
    return _probe(replace(scorer, block_nodes=_PROBE_BLOCK))


@torch.no_grad()
def _probe(scorer: Scorer) -> bool:
    def states(layout: Layout) -> torch.Tensor:
        with without_kernels():
            found = replace(scorer, strand_nodes=1, routes_rows=False).states(layout)
        return found[[node for path in layout.paths for node in path]]

    try:
        return agree(states(build_tree(_PROBE)), states(build_rows(_PROBE)))
    except Exception as error:  # A model that cannot take the mask may fail in any way.
        logger.debug("The model cannot take a prefix tree: %r", error)
        return False


@contextmanager
def _window_set(config: Any, window: int | None) -> Iterator[None]:
    """Narrow the sliding window, so that a probe of a few tokens crosses it."""
    if window is None:
        yield
        return
    original, config.sliding_window = config.sliding_window, window
    try:
        yield
    finally:
        config.sliding_window = original
