"""Starts a server as a child process, and keeps it running."""

import http.client
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

from inference.config import InferenceConfig
from policy.source import ModelSource
from rl.children import module_command

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
_PROBE_SECONDS = 2.0
_EXIT_SECONDS = 10.0
# Under torchrun, these would make a server join the trainer's group of processes.
_NOT_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


@dataclass(frozen=True)
class Program:
    """What to start. Secrets travel on stdin or in the environment, never on a command line."""

    port: int
    token: str = field(repr=False)
    orders: Mapping[str, object] = field(repr=False)
    """For `rl.server_child`."""
    environment: Mapping[str, str] = field(repr=False)
    listener: socket.socket | None = None
    """If the socket is ours, requests wait in its backlog while the server starts or restarts."""


def embedded_program(source: ModelSource, config: InferenceConfig) -> Program:
    listener, token = socket.create_server((HOST, 0), backlog=4096), secrets.token_urlsafe(32)
    orders = {
        "socket": listener.fileno(),
        "token": token,
        "name": source.name,
        "path": str(source.path),
        "pin": source.pin,
        "config": config.model_dump(mode="json", include=set(InferenceConfig.model_fields)),
    }
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if config.threads else ()
    return Program(
        listener.getsockname()[1], token, orders, dict.fromkeys(names, str(config.threads)), listener
    )


class ServerProcess:
    def __init__(self, program: Program, max_restarts: int, patience: float) -> None:
        """A server that gives no sign of health for `patience` seconds counts as dead."""
        self.base_url = f"http://{HOST}:{program.port}/v1"
        self.token = program.token
        self.refusal: str | None = None
        """Why the server would not start, if that is a mistake of the user's."""
        self._program = program
        self._max_restarts, self._patience = max_restarts, patience
        self._death_notice: str | None = None
        self._last_lines: deque[str] = deque(maxlen=15)
        self._stopping = threading.Event()
        self._spawning = threading.RLock()
        self._spawn()
        threading.Thread(target=self._supervise, name="server supervisor", daemon=True).start()

    def death_notice(self) -> str | None:
        """Why the server will never answer again, or None while it still may."""
        return self._death_notice

    def stop(self) -> None:
        # It holds nothing worth saving, and ignores gentler signals.
        with self._spawning:
            self._stopping.set()
            self._end_child()
        self._close_listener()

    def _spawn(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        listener = self._program.listener
        self._child = subprocess.Popen(
            module_command("rl.server_child"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[listener.fileno()] if listener else [],
            env={**inherited, **self._program.environment},
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, args=(self._child,), daemon=True)
        self._reader.start()
        self._is_ended = False
        orders = {"parent": os.getpid(), **self._program.orders}
        assert self._child.stdin is not None
        with suppress(BrokenPipeError):
            os.write(self._child.stdin.fileno(), json.dumps(orders).encode() + b"\n")
        logger.debug("The server is process %d, at %s.", self._child.pid, self.base_url)

    def _read_output(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout is not None
        with child.stdout:
            for raw in child.stdout:
                if line := raw.decode(errors="replace").rstrip():
                    self._last_lines.append(line)
                    logger.debug("Server: %s", line)

    def _supervise(self) -> None:
        for restarts in range(self._max_restarts + 1):
            cause = self._watch()
            with self._spawning:
                if self._stopping.is_set():
                    return
                self._end_child()
                self._reader.join(_EXIT_SECONDS)
                if self._child.returncode == 2 and restarts == 0 and self._last_lines:
                    self.refusal = self._last_lines[-1]
                    break
                if restarts < self._max_restarts:
                    logger.warning(
                        "The server %s. Restart %d of %d.", cause, restarts + 1, self._max_restarts
                    )
                    self._spawn()
        output = "".join(f"\n  {line}" for line in self._last_lines) or " none"
        self._death_notice = (
            f"The server {cause}, after {restarts} restarts (--orchestrator.client.max-restarts). "
            f"Its last log lines:{output}"
        )
        # Requests that wait in the backlog now fail, and find the notice.
        self._close_listener()

    def _watch(self) -> str:
        """Wait until the server is of no more use, and say why."""
        last_probe = time.monotonic()
        silent = 0.0
        while not self._stopping.is_set():
            with suppress(subprocess.TimeoutExpired):
                code = self._child.wait(_PROBE_SECONDS)
                return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            status = self._health()
            if status == http.HTTPStatus.SERVICE_UNAVAILABLE:
                return "reported that its engine failed"
            # Capped for each probe, so that time spent suspended is not held against the server.
            now = time.monotonic()
            silent = 0.0 if status else silent + min(now - last_probe, 2 * _PROBE_SECONDS)
            last_probe = now
            if silent > self._patience:
                return f"has not answered for {silent:.0f} s"
        return "was stopped"

    def _health(self) -> int | None:
        with (
            suppress(OSError, http.client.HTTPException),
            closing(
                http.client.HTTPConnection(HOST, self._program.port, timeout=_PROBE_SECONDS)
            ) as connection,
        ):
            connection.request("GET", "/health")
            return connection.getresponse().status
        return None

    def _end_child(self) -> None:
        # The whole group, since vLLM's workers would keep their GPUs. Only once: ids are used again.
        if not self._is_ended:
            self._is_ended = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        if self._child.stdin is not None:
            self._child.stdin.close()

    def _close_listener(self) -> None:
        if self._program.listener is not None:
            self._program.listener.close()
