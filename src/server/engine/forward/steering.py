"""Decoding with ILQL's heads, when the weights come with them."""

import logging
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ....core.errors import UserError
from ....model.heads import ILQLHeads
from .layers import make_invariant

logger = logging.getLogger(__name__)


class Steering:
    """Makes a model's logits log pi + beta (Q - V), with all but the best `top_k` tokens ruled out.

    The logits stand in for log pi, from which they differ by a constant that no softmax sees.
    """

    def __init__(
        self, model: PreTrainedModel, device: torch.device, vocabulary: int, beta: float | None
    ) -> None:
        """`model` must have the layers that it will run with. `beta` replaces the heads' own."""
        self._model, self._vocabulary, self._beta = model, vocabulary, beta
        self._device = device
        self._width = getattr(model.config.get_text_config(), "hidden_size", 0)
        self._hooks: list[Any] = []

    @classmethod
    def of(
        cls, model: PreTrainedModel, folder: Path, device: torch.device, vocabulary: int, beta: float | None
    ) -> Self:
        """Steering by the heads in the model's own folder, if it has any."""
        steering = cls(model, device, vocabulary, beta)
        heads = steering.read(folder)
        if heads is None and beta is not None:
            raise UserError(f"ilql_beta is set, but the model in {folder} has no ILQL heads.")
        steering.use(heads)
        return steering

    def read(self, folder: Path) -> ILQLHeads | None:
        """Raises `UserError` if the folder has heads that cannot be used."""
        if not ILQLHeads.file_in(folder).exists():
            return None
        if not isinstance(self._model.get_output_embeddings(), nn.Module):
            raise UserError(f"{folder} has ILQL heads, but the model has no output layer to put them beside.")
        heads = ILQLHeads.read(folder, self._width, self._vocabulary)
        del heads.q  # Only training needs them.
        make_invariant(heads.requires_grad_(False).to(self._device))
        return heads

    def use(self, heads: ILQLHeads | None) -> None:
        """Decode with these heads from now on, or with none."""
        while self._hooks:
            self._hooks.pop().remove()
        if heads is None:
            return
        beta = heads.decoding.beta if self._beta is None else self._beta
        states: list[Tensor] = []

        def steer(model: nn.Module, inputs: Any, output: Any) -> None:
            scores = output.logits + beta * heads.advantages(states.pop().float())
            least = scores.topk(min(heads.decoding.top_k, scores.shape[-1])).values[..., -1:]
            output.logits = scores.masked_fill(scores < least, -torch.inf)

        layer = self._model.get_output_embeddings()
        self._hooks = [
            layer.register_forward_pre_hook(lambda layer, inputs: states.append(inputs[0])),
            self._model.register_forward_hook(steer),
        ]
        logger.debug("Decoding with ILQL's heads, at beta %g and top-k %d.", beta, heads.decoding.top_k)
