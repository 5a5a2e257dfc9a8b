"""Starts the embedded server as a child process, and keeps it running."""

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
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from inference.config import InferenceConfig
from policy.source import ModelSource

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_PROBE_SECONDS = 2.0
_EXIT_SECONDS = 10.0


class ServerProcess:
    def __init__(
        self, source: ModelSource, config: InferenceConfig, max_restarts: int, patience: float
    ) -> None:
        """A server that gives no sign of health for `patience` seconds counts as dead."""
        # The socket is ours, so the port outlives a restart, and requests wait in its backlog meanwhile.
        self._socket = socket.create_server((_HOST, 0), backlog=4096)
        self._port = self._socket.getsockname()[1]
        self.base_url = f"http://{_HOST}:{self._port}/v1"
        self.token = secrets.token_urlsafe(32)
        self.refusal: str | None = None
        """Why the server would not start, if that is a mistake of the user's."""
        self._source, self._config = source, config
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
        self._socket.close()

    def _spawn(self) -> None:
        environment = dict(os.environ)
        if self._config.threads:
            environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(self._config.threads)
        # By its path, so that no rl.py on the user's PYTHONPATH can stand in for it.
        launcher = "import sys; sys.path.insert(0, sys.argv[1]); import rl; del sys.path[0]; "
        launcher += "import rl.server_child; sys.exit(rl.server_child.main())"
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", launcher, str(Path(__file__).parents[1])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[self._socket.fileno()],
            env=environment,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, args=(self._child,), daemon=True)
        self._reader.start()
        orders = {
            "parent": os.getpid(),
            "socket": self._socket.fileno(),
            "token": self.token,
            "name": self._source.name,
            "path": str(self._source.path),
            "pin": self._source.pin,
            "config": self._config.model_dump(mode="json"),
        }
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
        self._socket.close()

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
            closing(http.client.HTTPConnection(_HOST, self._port, timeout=_PROBE_SECONDS)) as connection,
        ):
            connection.request("GET", "/health")
            return connection.getresponse().status
        return None

    def _end_child(self) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        if self._child.stdin is not None:
            self._child.stdin.close()


@contextmanager
def embedded_server(
    source: ModelSource, config: InferenceConfig, *, max_restarts: int = 0, patience: float = 600.0
) -> Iterator[ServerProcess]:
    """A server on a free loopback port. It is given at once: requests wait until it has loaded the model."""
    server = ServerProcess(source, config, max_restarts, patience)
    try:
        yield server
    finally:
        server.stop()
