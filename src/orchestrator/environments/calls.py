"""Calling the user's code so that it can neither stall the event loop nor keep the process alive."""

import asyncio
import contextlib
import ctypes
import inspect
import threading
from collections.abc import Callable
from typing import Any


class _Abandoned(BaseException):
    """Raised inside a call that nobody waits for any more. Not an Exception, so that few handlers catch it."""


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a plain or async function. A plain one runs on a thread, and is stopped on cancellation."""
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
