"""Task sets of verifiers 0.4, which play and grade in their own process, and call the model as agents do."""

import asyncio
import itertools
import json
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.concurrency import JobThread, run_in_thread, wait_until_done
from ...core.errors import RunError, UserError
from ...core.processes import Child
from ...core.records import Score
from ..agents.base import Access, AgentFailed, AgentLimits
from ..agents.command import become, program_variables
from .agent import AgentEnvironment
from .base import Episode
from .config import VerifiersArgs

_LOAD_SECONDS = 3600.0
"""A task set may download its data."""
_EXIT_SECONDS = 10
_STDERR = 2
_AT_ONCE = 16
_SCORE = "verifiers_score"

Line = dict[str, Any]


class VerifiersAgent(AgentEnvironment):
    def __init__(self, args: VerifiersArgs) -> None:
        self._worker = _Worker(Path(args.venv or "").expanduser().absolute())
        try:
            loaded = self._worker.send(args.model_dump())[1].result(_LOAD_SECONDS)
        except (RunError, TimeoutError) as error:
            loaded = {"error": str(error) or f"It took over {_LOAD_SECONDS:g} s."}
        if "error" in loaded:
            self._worker.close()
            raise UserError(f"Cannot load {args.env_id} in {args.venv}. {loaded['error']}")
        self._rows: list[Line] = loaded["rows"]
        # verifiers grades an episode that its own limit has ended, so ours must come later.
        super().__init__(AgentLimits(2 * loaded["max_turns"], max_concurrent=args.max_concurrent or _AT_ONCE))

    def dataset(self) -> list[Line]:
        return self._rows

    async def run_agent(self, episode: Episode, access: Access) -> None:
        number, answer = self._worker.send({"task": episode.problem.info["data"], **asdict(access)})
        try:
            await wait_until_done(answer)
        except asyncio.CancelledError:
            self._worker.cancel(number)
            raise
        result = answer.result()
        if "timeout" in result:
            raise TimeoutError(result["timeout"])
        if "error" in result:
            raise AgentFailed(result["error"])
        episode.state[_SCORE] = Score(result["reward"], result["scores"])
        episode.truncated = result["truncated"]

    def score(self, episode: Episode) -> Score:
        if _SCORE not in episode.state:
            raise AgentFailed("The agent was stopped before verifiers had graded it.")
        score: Score = episode.state[_SCORE]
        return score

    def close(self) -> None:
        self._worker.close()
        super().close()


class _Worker:
    """Our end of verifiers_worker.py."""

    def __init__(self, venv: Path) -> None:
        if not (python := venv / "bin" / "python").is_file():
            raise UserError(
                f"{venv} is not a virtual environment. Make it with: python -m venv {venv} && "
                f"{venv}/bin/pip install 'verifiers>=0.4,<0.5' uv"
            )
        variables = program_variables()
        variables.pop("PYTHONPATH", None)
        variables["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        self._link, theirs = socket.socketpair()
        with theirs:
            command = [python, "-P", Path(__file__).with_name("verifiers_worker.py"), str(theirs.fileno())]
            self._child = Child(
                f"{become.__module__}:{become.__name__}",
                {"command": command},
                grace=_EXIT_SECONDS,
                ends_strays=True,
                env=variables,
                pass_fds=[theirs.fileno()],
                stdout=_STDERR,
            )
        self._numbers: Iterator[int] = itertools.count()
        self._waiting: dict[int, Future[Line]] = {}
        self._ending: RunError | None = None
        self._lock = threading.Lock()
        # A full socket must not hold up the event loop.
        self._writer = JobThread("rl-verifiers")
        run_in_thread(self._read)

    def send(self, message: Line) -> tuple[int, Future[Line]]:
        with self._lock:
            if self._ending is not None:
                raise self._ending
            number = next(self._numbers)
            answer = self._waiting[number] = Future()
        self._write({"id": number, **message})
        return number, answer

    def cancel(self, number: int) -> None:
        with self._lock:
            self._waiting.pop(number, None)
        self._write({"id": number})

    def close(self) -> None:
        """It gets a moment to take down its containers and tool servers."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
        self._child.wait(_EXIT_SECONDS)
        self._child.stop()
        self._writer.close()
        self._link.close()

    def _write(self, message: Line) -> None:
        self._writer.submit(lambda: self._link.sendall(json.dumps(message, default=str).encode() + b"\n"))

    def _read(self) -> None:
        with suppress(OSError, ValueError), self._link.makefile("rb") as lines:
            for message in map(json.loads, lines):
                with self._lock:
                    if answer := self._waiting.pop(message["id"], None):
                        answer.set_result(message)
        self._child.wait(_EXIT_SECONDS)
        with self._lock:
            self._ending = RunError(f"The process of verifiers {self._child.ending}.")
            for answer in self._waiting.values():
                answer.set_exception(self._ending)
