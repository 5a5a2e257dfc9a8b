"""A policy loss, built in or the user's own: loading it, calling it, and trying it before the first step."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from ...core.functions import BadResult, KeywordFunction, load_function
from ...core.plugins import describe_error
from ..config import LossConfig, OwnLossConfig
from ..errors import LossFailed
from .base import TokenLosses
from .losses import LOSSES

_COSTLY = ("reference_logprobs", "teacher_logprobs")
_COLUMNS = ("logprobs", "sampler_logprobs", "advantages", *_COSTLY, "entropies")
_FROM_THE_MODEL = ("logprobs", "entropies")

_USUAL_LENGTHS, _USUAL_GAPS = (3, 1), (0.1, 0.0)
"""Any run has such rollouts, so a function must not fail on them."""
_WIDE_LENGTHS, _WIDE_GAPS = (1, 3, 12, 60, 300, 8192), (1e-3, 0.1, 1.0, 5.0)


class LossFunction:
    def __init__(self, config: LossConfig) -> None:
        self._is_own = isinstance(config, OwnLossConfig)
        self._function = KeywordFunction.of(
            load_function(config.type) if self._is_own else LOSSES[config.type],
            f"The loss {config.type}",
            _COLUMNS,
            on_request=_COSTLY,
            options=config.options,
        )
        self.label, self.columns = self._function.label, self._function.names
        self.is_tokenwise = config.tokenwise if isinstance(config, OwnLossConfig) else config.type != "gspo"

    def __call__(self, tokens: Mapping[str, Tensor]) -> TokenLosses:
        """A fault in the user's own function raises `LossFailed`."""
        if not self._is_own:
            losses, metrics = self._function(tokens)
            return TokenLosses(losses, dict(metrics))
        logprobs = tokens["logprobs"]
        try:
            # Copies, since it may change them in place.
            losses, metrics = self._function({name: tokens[name].clone() for name in self.columns})
            result = TokenLosses(
                _as_losses(losses, logprobs),
                {
                    f"custom/{name}": _as_metric(name, value, logprobs.device)
                    for name, value in metrics.items()
                },
            )
            # Numbers that came in broken are the model's fault, for which the step is skipped.
            if not losses.isfinite().all() and all(tokens[name].isfinite().all() for name in self.columns):
                raise BadResult(f"returned {losses[~losses.isfinite()][0].item()} for a token")
        except BadResult as error:
            raise LossFailed(f"{self.label} {error}, {_describe(tokens)}.") from None
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise LossFailed(f"{self.label} failed {_describe(tokens)}: {describe_error(error)}") from error
        return result

    def check(self, device: torch.device | str) -> None:
        """Refuse a function that fails on ordinary made-up rollouts, or that no such rollout would train."""
        try:
            for advantage in (1.0, -0.5, 0.0):
                for tokens in _made_up(advantage, _USUAL_LENGTHS, _USUAL_GAPS, device):
                    self._gradient(tokens)
        except LossFailed as error:
            is_unordered = "does not have a deterministic implementation" in str(error)
            way_out = " To use that operation, without an exact resume, pass --no-trainer.deterministic."
            raise UserError(
                f"{error}\nThat rollout was made up, to try the loss before the run.{way_out * is_unordered}"
            ) from error
        if not any(self._has_gradient(advantage, device) for advantage in (1.0, -0.5, 0.0)):
            raise UserError(
                f"{self.label} has no gradient, so it would train nothing. Compute it from logprobs or "
                "entropies, without detach(), item() or no_grad() on the way."
            )

    def needs_advantage(self, device: torch.device | str) -> bool:
        """Whether a rollout whose advantages are 0 has no gradient, however far it is from the sampler."""
        return not self._has_gradient(0.0, device)

    def _has_gradient(self, advantage: float, device: torch.device | str) -> bool:
        for tokens in _made_up(advantage, _WIDE_LENGTHS, _WIDE_GAPS, device):
            # The function may rightly count on a run that has no such rollout.
            with suppress(LossFailed):
                if self._gradient(tokens).any():
                    return True
        return False

    @torch.enable_grad()
    def _gradient(self, tokens: Mapping[str, Tensor]) -> Tensor:
        losses, inputs = self(tokens).losses, [tokens[name] for name in _FROM_THE_MODEL]
        try:
            gradient = torch.cat(torch.autograd.grad(losses.sum(), inputs, materialize_grads=True))
        except RuntimeError as error:
            raise LossFailed(f"{self.label} cannot be differentiated: {error}") from error
        if not gradient.isfinite().all():
            raise LossFailed(f"{self.label} has a gradient that is not finite, {_describe(tokens)}.")
        return gradient


def _as_losses(losses: Any, logprobs: Tensor) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
        found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.60}"
        raise BadResult(f"must return a tensor with one loss for each token, but returned {found}")
    alike: Tensor = losses.to(logprobs)
    # A rollout may be left out with plain zeros, and the backward pass must still reach the model.
    return alike if alike.requires_grad else alike + 0 * logprobs


def _as_metric(name: str, value: Any, device: torch.device | str) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float32, device=device).detach().flatten()
    except (TypeError, ValueError, RuntimeError):
        raise BadResult(f"returned {value!r:.60} as the metric {name}, which is not a number") from None


def _describe(tokens: Mapping[str, Tensor]) -> str:
    count, advantage = len(tokens["logprobs"]), tokens["advantages"].mean().item()
    return f"on a rollout of {count} token{'s' * (count > 1)} with the advantage {advantage:.3g}"


def _made_up(
    advantage: float, lengths: tuple[int, ...], gaps: tuple[float, ...], device: torch.device | str
) -> Iterator[dict[str, Tensor]]:
    """Rollouts in which the other models' logprobs are about a gap away from the policy's."""
    generator = torch.Generator().manual_seed(0)
    for length in lengths:
        for gap in gaps:
            logprobs, entropies = torch.rand(2, length, generator=generator) ** 3 * 10 + 1e-3
            others = -(logprobs + gap * torch.randn(3, length, generator=generator)).abs()
            columns = {
                "logprobs": -logprobs,
                "entropies": entropies,
                "advantages": torch.full((length,), advantage),
                **dict(zip(("sampler_logprobs", *_COSTLY), others, strict=True)),
            }
            yield {
                name: values.to(device, copy=True).requires_grad_(name in _FROM_THE_MODEL)
                for name, values in columns.items()
            }
