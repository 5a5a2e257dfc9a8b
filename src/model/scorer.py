"""Any Hugging Face causal LM as a function from laid-out sequences to logprobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .kernels.logprobs import Head
from .kernels.tree_attention import BlockwiseMask
from .kernels.tree_scan import STRAND_NODES, TreeRoute
from .recurrent import following, reroute, without_kernels
from .tree import Layout, Tree

TOLERANCE = 1e-4
"""The share of the largest value by which two routes to one result may differ. Rounding stays far below."""


@dataclass(frozen=True)
class Scorer:
    model: PreTrainedModel
    head: Head
    dtype: torch.dtype = torch.float32
    """What the layers compute in. The states that it gives, and the logprobs, are always float32."""
    block_nodes: int | None = None
    """A larger tree is attended to in blocks of this size. None for a model that needs the whole mask."""
    is_sharded: bool = False
    """Then every call of the model is a collective, and no layout may take more calls than another."""
    strand_nodes: int = STRAND_NODES
    """The shortest stretch of a tree that recurrent layers share among its branches."""
    routes_rows: bool = False
    """Whether recurrent layers take plain rows by our route too, which a probe must have allowed."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Scorer":
        """Turn dropout off, and find the model's head."""
        # RWKV has no dropout, and in eval mode it divides its own weights in place.
        model.train(hasattr(model.config, "rescale_every"))
        reroute(model)
        with without_kernels():
            return cls(model, _find_head(model))

    def states(self, layout: Layout) -> Tensor:
        """What the head takes: one row for each token of the layout."""
        if self.dtype == torch.float32:
            return self._states(layout)
        with torch.autocast(self.model.device.type, self.dtype, cache_enabled=False):
            return self._states(layout).float()

    def _states(self, layout: Layout) -> Tensor:
        inputs, is_routed = self._inputs(layout), self.routes_rows or isinstance(layout, Tree)
        route = TreeRoute(layout, self.model.device, self.strand_nodes) if is_routed else None
        with following(route):
            return self._run(inputs)

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        if self.head.linear is None:
            logits: Tensor = self.model(**inputs, use_cache=False).logits
            return logits.flatten(0, 1)
        taken: list[Tensor] = []

        def take(states: Tensor) -> Tensor:
            taken.append(states)
            return states.new_zeros(*states.shape[:-1], 1)

        with _replaced(self.head.linear, take):
            self.model(**inputs, use_cache=False)
        return taken[0].flatten(0, 1)

    def _inputs(self, layout: Layout) -> dict[str, Any]:
        device, config = self.model.device, self.model.config.get_text_config()
        input_ids = layout.input_ids.to(device)
        if (length := rope_length(config)) is not None and (input_ids.shape[1] >= length or self.is_sharded):
            # A dynamic rope keeps the frequencies of the longest pass so far, until it sees a short one.
            with torch.no_grad():
                self.model(input_ids=input_ids[:1, :2], use_cache=False)
        if not isinstance(layout, Tree):
            return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        window = sliding_window(config)
        build: Callable[[int | None], Tensor] = partial(layout.attention_mask, device)
        if self.block_nodes is not None and len(layout.depths) > self.block_nodes:
            build = partial(BlockwiseMask.of, layout, self._block_size(layout), device)
        mask: Tensor | dict[str, Tensor]
        if window is None or window > layout.depths.max():
            mask = build(None)
        elif getattr(config, "layer_types", None):
            mask = {"full_attention": build(None), "sliding_attention": build(window)}
        else:
            mask = build(window)
        return {
            "input_ids": input_ids,
            "attention_mask": mask,
            "position_ids": layout.depths[None].to(device),
        }

    def _block_size(self, tree: Tree) -> int:
        """Half of a block's own square is masked out, which counts beside short paths and fast products."""
        assert self.block_nodes is not None
        if self.dtype == torch.float32 or self.model.device.type != "cpu":
            return self.block_nodes
        depth = tree.depths.float().mean()
        return min(self.block_nodes, 32 if depth < 192 else 64 if depth < 768 else 128)


def sliding_window(config: Any) -> int | None:
    """How many tokens the model's sliding layers see, if it has any."""
    return getattr(config, "sliding_window", None) or None


def rope_length(config: Any) -> int | None:
    """The length from which the model's positions depend on the longest sequence of a pass, if they do."""
    rope = getattr(config, "rope_parameters", None) or {}
    tables = [rope, *(table for table in rope.values() if isinstance(table, dict))]
    lengths = [
        table.get("original_max_position_embeddings", config.max_position_embeddings)
        for table in tables
        if table.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(*lengths, config.max_position_embeddings) if lengths else None


def agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    scale = expected.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=TOLERANCE * scale)


@torch.no_grad()
def _find_head(model: PreTrainedModel) -> Head:
    """Measure what the model does to its projection's output: every family has its own config key for it.

    If that is anything but a scale and a soft cap, the model has to compute its own logits.
    """
    linear = model.get_output_embeddings()
    if type(linear) is not nn.Linear:
        return Head(None)
    tiny, huge = 2.0**-20, 2.0**40
    raw = torch.linspace(-50, 50, linear.out_features, device=model.device).repeat(1, 2, 1)
    raw[0, 0, 0], raw[0, 1, 0] = tiny, huge
    try:
        with _replaced(linear, lambda states: raw.clone()):
            logits = model(input_ids=torch.tensor([[1, 2]], device=model.device), use_cache=False).logits
        scale, top = logits[0, 0, 0].item() / tiny, logits[0, 1, 0].item()
        cap = top if top < scale * huge / 2 else None
        expected = raw * scale if cap is None else cap * torch.tanh(raw * scale / cap)
        if not agree(logits[0, 0], expected[0, 0]):
            return Head(None)
        # The pass that takes the states hands the model one logit a token, which it must put up with.
        with _replaced(linear, lambda states: states[..., :1]):
            stub = model(input_ids=torch.tensor([[1, 2]], device=model.device), use_cache=False).logits
    except (RuntimeError, IndexError, ValueError):
        return Head(None)
    return Head(linear, scale, cap) if stub.shape == (1, 2, 1) else Head(None)


@contextmanager
def _replaced(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
