"""The runner for any model: one sequence at a time, so that nothing else can touch its result."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from .runner import Context, Prediction
from .updates import LiveWeights, Update

# What models call the state that they return, and take back with the next token.
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainRunner:
    interleaves = False

    def __init__(self, model: PreTrainedModel, *, carry_state: bool) -> None:
        self._model, self._weights = model, LiveWeights(model, {})
        self._carry_state = carry_state
        takes_count = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if takes_count else {}
        rope = getattr(model.config, "rope_parameters", None) or {}
        # Past this length such a model rotates every position differently, so its state is stale.
        self._rope_switch = (
            rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        )
        self._context: Context | None = None
        self._state: dict[str, Any] = {}
        self.tokens_computed = 0

    def recall(self, contexts: Sequence[Context]) -> list[Prediction]:
        return []

    def predict(self, contexts: Sequence[Context]) -> list[Prediction]:
        context = contexts[0]
        if context is not self._context or len(context.tokens) - 1 == self._rope_switch:
            self._context, self._state = context, {}
        tokens = context.tokens[-1:] if self._state else context.tokens
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._model.device),
            use_cache=self._carry_state,
            **self._state,
            **self._options,
        )
        self.tokens_computed += len(tokens)
        if self._carry_state:
            self._state = next(({name: output[name]} for name in _STATE_NAMES if name in output), {})
        return [Prediction(output.logits[0, -1], [context])]

    def forget(self, context: Context) -> None:
        if context is self._context:
            self._context, self._state = None, {}

    def load(self, update: Update) -> None:
        self._weights.load(update)

    def release(self) -> None:
        """It has no cache, and its weights are the stock model's."""
