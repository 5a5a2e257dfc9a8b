import asyncio
from contextlib import suppress

from rl.core.errors import RunError
from rl.core.stateful import Slot
from rl.orchestrator.batches.queue import BatchQueue
from rl.orchestrator.config import OrchestratorConfig
from tests.support.buffers import ORIGIN, buffer_of, dataset_of, group_of


class Outage:
    """Notes what it is asked for, and fails."""

    def __init__(self):
        self.asked = []

    async def sample_group(self, requests, origin, *, may_stop):
        self.asked.append((requests[0].seed, requests[0].help, may_stop))
        await asyncio.sleep(0)
        raise RunError("The server is gone.")


def test_draws_that_were_in_flight_keep_their_help_and_early_stop_across_a_resume(tmp_path):
    buffer = buffer_of(dataset_of(1, worked=["a b c d"]), "guided", solution_column="worked")
    buffer.update([group_of("p0", [0.0] * 8)])
    buffer.release(1)
    samplers = Outage(), Outage()
    for sampler in samplers:
        queue = BatchQueue(OrchestratorConfig(), buffer, sampler, seed=0, async_level=0)
        if sampler is samplers[1]:
            queue.restore(Slot(tmp_path, "queue"))
        with suppress(RunError):
            asyncio.run(queue.sample_batch(1, ORIGIN))
        queue.snapshot()(Slot(tmp_path, "queue"))
    assert samplers[1].asked == samplers[0].asked
    assert [(bool(given), stops) for _, given, stops in samplers[1].asked] == [
        (False, True),
        (True, False),
    ] * 2
    assert buffer.take_metrics()["buffer/drawn"] == 4
