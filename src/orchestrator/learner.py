"""The trainer as the event loop sees it: steps that run beside sampling, and weights for the server."""

import shutil
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch

from orchestrator.batch import Batch
from orchestrator.client import InferenceClient, Weights
from orchestrator.worker import Worker, wait_until_done
from rlcore.disk import files_under, sync
from rlcore.errors import RunError
from trainer.errors import StepCancelled
from trainer.trainer import Trainer


class TrainerBroken(RunError):
    """The trainer failed or hangs in mid-step, so its state must not be saved."""


class Learner:
    def __init__(
        self, trainer: Trainer, client: InferenceClient | None, scratch: Path, *, threads: int, timeout: float
    ) -> None:
        """`client` is None in a run that never samples."""
        self._trainer = trainer
        self._client = client
        self._scratch = scratch
        self._timeout = timeout
        self._worker = Worker("trainer")
        # Parts of torch keep the count for each thread, and the bits of a sum depend on it.
        self._worker.submit(lambda: torch.set_num_threads(threads))
        self._cancelled = threading.Event()
        self._published: int | None = None
        # After a rewind, the same version number stands for other weights.
        self._launch = uuid.uuid4().hex[:12]

    def start_step(self, batch: Batch) -> Future[dict[str, float]]:
        def train() -> dict[str, float]:
            started = time.perf_counter()
            metrics = self._trainer.step(batch.samples, batch.step, self._cancelled)
            return {**metrics, "time/train": time.perf_counter() - started}

        return self._worker.submit(train)

    def cancel_step(self) -> None:
        self._cancelled.set()

    async def finish_step(self, step: Future[dict[str, float]]) -> dict[str, float] | None:
        """The step's metrics, or None if it was cancelled before it changed anything."""
        await self._wait(step)
        try:
            return step.result()
        except StepCancelled:
            return None
        except Exception as error:
            raise TrainerBroken(f"Training failed: {type(error).__name__}: {error}") from error

    async def publish(self, version: int) -> None:
        """Have the server hold the trainer's present weights, which are those of `version`."""
        assert self._client is not None
        if version == self._published:
            return
        folder = self._scratch / f"weights_{version}"
        await self._write(self._trainer.write_weights, folder)
        await self._client.load_weights(Weights(folder, f"{self._launch}:{version}"))
        # The newest folder stays, for a server that restarts.
        if self._published is not None:
            shutil.rmtree(self._scratch / f"weights_{self._published}", ignore_errors=True)
        self._published = version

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
        self._worker.close()

    async def _write(self, write: Callable[[Path], None], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        job = self._worker.submit(lambda: write(folder))
        await self._wait(job)
        try:
            job.result()
        except Exception as error:
            raise RunError(f"Cannot write the weights to {folder}: {error}") from error

    async def _wait(self, job: Future[None] | Future[dict[str, float]]) -> None:
        late = f"The trainer has not answered in {self._timeout:g} s (--orchestrator.step-timeout)."
        try:
            await wait_until_done(job, timeout=self._timeout, late=late)
        except RunError:
            self.cancel_step()
            raise TrainerBroken(late) from None
