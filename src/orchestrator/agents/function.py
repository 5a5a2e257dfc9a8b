"""An agent that is a Python function, plain or async."""

import asyncio
import inspect
import os
import reprlib
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any

import openai

from ...core.concurrency import JobThread, call_user_code, wait_until_done
from ...core.errors import UserError, suggest
from ...core.plugins import describe_error, load_plugin
from ..clients.connection import open_client, open_plain_client
from .base import Access, AgentFailed, AgentRaised, agent_variables

_KEYWORDS = ("prompt", "messages", "info", "client", "base_url", "api_key", "model")
_END_SECONDS = 5.0


class FunctionAgent:
    def __init__(self, spec: str) -> None:
        os.environ.update(agent_variables())
        self._function = function = load_plugin(spec, group="rl.agents", default_name="run")
        if not callable(function) or isinstance(function, type):
            raise UserError(f"The agent {spec} is not a function. Name the function that runs your agent.")
        self.keywords = _wanted_keywords(inspect.signature(function), spec)
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._loops: list[_Loop] = []

    async def run(self, problem: Mapping[str, Any], access: Access) -> str | None:
        if not self._loops or self._loops[-1].is_stuck:
            self._loops.append(_Loop())
        answer = await self._loops[-1].run(self._call(problem, access))
        if answer is not None and not isinstance(answer, str):
            raise AgentFailed(f"The agent must return text or None, not {reprlib.repr(answer)}.")
        return answer

    def close(self) -> None:
        while self._loops:
            self._loops.pop().close()

    async def _call(self, problem: Mapping[str, Any], access: Access) -> Any:
        offered = {**problem, "base_url": access.base_url, "api_key": access.api_key, "model": access.model}
        async with AsyncExitStack() as cleanup:
            if "client" in self.keywords:
                offered["client"] = await self._client(access, cleanup)
            try:
                return await call_user_code(self._function, **{name: offered[name] for name in self.keywords})
            except Exception as error:
                raise AgentRaised(f"The agent raised {describe_error(error)}") from error

    async def _client(self, access: Access, cleanup: AsyncExitStack) -> openai.OpenAI | openai.AsyncOpenAI:
        """Without a deadline or retries: the run's own requests have both."""
        if self._is_async:
            client = open_client(access.base_url, access.api_key, max_retries=0, timeout=None)
            return await cleanup.enter_async_context(client)
        return cleanup.enter_context(open_plain_client(access.base_url, access.api_key))


def _wanted_keywords(signature: inspect.Signature, spec: str) -> list[str]:
    parameters = signature.parameters.values()
    for each in parameters:
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) or each.default is not each.empty:
            continue
        if each.name not in _KEYWORDS or each.kind is each.POSITIONAL_ONLY:
            hint = "" if each.name in _KEYWORDS else suggest(each.name, _KEYWORDS)
            raise UserError(
                f"The agent {spec} cannot be given {each.name!r}.{hint} "
                f"It is called with the keywords that it names among: {', '.join(_KEYWORDS)}."
            )
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    names = [name for name in _KEYWORDS if takes_any or name in signature.parameters]
    if "client" not in names and not {"base_url", "api_key"} <= set(names):
        raise UserError(
            f"The agent {spec} has no way to reach the model that is trained. "
            "Give it the parameter client, or base_url and api_key."
        )
    return names


class _Loop:
    """The event loop that all rollouts of an agent share. It is not the run's, which an agent could block."""

    def __init__(self) -> None:
        self.is_stuck = False
        self._loop = asyncio.new_event_loop()
        self._thread = JobThread("rl-agents")
        self._thread.submit(self._serve)

    async def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """If this is cancelled, so is `work`, which gets a short while to clean up."""
        tasks: list[asyncio.Task[Any]] = []
        ended: Future[None] = Future()

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(lambda _: ended.set_result(None))

        self._loop.call_soon_threadsafe(start)
        try:
            await wait_until_done(ended)
        except asyncio.CancelledError:
            await self._cancel(tasks, ended)
            raise
        if tasks[0].cancelled() or not isinstance(tasks[0].exception(), Exception | None):
            raise AgentFailed("The agent was cancelled or interrupted.")
        return tasks[0].result()

    def close(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.close(0 if self.is_stuck else _END_SECONDS)

    async def _cancel(self, tasks: list[asyncio.Task[Any]], ended: Future[None]) -> None:
        heard: Future[None] = Future()

        def cancel() -> None:
            heard.set_result(None)
            tasks[0].cancel()
            tasks[0].add_done_callback(lambda task: task.cancelled() or task.exception())

        self._loop.call_soon_threadsafe(cancel)
        with suppress(TimeoutError):
            await wait_until_done(ended, _END_SECONDS)
        if not heard.done() and not self.is_stuck:
            self.is_stuck = True
            self._thread.abort()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            while True:
                # A task that calls exit() ends the loop as well as itself.
                with suppress(SystemExit):
                    return runner.get_loop().run_forever()
