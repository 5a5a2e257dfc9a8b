"""Do the servers sample from the distribution that the trainer trains?"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ...core.concurrency import gather_or_cancel
from ...core.errors import RunError, UserError
from ...core.records import Completion
from ...core.seeds import derive_seed
from .connection import NoResponse, RequestFailed, RequestRejected, ServerUnreachable, completion_request
from .replica import Replica, ServerUnusable, WrongWeights

logger = logging.getLogger(__name__)

PROMPT = "Tell a story."
_SAMPLES = 4
_TOKENS = 16
_ROUNDING = 1e-4
_SPACING = 4

_TEMPERATURE_ADVICE = {
    "vllm": "Start vLLM with --logprobs-mode processed_logprobs.",
    "sglang": "Start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB.",
}

Rescore = Callable[[Sequence[int], Sequence[int], float], Awaitable[Sequence[float]]]
"""The trainer's logprobs for (prompt ids, sampled ids, temperature)."""


@dataclass
class ServerCheck:
    replicas: Sequence[Replica]
    prompt_ids: Sequence[int]
    temperature: float
    rescore: Rescore
    max_gap: float
    _updates: int = field(default=0, init=False)
    _next_check: int = field(default=_SPACING, init=False)

    async def run(self) -> None:
        """Call it while the trainer holds the weights that it last published. Raises `UserError`."""
        # Our own server has checked every weight's name and shape, and itself against the model's code.
        await gather_or_cancel(self._check(each) for each in self.replicas if each.card.kind != "rl")

    async def after_update(self) -> None:
        """Check again, ever more rarely: a server that misses some weights agrees until they have moved."""
        self._updates += 1
        if self._updates == self._next_check:
            self._next_check *= _SPACING
            try:
                await self.run()
            except UserError as error:
                logger.warning("%s", error)

    async def _check(self, replica: Replica) -> None:
        url = replica.address.base_url
        samples = await gather_or_cancel(self._sample(replica, index) for index in range(_SAMPLES))
        gap = await self._gap(samples, self.temperature)
        if self.temperature != 1 and gap > max(_ROUNDING, 2 * await self._gap(samples, 1.0)):
            raise UserError(
                f"The server at {url} returns logprobs that ignore the temperature of {self.temperature:g}. "
                f"{_TEMPERATURE_ADVICE[replica.card.kind]}"
            )
        if not gap <= self.max_gap:
            raise UserError(
                f"The server at {url} disagrees with the trainer: with the same weights, their logprobs "
                f"differ by {gap:.3g} on average. It must serve the run's model, unquantised; and a CPU "
                "build of vLLM never reloads a tied output layer. To accept the difference, raise "
                f"--orchestrator.client.max-logprob-gap from {self.max_gap:g}."
            )
        logger.info("The server at %s agrees with the trainer: logprobs differ by %.2g on average.", url, gap)

    async def _sample(self, replica: Replica, index: int) -> Completion:
        limit = replica.card.max_model_len or len(self.prompt_ids) + _TOKENS
        request = completion_request(
            self.prompt_ids,
            seed=derive_seed("start check", index),
            temperature=self.temperature,
            max_tokens=max(1, min(_TOKENS, limit - len(self.prompt_ids))),
        )
        try:
            return await replica.complete(request)
        except (
            ServerUnreachable,
            RequestRejected,
            NoResponse,
            ServerUnusable,
            WrongWeights,
            RequestFailed,
            RunError,
        ) as error:
            cause = str(error) or "it lost the weights"
            raise UserError(f"The server at {replica.address.base_url} failed a trial: {cause}") from None

    async def _gap(self, samples: Sequence[Completion], temperature: float) -> float:
        gaps = []
        for sample in samples:
            ours = await self.rescore(self.prompt_ids, sample.token_ids, temperature)
            gaps += [abs(one - other) for one, other in zip(ours, sample.logprobs, strict=True)]
        return fmean(gaps)
