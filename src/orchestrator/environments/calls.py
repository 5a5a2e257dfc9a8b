"""Calling the user's code so that it can neither stall the event loop nor keep the process alive."""

import asyncio
import contextlib
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rlcore.errors import UserError
from rlcore.plugins import describe_error


class _Abandoned(BaseException):
    """Raised inside a call that nobody waits for. Not an Exception, so that few handlers catch it."""


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a plain or async function. A plain one runs on a thread, which cancelling stops."""
    try:
        if inspect.iscoroutinefunction(function):
            result = function(*args, **kwargs)
        else:
            result = await _ThreadCall(lambda: function(*args, **kwargs)).result()
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"It called exit({error.code!r}).") from error


class _ThreadCall:
    """A daemon thread for each call: a pool would fill up with stuck calls, and is joined at exit."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._done = asyncio.Event()
        self._lock = threading.Lock()
        self._working = True
        self._value: Any = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="rl-user-code", daemon=True)

    async def result(self) -> Any:
        self._thread.start()
        try:
            await self._done.wait()
        except asyncio.CancelledError:
            self._interrupt()
            raise
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self) -> None:
        with contextlib.suppress(_Abandoned):
            try:
                self._value = self._work()
            except BaseException as error:
                self._error = error
            with self._lock:
                self._working = False
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._done.set)

    def _interrupt(self) -> None:
        """End a spinning call at its next bytecode. Left alone, it would slow every later step."""
        with self._lock:
            if self._working and self._thread.ident is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread.ident), ctypes.py_object(_Abandoned)
                )


def call_and_wait(function: Callable[[], Any], timeout: float | None) -> Any:
    """`call_user_code` for callers that are not async themselves, whether or not a loop is running."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(call_user_code(function)))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="rl-user-code", daemon=True).start()
    return outcome.result(timeout)


def call_at_start(what: str, function: Callable[[], Any]) -> Any:
    """The result of set-up code, run on this thread. If it fails, the message begins with `what`."""
    try:
        result = function()
        return call_and_wait(lambda: result, None) if inspect.isawaitable(result) else result
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} failed: {describe_error(error)}") from error
