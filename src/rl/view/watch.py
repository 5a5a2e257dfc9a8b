"""The observer of a run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.batch import Batch
from orchestrator.observer import Phase
from rl.config import RunConfig
from rl.logs import Logs
from rl.terminal import step_line

logger = logging.getLogger(__name__)


@dataclass
class Watch:
    config: RunConfig

    def on_phase(self, phase: Phase) -> None:
        pass

    def on_step(self, batch: Batch, metrics: Mapping[str, float]) -> None:
        logger.info("%s", step_line(metrics, self.config.max_steps))

    def on_eval_progress(self, done: int, total: int) -> None:
        pass

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def on_save(self, path: Path) -> None:
        pass

    def on_finish(self, step: int) -> None:
        logger.info("Finished at step %d. The model is in %s.", step, self.config.output_dir / "model")


@contextmanager
def watch_run(config: RunConfig, logs: Logs, *, run_id: str, step: int) -> Iterator[Watch]:
    """Entered once the run folder is as it was at `step`."""
    yield Watch(config)
