"""Starts a server as a child process, and keeps it running."""

import http.client
import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..core.concurrency import run_in_thread
from ..core.memory import heavy_imports, tune_memory
from ..core.processes import Child
from ..model.files.source import ModelSource
from .config import CHOSEN_KEYS, InferenceConfig

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
_PROBE_SECONDS = 2.0
# Under torchrun, these would make a server join the trainer's group of processes.
_NOT_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


@dataclass(frozen=True)
class Program:
    """What to start. Secrets travel in the arguments or the environment, never on a command line."""

    port: int
    token: str = field(repr=False)
    entry: str
    arguments: Mapping[str, object] = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    listener: socket.socket | None = None
    """If the socket is ours, requests wait in its backlog while the server starts or restarts."""
    settled: Future[InferenceConfig] | None = None
    """Its settings once the launch has chosen the open ones. They go to its standard input."""


def embedded_program(
    source: ModelSource, config: InferenceConfig, settled: Future[InferenceConfig] | None = None
) -> Program:
    listener, token = socket.create_server((HOST, 0), backlog=4096), secrets.token_urlsafe(32)
    arguments = {
        "descriptor": listener.fileno(),
        "token": token,
        "source": vars(source),
        "config": config.model_dump(mode="json", include=set(InferenceConfig.model_fields)),
    }
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if config.threads else ()
    environment = dict.fromkeys(names, str(config.threads))
    port = listener.getsockname()[1]
    return Program(port, token, f"{__name__}:serve_embedded", arguments, environment, listener, settled)


def serve_embedded(descriptor: int, token: str, source: dict[str, Any], config: dict[str, Any]) -> None:
    """In the child."""
    tune_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rl.server").setLevel(logging.INFO)
    with heavy_imports():
        from .app import create_app, serve

    model = ModelSource(**{**source, "path": Path(source["path"])})
    config |= json.loads(sys.stdin.readline() or "{}")
    app = create_app(model, InferenceConfig.model_validate(config), token=token)
    serve(app, socket.socket(fileno=descriptor), handle_signals=False)


def _send_settings(child: Child, settled: Future[InferenceConfig]) -> None:
    assert child.process.stdin is not None
    with suppress(OSError), child.process.stdin as pipe:  # It may have died, which its supervisor sees.
        pipe.write(settled.result().model_dump_json(include=set(CHOSEN_KEYS)).encode() + b"\n")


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
        run_in_thread(self._supervise)

    def death_notice(self) -> str | None:
        """Why the server will never answer again, or None while it still may."""
        return self._death_notice

    def stop(self) -> None:
        # It holds nothing worth saving, and ignores gentler signals.
        with self._spawning:
            self._stopping.set()
            self._child.stop()
        self._close_listener()

    def _spawn(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        listener, settled = self._program.listener, self._program.settled
        self._child = Child(
            self._program.entry,
            self._program.arguments,
            on_output=self._note_output,
            pass_fds=[listener.fileno()] if listener else [],
            env={**inherited, **self._program.environment},
            stdin=subprocess.PIPE if settled else subprocess.DEVNULL,
        )
        if settled:
            settled.add_done_callback(partial(_send_settings, self._child))
        logger.debug("The server is process %d, at %s.", self._child.process.pid, self.base_url)

    def _note_output(self, line: str) -> None:
        if line := line.rstrip():
            self._last_lines.append(line)
            logger.debug("Server: %s", line)

    def _supervise(self) -> None:
        for restarts in range(self._max_restarts + 1):
            cause = self._watch()
            with self._spawning:
                if self._stopping.is_set():
                    return
                self._child.stop()
                if error := self._child.error:
                    self._note_output(" ".join(str(error).splitlines()))
                if self._child.wait(0) == 2 and restarts == 0 and self._last_lines:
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
            if self._child.wait(_PROBE_SECONDS) is not None:
                return self._child.ending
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

    def _close_listener(self) -> None:
        if self._program.listener is not None:
            self._program.listener.close()
