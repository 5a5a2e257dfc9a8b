"""An agent that is a program. Each rollout starts it anew, and all that it started ends with the rollout."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...core.concurrency import run_in_thread, wait_until_done
from ...core.errors import RunError, UserError
from ...core.processes import Child
from .base import Access, AgentFailed, AgentKilled, AgentRaised, agent_variables

_OUTPUT_BYTES = 1 << 20
_SHOWN_CHARACTERS = 1500
_DRAIN_SECONDS = 5.0


class CommandAgent:
    def __init__(self, command: Sequence[str]) -> None:
        if shutil.which(command[0]) is None:
            raise UserError(
                f"The agent's command {shlex.join(command)} cannot be run: {command[0]} is not a program on "
                "PATH, nor an executable file. For a function, write my_agent.py:run."
            )
        self._command = list(command)

    async def run(self, problem: Mapping[str, Any], access: Access) -> str | None:
        """What it prints, given `problem` as JSON on stdin."""
        child = self._start(problem, access)
        loop, output, errors = asyncio.get_running_loop(), _Tail(), _Tail()
        try:
            await loop.connect_read_pipe(lambda: output, child.process.stdout)
            await loop.connect_read_pipe(lambda: errors, child.process.stderr)
            await wait_until_done(run_in_thread(child.process.wait))
        finally:
            # First, since a program that it left in the background keeps the pipes open.
            await wait_until_done(run_in_thread(child.stop))
            await output.drain()
            await errors.drain()
        if child.error is not None:
            raise child.error
        if status := child.process.returncode:
            said = errors.text[-_SHOWN_CHARACTERS:]
            kind = AgentRaised if status > 0 else AgentKilled
            raise kind(f"The agent's command {child.ending}" + (f": {said}" if said else "."))
        if output.is_cut:
            raise AgentFailed(f"The agent printed over {_OUTPUT_BYTES:,} bytes. Send its log to stderr.")
        return output.text or None

    def close(self) -> None:
        """Nothing outlasts a rollout."""

    def _start(self, problem: Mapping[str, Any], access: Access) -> Child:
        variables = program_variables() | {
            "OPENAI_BASE_URL": access.base_url,
            "OPENAI_API_BASE": access.base_url,  # LangChain and LiteLLM read this one.
            "OPENAI_API_KEY": access.api_key,
            "OPENAI_MODEL": access.model,
        }
        with tempfile.TemporaryFile() as stdin:
            stdin.write(json.dumps(problem, default=str).encode() + b"\n")
            stdin.seek(0)
            return Child(
                f"{__name__}:become",
                {"command": self._command},
                ends_strays=True,
                env=variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )


def program_variables() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if name != "RL_SERVER_TOKEN"
    } | agent_variables()


def become(command: list[str]) -> None:
    """In the child, whose watchdog stays."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # A program must be able to stop its own children, which would inherit these as ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise RunError(f"The agent's command {shlex.join(command)} cannot be run: {error}.") from None


class _Tail(asyncio.Protocol):
    """The end of what comes down a pipe."""

    def __init__(self) -> None:
        self.is_cut = False
        self._data = bytearray()
        self._closed = asyncio.Event()
        self._transport: asyncio.BaseTransport | None = None

    @property
    def text(self) -> str:
        return self._data.decode(errors="replace").strip()

    async def drain(self) -> None:
        if self._transport is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _DRAIN_SECONDS)
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._data += data
        self.is_cut |= len(self._data) > _OUTPUT_BYTES
        del self._data[:-_OUTPUT_BYTES]

    def connection_lost(self, error: Exception | None) -> None:
        self._closed.set()
