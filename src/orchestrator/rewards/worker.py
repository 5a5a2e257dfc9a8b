"""The process in which one grader runs.

Each call arrives as a socket of its own, passed over the control socket: one JSON document in, one out.
"""

import asyncio
import inspect
import json
import os
import re
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from ...core.errors import UserError, suggest
from ...core.plugins import describe_error, load_plugin
from ...core.processes import STOP_SIGNALS
from ..clients.rate_limits import RateLimited
from . import answers
from .functions import Signature, as_json, call


def main(control_fd: int, import_path: list[str]) -> None:
    sys.path[:] = import_path
    _outlast_stop_signals()
    os.set_inheritable(control_fd, False)
    _Server().serve(socket.socket(fileno=control_fd))


def _outlast_stop_signals() -> None:
    """A scheduler signals every process of a job, and a stopping run still grades its last batch."""
    for number in STOP_SIGNALS:
        # A handler rather than SIG_IGN, which programs that the grader starts would inherit.
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


class _Server:
    def __init__(self) -> None:
        self._function: Callable[..., Any] | None = None
        self._signature: Signature | None = None

    def serve(self, control: socket.socket) -> None:
        # Plain functions are called outside any event loop, so that they may run one themselves.
        while not (self._signature and self._signature.is_async):
            if (connection := _accept(control)) is None:
                return
            with connection, connection.makefile("rb") as file:
                request = json.loads(file.readline())
                try:
                    result = self._handle(request)
                    reply = _success(asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result)
                except BaseException as error:
                    reply = _failure(error)
                connection.sendall(reply)
        asyncio.run(self._serve_concurrently(control))

    async def _serve_concurrently(self, control: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            while connection := await asyncio.to_thread(_accept, control):
                tasks.create_task(self._answer(connection))

    async def _answer(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=2**31)
        try:
            result = self._handle(json.loads(await reader.readline()))
            writer.write(_success(await result if inspect.isawaitable(result) else result))
        except BaseException as error:
            writer.write(_failure(error))
        writer.close()

    def _handle(self, request: dict[str, Any]) -> Any:
        if self._function is None or self._signature is None:
            self._function = _load(request["load"])
            self._signature = Signature.of(self._function, request["load"].get("function", ""))
        if "load" in request:
            return self._signature
        return call(self._function, self._signature, request["call"])


def _accept(control: socket.socket) -> socket.socket | None:
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    if not descriptors:
        return None
    os.set_inheritable(descriptors[0], False)
    os.set_blocking(descriptors[0], True)
    return socket.socket(fileno=descriptors[0])


async def _awaited(result: Any) -> Any:
    return await result


def _success(result: Any) -> bytes:
    return _line({"result": asdict(result) if isinstance(result, Signature) else as_json(result)})


def _failure(error: BaseException) -> bytes:
    if isinstance(error, RateLimited):
        return _line({"error": str(error), "retry_after": error.retry_after})
    summary = str(error) if isinstance(error, UserError) else describe_error(error)
    return _line({"error": summary[:2000], "traceback": "".join(traceback.format_exception(error))[-20_000:]})


def _line(reply: dict[str, Any]) -> bytes:
    return json.dumps(reply).encode() + b"\n"


def _load(config: dict[str, Any]) -> Any:
    match config["type"]:
        case "similarity":
            return answers.similarity
        case "regex":
            return partial(answers.regex, re.compile(config["pattern"]))
        case "math":
            return _load_math()
        case "code":
            from .code import CodeGrader
            from .config import CodeReward

            return CodeGrader(CodeReward(**config)).grade
        case "judge":
            from .config import JudgeReward
            from .judge import Judge

            return Judge(JudgeReward(**config)).grade
    return _load_function(config["function"])


def _load_math() -> Any:
    try:
        from . import symbolic
    except ImportError as error:
        raise UserError(
            f"The math reward needs math-verify ({error}): pip install 'rl-orchestrator[math]'"
        ) from error
    symbolic.forbid_eval()
    symbolic.compare_significant_digits()
    return symbolic.math


def _load_function(spec: str) -> Any:
    if spec.endswith(".py"):
        raise UserError(f"Name the function in {spec} too: --reward {spec}:my_function")
    try:
        return load_plugin(spec, group="rl.rewards")
    except UserError as error:
        if ":" in spec:
            raise
        built_in = ("exact", "number", "math", "similarity", "regex", "code", "judge")
        raise UserError(f"{error}{suggest(spec.lower(), built_in)}") from error
