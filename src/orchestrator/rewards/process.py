"""One worker process, from the side of the run."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

# Started afresh, never forked: the run has threads, and torch.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from orchestrator.rewards.worker import main; main(int(sys.argv[1]))"
)
_STDERR = 2


class WorkerLost(Exception):
    """The worker ended before it answered."""


class Worker:
    def __init__(self, folder: Path) -> None:
        self.loaded = False
        self.calls = 0
        self.calls_when_stopped: int | None = None
        self._control, theirs = socket.socketpair()
        # The live view would erase what is written to its terminal behind its back.
        is_relayed = sys.stderr is not sys.__stderr__ and sys.stderr.isatty()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, str(theirs.fileno()), *_import_path(folder)],
                stdin=subprocess.PIPE,
                # What a grader prints must not end up in a command's JSON.
                stdout=subprocess.PIPE if is_relayed else _STDERR,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env={"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,
            )
        if self._process.stdout is not None:
            threading.Thread(target=_relay, args=(self._process.stdout,), daemon=True).start()

    @property
    def stopped(self) -> bool:
        return self.calls_when_stopped is not None

    def is_listening(self) -> bool:
        """False if it died while idle, which must not be blamed on the next call."""
        try:
            return bool(self._control.recv(1, socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def ask(self, request: bytes) -> dict[str, Any]:
        loop, reply = asyncio.get_running_loop(), bytearray()
        with suppress(OSError), self._connect() as connection:
            connection.setblocking(False)
            await loop.sock_sendall(connection, request)
            while not reply.endswith(b"\n") and (chunk := await loop.sock_recv(connection, 1 << 16)):
                reply += chunk
        return _decode(reply)

    def ask_and_wait(self, request: bytes, timeout: float) -> dict[str, Any]:
        reply = b""
        with suppress(ConnectionError), self._connect() as connection, connection.makefile("rb") as file:
            connection.settimeout(timeout)
            connection.sendall(request)
            reply = file.readline()
        return _decode(reply)

    def stop(self) -> None:
        """Kill it and all that it started, without waiting."""
        if self.stopped:
            return
        self.calls_when_stopped = self.calls
        # Nothing has reaped it yet, so the group's id cannot have passed to another process.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._control.close()
        if self._process.stdin:
            self._process.stdin.close()
        with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            threading.Thread(target=self._process.wait, daemon=True).start()

    def wait(self) -> str:
        """Wait for a stopped worker to be gone, and say how it ended."""
        try:
            status = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "no exit status"
        return f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours


def encode(request: Mapping[str, Any]) -> bytes:
    """JSON, with text for the dates and decimals that a Parquet file may hold."""
    return json.dumps(request, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _relay(output: IO[bytes]) -> None:
    with output:
        for line in output:
            with suppress(OSError, ValueError):
                sys.stderr.write(line.decode(errors="replace"))


def _decode(reply: bytes | bytearray) -> dict[str, Any]:
    if not reply.endswith(b"\n"):
        raise WorkerLost
    return dict(json.loads(reply))


def _import_path(folder: Path) -> list[str]:
    """This process's, with the working folder last, where the user's files are found but shadow nothing."""
    entries = [str(Path(entry).resolve()) for entry in sys.path if entry]
    return [*(entry for entry in entries if entry != str(folder)), str(folder)]
