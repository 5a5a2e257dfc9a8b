"""Rollouts from the run's servers."""

from collections.abc import Sequence

from orchestrator.client import InferenceClient
from orchestrator.environments.task import Cast
from orchestrator.rollouts import RolloutSampler
from policy.tokenizer import ChatTokenizer
from rlcore.records import Origin, Rollout, RolloutRequest


class RoutedSampler(RolloutSampler):
    """Sends all turns of a group to one server, which then computes their shared prompt once."""

    def __init__(
        self, task: Cast, client: InferenceClient, tokenizer: ChatTokenizer, *, seq_len: int, timeout: float
    ) -> None:
        super().__init__(task, client, tokenizer, seq_len=seq_len, timeout=timeout)
        self._client = client

    async def sample_group(self, requests: Sequence[RolloutRequest], origin: Origin) -> list[Rollout]:
        with self._client.one_server():
            return await super().sample_group(requests, origin)
