"""One batch in, one update of the policy out."""

import copy
import json
import logging
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from policy.devices import pick_device
from policy.loading import load_model
from policy.scorer import Scorer
from policy.source import ModelSource
from policy.tokenizer import ChatTokenizer
from policy.tree_support import largest_tree
from policy.weights import load_weights, snapshot_model, write_weights
from rlcore.records import Sample
from rlcore.seeds import derive_seed
from rlcore.stateful import Slot, Snapshot, Stateful, json_snapshot, read_json_snapshot
from trainer.config import TrainerConfig
from trainer.determinism import inexact_reason, repeatable
from trainer.errors import StepCancelled
from trainer.gradient import GradientReport, PolicyGradient
from trainer.optimizer import Optimizer
from trainer.packing import Packer
from trainer.schedule import check_schedule, learning_rate

logger = logging.getLogger(__name__)

_SKIP_REASONS = ("no_tokens", "no_signal", "non_finite")


class Trainer:
    """Owns the policy's weights and optimizer. Call it from one thread at a time."""

    def __init__(
        self,
        config: TrainerConfig,
        source: ModelSource,
        *,
        max_steps: int | None,
        seed: int,
        micro_batch_size: int | None,
        weights: Path | None = None,
    ) -> None:
        """`source` is the run's starting model and its KL reference; `weights` replace only the policy's."""
        check_schedule(config.scheduler, max_steps)
        self._config, self._max_steps, self._seed = config, max_steps, seed
        self._tokenizer = ChatTokenizer.load(source.path)
        self.model = load_model(source.path, pick_device(config.device))
        # Probed on the starting model, so that a resumed run takes the same path as its twin.
        policy = Scorer.of(self.model)
        packer = Packer.for_model(
            self.model,
            max_tokens=config.micro_batch_tokens,
            max_pieces=micro_batch_size,
            largest_tree=largest_tree(policy),
        )
        if not packer.largest_tree:
            logger.info("%s cannot take a prefix tree, so it trains on plain rows.", source.name)
        reference = Scorer.of(copy.deepcopy(self.model)) if config.loss.kl_coef else None
        if weights is not None:
            load_weights(self.model, weights)
        embedding = self.model.get_input_embeddings()
        if isinstance(embedding, nn.Embedding) and self.model.device.type == "cpu":
            # The rows that a pass read are added to the dense gradient, with no temporary of its size.
            embedding.sparse = True
        self._gradient = PolicyGradient(config.loss, policy, reference, packer)
        self._optimizer = Optimizer(config.optim, self.model)
        self._skips = dict.fromkeys(_SKIP_REASONS, 0)
        self._noted_long_trace = False

    @property
    def inexact_reason(self) -> str | None:
        """Why a resumed run would not match its twin bit for bit on this device, if it would not."""
        return inexact_reason(self.model.device)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._config, step, self._max_steps)

    def step(self, samples: Sequence[Sample], step: int, cancelled: threading.Event) -> dict[str, float]:
        """Train on `samples`. Raises `StepCancelled`, with nothing changed, once `cancelled` is set."""
        started = time.perf_counter()
        self._note_long_traces(samples)
        self._optimizer.zero_gradients()
        with repeatable(self.model.device, derive_seed(self._seed, "trainer", step)), torch.enable_grad():
            report = self._gradient.accumulate(samples, cancelled)
        norm = self._optimizer.gradient_norm() if report.trained_tokens else 0.0
        if cancelled.is_set():
            raise StepCancelled
        computed = time.perf_counter()

        reason = _skip_reason(report, norm)
        if reason is None:
            self._optimizer.update(self.learning_rate(step), norm)
        else:
            self._skips[reason] += 1
        if reason == "non_finite":
            logger.warning(
                "Step %d was skipped: its loss or gradient is not finite. If that recurs, resume an earlier "
                "step with a lower --trainer.optim.lr.",
                step,
            )
        measured = {"loss": report.loss, "grad_norm": norm, **report.token_means}
        return {
            "loss": 0.0,
            "grad_norm": 0.0,
            **{name: value for name, value in measured.items() if math.isfinite(value)},
            "lr": self.learning_rate(step),
            "tokens/trainable": report.trainable_tokens,
            "tokens/trained": report.trained_tokens,
            "tokens/computed": report.computed_tokens,
            "skipped": int(reason is not None),
            **{f"skips/{name}": count for name, count in self._skips.items()},
            "time/gradient": computed - started,
            "time/optimizer": time.perf_counter() - computed,
        }

    def write_weights(self, folder: Path) -> None:
        """The hand-over to an inference server."""
        write_weights(self.model, folder)

    def save_model(self, folder: Path) -> None:
        """A Hugging Face folder, with the tokenizer."""
        write_weights(self.model, folder)
        self._tokenizer.save(folder)

    def parts(self) -> dict[str, Stateful]:
        return {"trainer": self, "optimizer": self._optimizer}

    def snapshot(self) -> Snapshot:
        write_model = snapshot_model(self.model)
        write_counters = json_snapshot(json.dumps({"skips": self._skips}))

        def write(slot: Slot) -> None:
            write_model(slot.root / "model")
            self._tokenizer.save(slot.root / "model")
            write_counters(slot)

        return write

    def restore(self, slot: Slot) -> None:
        skips = json.loads(read_json_snapshot(slot))["skips"]
        load_weights(self.model, slot.root / "model")
        self._skips = {reason: skips.get(reason, 0) for reason in _SKIP_REASONS}

    def _note_long_traces(self, samples: Sequence[Sample]) -> None:
        longest = max((len(t.token_ids) - 1 for sample in samples for t in sample.rollout.traces), default=0)
        if longest > self._config.micro_batch_tokens and not self._noted_long_trace:
            self._noted_long_trace = True
            logger.info(
                "A rollout of %d tokens is trained alone, sharing no prefix. If memory allows, raise "
                "--trainer.micro-batch-tokens from %d.",
                longest + 1,
                self._config.micro_batch_tokens,
            )


def _skip_reason(report: GradientReport, gradient_norm: float) -> str | None:
    if not report.trainable_tokens:
        return "no_tokens"
    if not report.trained_tokens:
        # An update on a zero gradient would move the weights on old momentum alone, and shrink Adam's
        # second moment, which inflates the next real update.
        return "no_signal"
    return None if math.isfinite(gradient_norm) and math.isfinite(report.loss) else "non_finite"
