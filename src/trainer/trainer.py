"""One batch in, one step of the policy out. The algorithm only chooses the parts."""

import json
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from ..core.memory import return_freed_memory
from ..core.records import Sample
from ..core.seeds import derive_seed
from ..core.stateful import Slot, Snapshot, Stateful, json_snapshot, read_json_snapshot
from ..model.devices import must_fit
from ..model.kernels.logprobs import Targets
from ..model.source import ModelSource
from ..model.tree import build_rows
from .algorithms import choose_parts
from .batching.packing import Packer
from .batching.passes import Passes
from .batching.segments import Windows
from .communicator import ALONE, Communicator
from .config import Algorithm, TrainerConfig, check_schedule, learning_rate
from .determinism import Determinism
from .errors import StepFailed
from .model import TrainedModel
from .optimizer import Optimizer
from .updates import SKIP_REASONS, Update, apply_gradients, summarise

logger = logging.getLogger(__name__)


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
        algorithm: Algorithm = "grpo",
        weights: Path | None = None,
        team: Communicator = ALONE,
    ) -> None:
        """`source` is the run's starting model and its KL reference; `weights` replace only the policy's."""
        check_schedule(config.scheduler, max_steps)
        self._config, self._max_steps, self._seed = config, max_steps, seed
        self._team = team
        self._trained = TrainedModel(
            config, source, seed, team, needs_reference=bool(config.kl_coef(algorithm))
        )
        self.model = self._trained.language_model
        packer = Packer.for_model(
            self.model,
            max_tokens=config.micro_batch_tokens,
            max_pieces=micro_batch_size,
            largest_tree=self._trained.largest_tree,
            block_nodes=self._trained.scorer.block_nodes,
        )
        if not packer.largest_tree:
            logger.info("%s cannot take a prefix tree, so it trains on plain rows.", source.name)
        windows = Windows(config.max_seq_len, config.burn_in_len) if config.max_seq_len else None
        passes = Passes(self._trained.scorer, self._trained.reference, packer, windows, team)
        if weights is not None:
            self._trained.load(weights)
        self._determinism = Determinism(self.model.device, is_wanted=config.deterministic)
        with self._determinism.repeatable(derive_seed(seed, "heads")):
            self._objective, self.heads = choose_parts(algorithm, config, passes, seed)
        if self.heads is not None:
            self._trained.add_heads(self.heads)
        embedding = self.model.get_input_embeddings()
        if isinstance(embedding, nn.Embedding) and self.model.device.type == "cpu":
            # The rows that a pass read are added to the dense gradient, with no temporary of its size.
            embedding.sparse = True
        self._optimizer = Optimizer(config.optim, self._trained.parameters(), team)
        self._determinism.rehearse(self._trial_pass)
        self._skips = dict.fromkeys(SKIP_REASONS, 0)
        self._noted_long_trace = False

    @property
    def inexact_reason(self) -> str | None:
        """Why a resumed run would not match its twin bit for bit on this device, if it would not."""
        return self._determinism.inexact_reason

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._config, step, self._max_steps)

    def step(self, samples: Sequence[Sample], step: int, cancelled: threading.Event) -> dict[str, float]:
        """Train on `samples`. `StepCancelled` and `StepFailed` leave the trainer as it was."""
        started, lr = time.perf_counter(), self.learning_rate(step)
        self._note_long_traces(samples)
        try:
            updates = self._update(samples, step, lr, cancelled)
        except StepFailed as failure:
            # One of several ranks cannot start again by itself.
            if self._team.shards or not self._determinism.gives_way_to(failure.__cause__):
                raise
            updates = self._update(samples, step, lr, cancelled)
        self._count_skips(updates, step)
        in_optimizer = sum(update.seconds for update in updates)
        return {
            **summarise(updates),
            "lr": lr,
            **{f"skips/{name}": count for name, count in self._skips.items()},
            "time/gradient": time.perf_counter() - started - in_optimizer,
            "time/optimizer": in_optimizer,
        }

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

    def release_memory(self) -> None:
        """Give the system what only a step needs."""
        self._optimizer.drop_gradients()
        self._trained.scorer.head.drop_workspace()
        return_freed_memory()

    def write_weights(self, folder: Path) -> None:
        """The hand-over to an inference server."""
        self._trained.hand_over(folder)

    def save_model(self, folder: Path) -> None:
        """A Hugging Face folder, with the tokenizer."""
        self._trained.save(folder)

    def parts(self) -> dict[str, Stateful]:
        return {"trainer": self, "optimizer": self._optimizer, **self._objective.parts()}

    def snapshot(self) -> Snapshot:
        write_model = self._trained.snapshot()
        write_counters = json_snapshot(json.dumps({"skips": self._skips}))

        def write(slot: Slot) -> None:
            write_model(slot.root / "model")
            if self._team.rank == 0:
                write_counters(slot)

        return write

    def restore(self, slot: Slot) -> None:
        skips = json.loads(read_json_snapshot(slot))["skips"]
        self._trained.load(slot.root / "model")
        self._skips = {reason: skips.get(reason, 0) for reason in SKIP_REASONS}

    def _update(
        self, samples: Sequence[Sample], step: int, lr: float, cancelled: threading.Event
    ) -> list[Update]:
        with self._determinism.repeatable(derive_seed(self._seed, "trainer", step)), torch.enable_grad():
            gradients = self._objective.gradients(samples, step, cancelled)
            return apply_gradients(gradients, self._optimizer, self._team, lr, cancelled)

    @torch.enable_grad()
    def _trial_pass(self) -> None:
        """Its gradient is dropped, since every update starts from zero."""
        self._trained.scorer.states(build_rows([(3, 4, 5, 6), (7, 8, 9)])).sum().backward()

    def _count_skips(self, updates: Sequence[Update], step: int) -> None:
        reasons = [update.skip_reason for update in updates if update.skip_reason]
        for reason in reasons:
            self._skips[reason] += 1
        if "non_finite" in reasons:
            logger.warning(
                "%s was skipped: its loss or gradient is not finite. If that recurs, resume an earlier "
                "step with a lower --trainer.optim.lr.",
                f"Step {step}" if len(reasons) == len(updates) else f"An update of step {step}",
            )

    def _note_long_traces(self, samples: Sequence[Sample]) -> None:
        longest = max((len(t.token_ids) for sample in samples for t in sample.rollout.traces), default=0)
        longest = min(longest, self._config.max_seq_len or longest)
        if longest - 1 > self._config.micro_batch_tokens and not self._noted_long_trace:
            self._noted_long_trace = True
            logger.info(
                "A rollout of %d tokens is trained alone, sharing no prefix. If memory allows, raise "
                "--trainer.micro-batch-tokens from %d.",
                longest,
                self._config.micro_batch_tokens,
            )
