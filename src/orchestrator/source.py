"""Where the loop gets its batches."""

from collections.abc import Sequence
from typing import Protocol

from orchestrator.batch import Batch
from rlcore.records import Origin


class BatchSource(Protocol):
    @property
    def samples_the_policy(self) -> bool:
        """Whether the server must hold the latest weights while a batch is made."""

    @property
    def batches(self) -> Sequence[Batch]:
        """Those that are ready and not yet trained, the next step's first."""

    async def sample_batch(self, step: int, origin: Origin) -> None:
        """Add the batch for `step` to `batches`. May be cancelled and called again."""

    def take(self) -> Batch:
        """Remove the first batch, now that it has been trained."""
