"""The trainer's two verbs, `forward_backward` and `optim_step`, and the step that is made of them."""

import importlib
import json
import logging
import math
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ..core.errors import UserError
from ..core.memory import return_freed_memory
from ..core.records import Sample
from ..core.seeds import derive_seed
from ..core.stateful import Slot, Snapshot, Stateful, json_snapshot, read_json_snapshot
from ..model.devices import must_fit
from ..model.files.source import ModelSource
from ..model.kernels.logprobs import Targets
from ..model.scorer import Scorer
from ..model.tree import build_rows
from ..model.tree_support import why_no_tree
from .algorithms import ALGORITHMS
from .batching.packing import Packer
from .batching.passes import Passes
from .batching.segments import TrainBatch, Windows, segments_of
from .communicator import ALONE, Communicator
from .config import AlgorithmName, TrainerConfig, check_schedule, learning_rate
from .determinism import Determinism
from .errors import Diverged, LossFailed, StepCancelled, StepFailed
from .handover import HandOver
from .model import TrainedModel
from .objectives.base import Objective
from .optimizer import Optimizer
from .teacher import LocalTeacher

logger = logging.getLogger(__name__)

SKIP_REASONS = ("no_tokens", "no_signal", "non_finite")

Method = TypeVar("Method", bound=Callable[..., Any])


def on_every_rank(method: Method) -> Method:
    """Rank 0's call is repeated on the others, with arguments that travel by their type hints.

    Such a method must not call another.
    """

    @wraps(method)
    def call(trainer: "Trainer", *args: Any) -> Any:
        return trainer._dispatch(method, args)

    return cast(Method, call)


@dataclass
class Update:
    """Adds up the passes of one gradient, and tells what the optimizer made of it."""

    trainable_tokens: int = 0
    sums: Counter[str] = field(default_factory=Counter)
    """The `loss`, the trained `tokens`, and the objective's metrics."""
    counts: Counter[str] = field(default_factory=Counter)
    """How many values each of those metrics has."""
    fault: str | None = None
    gradient_norm: float = 0.0
    skip_reason: str | None = None
    optimizer_seconds: float = 0.0


class Trainer:
    """Owns the policy's weights and optimizer. Call it from one thread at a time."""

    @must_fit("The model is too large to train here. Use --trainer.lora.rank, or more --trainer.workers.")
    def __init__(
        self,
        config: TrainerConfig,
        source: ModelSource,
        *,
        max_steps: int | None,
        seed: int,
        micro_batch_size: int | None,
        algorithm: AlgorithmName = "grpo",
        weights: Path | None = None,
        teacher: ModelSource | None = None,
        communicator: Communicator = ALONE,
    ) -> None:
        """`source` is the run's starting model and its KL reference; `weights` replace only the policy's."""
        check_schedule(config.scheduler, max_steps)
        self._algorithm = ALGORITHMS[algorithm]
        config = self._algorithm.settled(config)
        self._config, self._max_steps, self._seed = config, max_steps, seed
        self._communicator = communicator
        self._trained = TrainedModel(
            config, source, seed, communicator, needs_reference=self._algorithm.needs_reference(config)
        )
        self.model = self._trained.language_model

        def packer_for(scorer: Scorer, largest_tree: int) -> Packer:
            return Packer.for_model(
                scorer.model,
                max_tokens=config.pass_tokens,
                max_segments=micro_batch_size,
                largest_tree=largest_tree,
                block_nodes=scorer.block_nodes,
                is_rounded=scorer.dtype != torch.float32,
            )

        packer = packer_for(self._trained.scorer, self._trained.largest_tree)
        self.no_tree_reason = None if packer.largest_tree else why_no_tree(self.model)
        if self.no_tree_reason:
            logger.info(
                "%s cannot take a prefix tree, so it trains on plain rows: %s.",
                source.name,
                self.no_tree_reason,
            )
        self._windows = Windows(config.max_seq_len, config.burn_in_len) if config.max_seq_len else None
        self._passes = Passes(
            self._trained.scorer, self._trained.reference, packer, communicator, self._end_if_cancelled
        )
        self._columns, self._teacher = self._algorithm.columns, None
        if teacher is not None:
            scorer, largest_tree = self._trained.load_frozen(teacher)
            passes = replace(
                self._passes, policy=scorer, reference=None, packer=packer_for(scorer, largest_tree)
            )
            self._teacher = LocalTeacher(passes)
        elif config.teacher:
            self._columns += ("teacher_logprobs",)
        if weights is not None:
            self._trained.load(weights)
        self._determinism = Determinism(self.model.device, is_wanted=config.deterministic)
        module, _, name = self._algorithm.objective.partition(":")
        objective_type = getattr(importlib.import_module(f".objectives.{module}", __package__), name)
        with self._determinism.repeatable(derive_seed(seed, "heads")):
            self.objective: Objective = objective_type(config, self._passes, seed)
        self.heads = self.objective.heads
        if self.heads is not None:
            self._trained.add_heads(self.heads)
        embedding = self.model.get_input_embeddings()
        if (
            isinstance(embedding, nn.Embedding)
            and self.model.device.type == "cpu"
            and not communicator.shards
        ):
            # The rows that a pass read are added to the dense gradient, with no temporary of its size.
            embedding.sparse = True
        self._optimizer = Optimizer(
            config.optim, self._trained.parameters(), communicator, ignored=self._trained.once_trained()
        )
        self._require_finite(weights or source.path)
        self._determinism.rehearse(self._trial_pass)
        self.cancelled = threading.Event()
        """Set it, from any thread, to abandon a step that has not reached its first update."""
        self._pending: Update | None = None
        self._can_go_back = True
        self._skips = dict.fromkeys(SKIP_REASONS, 0)
        self._noted_long_trace = False

    @property
    def inexact_reason(self) -> str | None:
        """Why a resumed run would not match its twin bit for bit on this device, if it would not."""
        return self._determinism.inexact_reason

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._config, step, self._max_steps)

    def forward_backward(self, batch: TrainBatch, objective: Objective) -> None:
        """Add the batch's gradient to the one that the next `optim_step` applies."""
        if self._pending is None:
            self._pending = Update()
            self._optimizer.zero_gradients()
        update = self._pending
        update.trainable_tokens += batch.trainable_tokens
        for micro_batch in self._passes.over(batch.segments):
            result = objective.losses(micro_batch)
            loss = (result.losses / objective.divisors(micro_batch, batch)).sum()
            if micro_batch.is_filler:
                (loss * 0).backward()
                continue
            loss.backward()
            sums = {name: values.sum().item() for name, values in result.metrics.items()}
            update.sums.update({"loss": loss.item(), "tokens": len(result.losses), **sums})
            update.counts.update({name: len(values) for name, values in result.metrics.items()})
            update.fault = update.fault or result.fault

    def optim_step(self, lr: float) -> Update:
        """Apply the gradient, unless it is empty or not finite."""
        update, self._pending = self._pending or Update(), None
        by_rank = self._communicator.all_gather((update.sums, update.counts, update.fault))
        update.sums, update.counts = Counter(), Counter()
        for sums, counts, fault in by_rank:
            if fault:
                raise LossFailed(fault)
            update.sums.update(sums)
            update.counts.update(counts)
        if update.sums["tokens"]:
            update.gradient_norm = self._optimizer.finish_gradient()
        self._end_if_cancelled()
        # Short of keeping a copy of the weights and the optimizer.
        self._can_go_back = False
        started, update.skip_reason = time.perf_counter(), _skip_reason(update)
        if update.skip_reason is None:
            self._optimizer.update(lr, update.gradient_norm)
            if not self._optimizer.has_finite_weights():
                raise Diverged(
                    f"An update at the rate {lr:g} left weights that are not finite. They were not saved."
                )
        update.optimizer_seconds = time.perf_counter() - started
        return update

    def step(self, samples: Sequence[Sample], step: int) -> dict[str, float]:
        """Train on `samples`. `StepCancelled`, `StepFailed` and `LossFailed` leave the trainer as it was."""
        batch = TrainBatch.of(segments_of(samples, self._windows, self._columns))
        self._note_long_traces(batch)
        return self._train(batch, step)

    @on_every_rank
    def _train(self, batch: TrainBatch, step: int) -> dict[str, float]:
        started, lr = time.perf_counter(), self.learning_rate(step)
        try:
            updates = self._update(batch, step, lr)
        except StepFailed as failure:
            # One of several ranks cannot start again by itself.
            if self._communicator.shards or not self._determinism.gives_way_to(failure.__cause__):
                raise
            updates = self._update(batch, step, lr)
        reasons = [update.skip_reason for update in updates]
        for reason in filter(None, reasons):
            self._skips[reason] += 1
        in_optimizer = sum(update.optimizer_seconds for update in updates)
        return {
            **_summarise(updates, self.objective.metrics()),
            "tokens/computed": sum(self._communicator.all_gather(self._passes.computed_tokens)),
            "skipped": int(all(reasons)),
            **({"skipped/non_finite": 1} if all(reasons) and "non_finite" in reasons else {}),
            "lr": lr,
            **{f"skips/{name}": count for name, count in self._skips.items()},
            "time/gradient": time.perf_counter() - started - in_optimizer,
            "time/optimizer": in_optimizer,
        }

    def _update(self, batch: TrainBatch, step: int, lr: float) -> list[Update]:
        """Make all of a step's updates or, with `StepCancelled` or `StepFailed`, none."""
        self._pending, self._can_go_back, self._passes.computed_tokens = None, True, 0
        updates = []
        try:
            with self._determinism.repeatable(derive_seed(self._seed, "trainer", step)), torch.enable_grad():
                if self._teacher is not None:
                    batch = replace(batch, segments=self._teacher.score(batch.segments))
                for minibatch in self.objective.minibatches(batch, step):
                    self.forward_backward(minibatch, self.objective)
                    updates.append(self.optim_step(lr))
                if not all(update.skip_reason for update in updates):
                    self.objective.after_update(step)
        except Exception as error:
            if not self._can_go_back or isinstance(error, StepCancelled | LossFailed):
                raise
            # The failed pass's activations would otherwise stay in memory while the run saves.
            traceback.clear_frames(error.__traceback__)
            raise StepFailed(f"{type(error).__name__}: {error}") from error
        _warn_if_not_finite(updates, step)
        return updates

    @on_every_rank
    @torch.no_grad()
    def rescore(self, prompt: Sequence[int], sampled: Sequence[int], temperature: float) -> list[float]:
        """The present weights' logprob of each sampled token."""
        scorer, device = self._trained.scorer, self.model.device
        states = scorer.states(build_rows([(*prompt, *sampled)]))[len(prompt) - 1 : -1]
        targets = Targets(
            torch.full((len(sampled),), temperature, device=device),
            torch.arange(len(sampled), device=device),
            torch.tensor(sampled, device=device),
        )
        return scorer.head.score(states, targets).logprobs.tolist()

    @on_every_rank
    def release_memory(self) -> None:
        """Give the system what only a step needs."""
        self._optimizer.drop_gradients()
        self._trained.scorer.head.drop_workspace()
        return_freed_memory()
        torch.cuda.empty_cache()

    @on_every_rank
    def write_weights(self, folder: Path, how: HandOver) -> None:
        """The hand-over to an inference server."""
        self._trained.hand_over(folder, how)

    @on_every_rank
    def save_model(self, folder: Path) -> None:
        """A Hugging Face folder, with the tokenizer."""
        self._trained.save(folder)

    def use_scratch(self, folder: Path) -> None:
        """A folder that lasts as long as the launch, for what all saved models share."""
        self._trained.use_scratch(folder)

    def parts(self) -> dict[str, Stateful]:
        return {"trainer": self, "optimizer": self._optimizer, **self.objective.parts()}

    def snapshot(self) -> Snapshot:
        write_model = self._trained.snapshot()
        write_counters = json_snapshot(json.dumps({"skips": self._skips}))

        def write(slot: Slot) -> None:
            write_model(slot.root / "model")
            if self._communicator.rank == 0:
                write_counters(slot)

        return write

    def restore(self, slot: Slot) -> None:
        skips = json.loads(read_json_snapshot(slot))["skips"]
        self._trained.load(slot.root / "model")
        self._require_finite(slot.root)
        self._skips = {reason: skips.get(reason, 0) for reason in SKIP_REASONS}

    def _dispatch(self, method: Callable[..., Any], args: Sequence[Any]) -> Any:
        return method(self, *args)

    def _require_finite(self, folder: Path) -> None:
        if not self._optimizer.has_finite_weights():
            raise UserError(f"The weights in {folder} are not all finite. Start from earlier ones.")

    def _end_if_cancelled(self) -> None:
        # All ranks or none, so that they leave a step at the same point.
        if self._can_go_back and any(self._communicator.all_gather(self.cancelled.is_set())):
            raise StepCancelled

    @torch.enable_grad()
    def _trial_pass(self) -> None:
        """Its gradient is dropped, since every update starts from zero."""
        self._trained.scorer.states(build_rows([(3, 4, 5, 6), (7, 8, 9)])).sum().backward()

    def _note_long_traces(self, batch: TrainBatch) -> None:
        longest = max((len(segment.token_ids) for segment in batch.segments), default=0)
        if longest - 1 > self._config.pass_tokens and not self._noted_long_trace:
            self._noted_long_trace = True
            logger.info(
                "A rollout of %d tokens is trained alone, sharing no prefix. If memory allows, raise "
                "--trainer.micro-batch-tokens from %d.",
                longest,
                self._config.pass_tokens,
            )


def _skip_reason(update: Update) -> str | None:
    if not update.trainable_tokens:
        return "no_tokens"
    if not update.sums["tokens"]:
        # An update on a zero gradient would move the weights on old momentum alone, and shrink Adam's
        # second moment, which inflates the next real update.
        return "no_signal"
    return (
        None if math.isfinite(update.gradient_norm) and math.isfinite(update.sums["loss"]) else "non_finite"
    )


def _warn_if_not_finite(updates: Sequence[Update], step: int) -> None:
    if any(update.skip_reason == "non_finite" for update in updates):
        is_whole = all(update.skip_reason for update in updates)
        what = f"Step {step}" if is_whole else f"An update of step {step}"
        logger.warning("%s was skipped: its loss or gradient is not finite.", what)


def _summarise(updates: Sequence[Update], of_the_step: dict[str, float]) -> dict[str, float]:
    """Token counts are sums over the updates, and the other figures are means of the finite ones."""
    found = defaultdict(list, {name: [value] for name, value in of_the_step.items()})
    for update in updates:
        sums = update.sums
        means = {name: sums[name] / count for name, count in update.counts.items() if count}
        for name, value in {**means, "loss": sums["loss"], "grad_norm": update.gradient_norm}.items():
            found[name].append(value)
    finite = {name: list(filter(math.isfinite, values)) for name, values in found.items()}
    return {
        "loss": 0.0,
        "grad_norm": 0.0,
        **{name: fmean(values) for name, values in finite.items() if values},
        "tokens/trainable": sum(update.trainable_tokens for update in updates),
        "tokens/trained": sum(update.sums["tokens"] for update in updates),
    }
