"""The trainer as the event loop sees it: steps that run beside sampling, and weights for the server."""

import itertools
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..core.concurrency import JobThread, wait_until_done
from ..core.disk import files_under, sync, writing
from ..core.errors import RunError, WriteFailed
from ..core.records import Sample
from ..trainer.errors import Diverged, LossFailed, StepCancelled, StepFailed, describe_failure
from ..trainer.handover import HandOver
from ..trainer.trainer import Trainer
from .batches.batch import Batch
from .clients.client import InferenceClient
from .clients.dialects import Weights
from .clients.teacher import ServerTeacher

T = TypeVar("T")

# Taking memory again costs as much as training on a hundred tokens or so, whatever the model's size.
LONG_TURN_TOKENS = 2048


class TrainerBroken(RunError):
    """The trainer failed or hangs in mid-step, so its state must not be saved."""


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """What the trainer has in common with the run's servers."""

    host: bool = False
    """They are this process's children, and read the weights from its memory."""
    cores: bool = False
    """They take turns with it on a CPU, and each frees memory for the other's long turns."""
    gpu: bool = False
    """They take turns with it on a GPU, which has no room for both at work."""


class Learner:
    def __init__(
        self,
        trainer: Trainer,
        client: InferenceClient | None,
        scratch: Path,
        *,
        threads: int,
        timeout: float,
        sharing: Sharing,
        streams: bool,
        teacher: ServerTeacher | None = None,
    ) -> None:
        """`client` is None in a run that never samples. One that `streams` changes weights in flight."""
        self._sharing, self._streams = sharing, streams
        self._trainer, self._teacher = trainer, teacher
        self._scored: dict[int, list[Sample]] = {}
        """By step, the samples of the queued batches with the teacher's logprobs."""
        self._client = client
        self._scratch = scratch
        self._timeout = timeout
        self._thread = JobThread("trainer")
        # Parts of torch keep the count for each thread, and the bits of a sum depend on it.
        self._thread.submit(lambda: torch.set_num_threads(threads))
        self._published: int | None = None
        self._folders: dict[Path, int | None] = {}
        """Each with the slot of shared memory that it links to."""
        self.after_publishing: Callable[[], Awaitable[None]] | None = None
        # After a rewind, the same version number stands for other weights.
        self._launch = uuid.uuid4().hex[:12]

    async def prepare(self, batches: Sequence[Batch]) -> None:
        """Have a teacher's server score those that it has not yet. May be cancelled and called again."""
        for batch in batches:
            if self._teacher is not None and batch.step not in self._scored:
                self._scored[batch.step] = await self._teacher.score(batch.samples)

    async def make_room(self, batch: Batch) -> None:
        """Put the servers to sleep, if training on `batch` needs their memory."""
        if self._client is not None and (self._sharing.gpu or self._is_long_turn(batch)):
            await self._client.sleep()

    def start_step(self, batch: Batch) -> Future[dict[str, float]]:
        samples = self._scored[batch.step] if self._teacher else batch.samples
        self._scored.pop(batch.step - 1, None)

        def train() -> dict[str, float]:
            started = time.perf_counter()
            metrics = self._trainer.step(samples, batch.step)
            if self._is_long_turn(batch):
                self._trainer.release_memory()
            return {**metrics, "time/train": time.perf_counter() - started}

        return self._thread.submit(train)

    def cancel_step(self) -> None:
        self._trainer.cancelled.set()

    async def finish_step(self, step: Future[dict[str, float]]) -> dict[str, float] | None:
        """The step's metrics, or None if it was cancelled before it changed anything."""
        await self._wait(step)
        try:
            return step.result()
        except StepCancelled:
            return None
        except (LossFailed, Diverged):
            raise
        except StepFailed as error:
            raise RunError(f"Training failed: {describe_failure(error)}") from error
        except Exception as error:
            raise TrainerBroken(f"Training failed: {describe_failure(error)}") from error

    async def publish(self, version: int) -> None:
        """Have the trainer's present weights, those of `version`, answer all later requests.

        The servers load them in the background, so training does not wait for that.
        """
        assert self._client is not None
        if version == self._published:
            return
        if self._sharing.host:
            self._client.withdraw_weights()
        # Only now, so that these weights take the old pages: a virtual machine is slow to give others.
        for unused in self._folders.keys() - self._client.folders_in_use():
            shutil.rmtree(unused, ignore_errors=True)
            del self._folders[unused]
        how = self._hand_over(self._client)
        # A server must never find a part of a folder, nor other weights under a name that it has seen.
        label = f"{self._launch}-{version}"
        staging, folder = self._scratch / "weights.partial", self._scratch / f"weights_{label}"
        await self._write(lambda into: self._trainer.write_weights(into, how), staging)
        self._folders[staging.rename(folder)] = how.slot
        if self._sharing.gpu:
            await self._call(self._trainer.release_memory)
        self._client.offer_weights(Weights(folder, label, self._streams))
        self._published = version
        if self.after_publishing is not None:
            await self.after_publishing()

    async def rescore(self, prompt: Sequence[int], sampled: Sequence[int], temperature: float) -> list[float]:
        return await self._call(lambda: self._trainer.rescore(prompt, sampled, temperature))

    async def save_model(self, folder: Path, annotate: Callable[[Path], None]) -> None:
        """Write a Hugging Face folder that appears whole or not at all. `annotate` adds files to it."""

        def save(staging: Path) -> None:
            self._trainer.save_model(staging)
            annotate(staging)
            for path in files_under(staging):
                sync(path)
            staging.rename(folder)

        await self._write(save, self._scratch / "final")

    def close(self) -> None:
        self._thread.close()

    def _hand_over(self, client: InferenceClient) -> HandOver:
        cards = [replica.card for replica in client.replicas]
        how = HandOver(
            "bfloat16" if all(card.dtype == "bfloat16" for card in cards) else "float32",
            as_published=any(card.kind != "rl" for card in cards),
        )
        if not self._sharing.host:
            return how
        free = next(slot for slot in itertools.count() if slot not in self._folders.values())
        return replace(how, slot=free)

    def _is_long_turn(self, batch: Batch) -> bool:
        tokens = sum(sample.rollout.sampled_tokens for sample in batch.samples)
        return self._sharing.cores and tokens >= LONG_TURN_TOKENS

    async def _call(self, work: Callable[[], T]) -> T:
        job = self._thread.submit(work)
        await self._wait(job)
        return job.result()

    async def _write(self, write: Callable[[Path], None], folder: Path) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        job = self._thread.submit(lambda: write(folder))
        await self._wait(job)
        try:
            job.result()
        except Exception as error:
            raise WriteFailed(f"Cannot write the weights to {folder}: {error}") from error

    async def _wait(self, job: Future[Any]) -> None:
        try:
            await wait_until_done(job, self._timeout)
        except TimeoutError:
            self.cancel_step()
            raise TrainerBroken(
                f"The trainer has not answered in {self._timeout:g} s (--orchestrator.step-timeout)."
            ) from None
