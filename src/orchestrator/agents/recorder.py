"""Answers one rollout's calls within its limits, and keeps them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from ...core.concurrency import gather_or_cancel
from ...core.errors import UserError
from ...core.records import RolloutRequest, Usage
from ...core.seeds import derive_seed
from ...protocol.errors import ApiError
from ...protocol.replies import Head
from ...protocol.requests import ChatRequest
from ...protocol.turns import whole_turn
from ..clients.connection import NoRoom
from .base import MODEL, AgentLimits
from .branches import branch_ends
from .endpoint import Answer
from .history import Call, Context, History, Sampled

_UNSUPPORTED = ("logprobs", "return_token_ids", "stop_token_ids", "ignore_eos", "weight_version")
_REFUSALS = 16
"""An agent that goes on calling so often past its limit is not going to stop by itself."""


class Prompt(Protocol):
    """A call, ready to be sampled."""

    @property
    def key(self) -> int:
        """Stands for all that the model will see."""

    async def sample(self, seed: int, max_tokens: int | None) -> Sampled:
        """Raises `NoRoom`, `RequestFailed` or `RunError`."""


Prepare = Callable[[ChatRequest, Context], Prompt]
"""Raises `UserError` for a request that the model cannot be shown."""

Notify = Callable[[str, str], None]
"""Given a notice and its topic."""


@dataclass
class _Request:
    sampling: asyncio.Task[list[Call]]
    waiters: int = 0
    is_delivered: bool = False


class Recorder:
    def __init__(
        self, rollout: RolloutRequest, prepare: Prepare, limits: AgentLimits, notify: Notify
    ) -> None:
        self._rollout, self._prepare, self._limits, self._notify = rollout, prepare, limits, notify
        self._history = History()
        self._requests: defaultdict[int, list[_Request]] = defaultdict(list)
        self._admitted = self._tokens = self._refusals = self._waiters = 0
        self._own_seconds, self._since = 0.0, time.monotonic()
        self.is_parallel = False
        self.met_limit = False
        """Whether any limit of the rollout refused a call or cut one short."""
        self.calls: list[Call] = []
        """Those that the agent has had its answer to, in that order."""
        self._together = 0
        """Where the calls begin that were last under way together."""
        self.must_end: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        """Done when the agent has to be stopped: with the run's own failure, or because of a limit."""
        self.no_room: NoRoom | None = None
        """Set while the latest call is one that was too long."""
        self.refusal: str | None = None

    @property
    def own_seconds(self) -> float:
        """How long the agent has run while it was not waiting for the model."""
        return self._own_seconds + (0.0 if self._waiters else time.monotonic() - self._since)

    @property
    def last_call(self) -> Call:
        """Of calls that were under way together, which ended last is chance, so it is not asked."""
        return branch_ends(self.calls[self._together :] or self.calls[-1:])[0]

    @property
    def is_over_limit(self) -> bool:
        return self._refusals > 0

    @property
    def has_abandoned_call(self) -> bool:
        return any(not each.is_delivered for same in self._requests.values() for each in same)

    async def answer(self, request: ChatRequest, is_retry: bool) -> Answer:
        if self.must_end.done():
            raise _ending()
        try:
            context, prompt = self._read(request)
        except (ApiError, UserError) as error:
            self.refusal = str(error)
            raise
        except Exception as error:
            raise self._fail(error) from None
        self.refusal = None
        shape = request.n, request.token_limit(), request.stop_strings, request.parallel_tool_calls
        key = derive_seed(prompt.key, repr((*shape, request.tool_choice, request.is_parsed)))
        same = self._requests[key]
        if (own := _repeated(same, is_retry)) is None:
            self._admit(request.n)
            work = self._sample(request, context, prompt, (key, len(same)), same[-1] if same else None)
            same.append(own := _Request(asyncio.create_task(work)))
        try:
            with self._waiting(own):
                # Shielded, so that a retry finds it under way.
                calls = await asyncio.shield(own.sampling)
        except NoRoom as error:
            self.no_room, self.met_limit, own.is_delivered = error, True, True
            message = f"{error} That is the model's maximum context length."
            raise ApiError(400, message, param="messages", code="context_length_exceeded") from None
        except Exception as error:
            raise self._fail(error) from None
        if not own.is_delivered:
            self.no_room, own.is_delivered = None, True
            self.calls += calls
        sampled = sum(call.sampled.usage.completion_tokens for call in calls)
        usage = Usage(calls[0].sampled.usage.prompt_tokens, sampled)
        head = Head(f"{self._seed('id', *calls[0].name):016x}", 0, request.model or MODEL)
        return Answer(head, [call.reply for call in calls], usage)

    async def close(self) -> None:
        self._end(None)
        tasks = [each.sampling for same in self._requests.values() for each in same]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _read(self, request: ChatRequest) -> tuple[Context, Prompt]:
        if name := next((name for name in _UNSUPPORTED if getattr(request, name)), None):
            raise ApiError(400, f"{name} is not supported in an agent's call.", param=name)
        ours = {"temperature": self._rollout.temperature, "top_p": self._rollout.top_p, "top_k": -1}
        for name, value in ours.items():
            if name in request.model_fields_set and (asked := getattr(request, name)) != value:
                self._notify(f"The agent asks for {name} {asked:g}, but the run's {value:g} holds.", name)
        context = self._history.restore(request.conversation())
        return context, self._prepare(request, context)

    def _admit(self, count: int) -> None:
        calls, tokens = self._limits.max_calls, self._limits.max_sampled_tokens
        if self._admitted + count > calls:
            limit = f"{calls:,} calls (max_calls)"
        elif tokens is not None and self._tokens >= tokens:
            limit = f"{tokens:,} sampled tokens (max_sampled_tokens)"
        else:
            self._admitted += count
            return
        self._refusals, self.met_limit = self._refusals + 1, True
        if self._refusals > _REFUSALS:
            self._end(None)
        raise ApiError(400, f"This rollout has reached its limit of {limit}.", code="rollout_limit_reached")

    async def _sample(
        self,
        request: ChatRequest,
        context: Context,
        prompt: Prompt,
        name: tuple[int, int],
        twin: _Request | None,
    ) -> list[Call]:
        asked, budget = request.token_limit(), self._limits.max_sampled_tokens
        left = None if budget is None else max((budget - self._tokens) // request.n, 1)
        max_tokens = min(filter(None, (asked, self._rollout.max_tokens, left)), default=None)

        async def choice(index: int) -> Call:
            seed = self._seed("call", *name, index)
            sampled = await prompt.sample(seed, max_tokens)
            tokens, finish_reason = sampled.usage.completion_tokens, sampled.completion.finish_reason
            is_cut = finish_reason == "length"
            self._tokens += tokens
            self.met_limit |= is_cut and max_tokens == left
            reply = whole_turn(request, sampled.turn, seed, "length" if is_cut else "stop", index)
            is_own_limit = tokens == asked and asked not in (self._rollout.max_tokens, left)
            return Call((*name, index), context, sampled, reply, is_cut and not is_own_limit)

        calls = await gather_or_cancel(map(choice, range(request.n)))
        # Identical calls are answered in turn, so whoever continues one finds all those before it.
        if twin is not None:
            await asyncio.wait([twin.sampling])
        for call in calls:
            self._history.add(call)
        return calls

    @contextmanager
    def _waiting(self, request: _Request) -> Iterator[None]:
        self._own_seconds = self.own_seconds
        self._together = self._together if self._waiters else len(self.calls)
        self.is_parallel |= self._waiters > request.waiters
        self._waiters, request.waiters = self._waiters + 1, request.waiters + 1
        try:
            yield
        finally:
            self._waiters, request.waiters = self._waiters - 1, request.waiters - 1
            self._since = time.monotonic()

    def _seed(self, *parts: int | str) -> int:
        return derive_seed(self._rollout.seed, *parts)

    def _fail(self, error: Exception) -> ApiError:
        """The fault is ours, so the agent must not be graded on what it makes of it."""
        self._end(error)
        return _ending()

    def _end(self, error: Exception | None) -> None:
        if not self.must_end.done():
            self.must_end.set_result(error)


def _repeated(same: Sequence[_Request], is_retry: bool) -> _Request | None:
    """The earlier request that this one repeats: one whose client gave up, whether or not it says so."""
    unanswered = [each for each in same if not each.is_delivered]
    abandoned = [each for each in unanswered if not each.waiters]
    return next(iter(abandoned or (is_retry and (unanswered or same[-1:])) or ()), None)


def _ending() -> ApiError:
    return ApiError(400, "This rollout is being ended.", code="rollout_ended")
