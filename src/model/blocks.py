"""A model's repeated layers: the units that are sharded, and that are computed again to save memory."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.errors import UserError


def find_blocks(model: PreTrainedModel, flag: str) -> list[nn.Module]:
    """The outermost ones, in order. `flag` is the option that needs them."""
    names = set(getattr(model, "_no_split_modules", None) or ())

    def within(parent: nn.Module) -> list[nn.Module]:
        blocks = []
        for child in parent.children():
            is_layer = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names
            blocks += [child] if is_layer and isinstance(parent, nn.ModuleList) else within(child)
        return blocks

    if not (blocks := list(dict.fromkeys(within(model)))):
        raise UserError(f"{flag} works layer by layer, and {type(model).__name__} declares no layers.")
    return blocks


def checkpoint_activations(model: PreTrainedModel) -> None:
    """Keep only each layer's input for the backward pass.

    transformers' own switch acts only in training mode, which would turn dropout on as well.
    """
    for block in find_blocks(model, "--trainer.activation-checkpointing"):
        vars(block)["forward"] = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # In the context of now, which holds the route of recurrent layers.
    return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)
