"""The one way to run a child process: start it, hear how it ended, and stop it.

A socket joins parent and child. The arguments go down it, and the outcome comes back. When the parent ends,
however that happens, the socket closes, and a watchdog ends the child with all that it has started.
"""

import importlib
import io
import json
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

from .concurrency import run_in_thread
from .errors import RunError, UserError
from .memory import own_process
from .objects import GivenObject, Objects, given_objects

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""A scheduler sends them to every process of a job. Children outlast them, so that the run can still save."""

# By its file, so that the child runs this copy of rl, whatever else on its path has that name.
_BOOTSTRAP = (
    "import importlib.util as util, sys; spec = util.spec_from_file_location('rl', sys.argv.pop()); "
    "spec.loader.exec_module(sys.modules.setdefault('rl', util.module_from_spec(spec))); "
    "from rl.core.processes import _main; sys.exit(_main(int(sys.argv.pop()), sys.argv.pop()))"
)
# A program can leave its group, its session, its parent and its environment, but it keeps its limits.
# Linux does not enforce the limit on file locks, so a random one marks all that a child has started.
_RLIMIT_LOCKS = 10
_KILL_MARKED = (
    '[ -z "$mark" ] || for _ in 1 2 3 4 5; do '
    'kill -s KILL $(grep -ls "^Max file locks  *$mark " /proc/[0-9]*/limits | cut -d/ -f3) || break; done'
)
# A process, because no thread could act while a regular expression holds the GIL, or in place of vLLM.
_WATCHDOG = (
    "trap '' INT TERM USR1 HUP; read _ && exit; kill $1; left=$2; mark=$3; "
    "while [ $left -gt 0 ] && kill -0 $1; do sleep 1; left=$((left - 1)); done; "
    f"{_KILL_MARKED}; kill -s KILL 0"
)
_EXIT_SECONDS = 10.0
_LONGEST_ERROR = 8000
"""In characters. The outcome must fit in the socket, which is read only after the child has ended."""

_links: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Child:
    def __init__(
        self,
        entry: str,
        arguments: Mapping[str, Any],
        *,
        grace: int = 0,
        takes_signals: bool = False,
        ends_strays: bool = False,
        on_output: Callable[[str], object] | None = None,
        objects: Objects = given_objects,
        **options: Any,
    ) -> None:
        """Call `entry`, a `module:function` of ours, with `arguments` in a new process and session.

        Once its parent has gone it gets SIGTERM, and `grace` seconds to end by itself. `on_output` gets each
        line that it prints, and `options` go to `Popen`. Arguments are JSON, and never on a command line.
        With `ends_strays`, on Linux, even the programs that have left its process group end with it.
        It can load `objects`, which are this process's own unless others are given.
        """
        self._link, theirs = socket.socketpair()
        _links.add(self._link)
        options = {"stdin": subprocess.DEVNULL, **options}
        options["pass_fds"] = [theirs.fileno(), *options.get("pass_fds", ())]
        options["pass_fds"] += [each.descriptor for each in objects.values()]
        if on_output is not None:
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        package = Path(__file__).parents[1] / "__init__.py"
        with theirs:
            # Started afresh, never forked: the parent has threads, and torch.
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, entry, str(theirs.fileno()), package],
                start_new_session=True,
                **options,
            )
        self._is_killed = False
        self._mark = str(2**48 + secrets.randbits(48)) if ends_strays and sys.platform == "linux" else ""
        self._sweep: subprocess.Popen[bytes] | None = None
        self._relaying = run_in_thread(lambda: self._relay(on_output)) if on_output else None
        start = {"arguments": arguments, "grace": grace, "takes_signals": takes_signals, "mark": self._mark}
        start["objects"] = {spec: astuple(each) for spec, each in objects.items()}
        with suppress(ConnectionError):
            self._link.sendall(json.dumps(start, default=str).encode() + b"\n")

    def wait(self, seconds: float | None) -> int | None:
        """The exit status, or None if the child is still running after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    @property
    def result(self) -> Any:
        """What the function returned, once the child has ended."""
        return self._outcome.get("result")

    @property
    def error(self) -> UserError | RunError | None:
        """What the function raised, once the child has ended, if it was one of the two."""
        if "error" not in self._outcome:
            return None
        return (UserError if self._outcome["is_users"] else RunError)(self._outcome["error"])

    @property
    def ending(self) -> str:
        """How it ended, as the end of a sentence."""
        if (status := self.process.returncode) is None:
            return "has not ended"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def kill(self) -> None:
        """End it and all that it started, without waiting."""
        # Only once. Until then the watchdog keeps the group's id from passing to another process.
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            if self._mark:
                with suppress(OSError):
                    self._sweep = subprocess.Popen(
                        ["/bin/sh", "-c", f"mark={self._mark}; {_KILL_MARKED}"],
                        stdin=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )

    def stop(self) -> None:
        """Kill it, and wait until it has gone and its last output is in."""
        self.kill()
        self.wait(_EXIT_SECONDS)
        if self._sweep is not None:
            with suppress(subprocess.TimeoutExpired):
                self._sweep.wait(_EXIT_SECONDS)
        self._close()

    def release(self) -> None:
        """For a child that has ended: leave alone whatever it started."""
        with suppress(OSError):
            self._link.sendall(b"\n")
        self._close()

    @cached_property
    def _outcome(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._link.recv(1 << 20, socket.MSG_DONTWAIT)))
        return {}

    def _close(self) -> None:
        self._outcome  # noqa: B018 (read while the socket is open)
        self._link.close()
        if self._relaying is not None:
            with suppress(TimeoutError):
                self._relaying.result(_EXIT_SECONDS)

    def _relay(self, on_output: Callable[[str], object]) -> None:
        assert self.process.stdout is not None
        with io.TextIOWrapper(self.process.stdout, "utf-8", "replace", newline="") as output:
            for line in output:
                # The pipe must be emptied even if nobody can be shown what is in it.
                with suppress(OSError, ValueError):
                    on_output(line)


def _main(descriptor: int, entry: str) -> int:
    """The child's side."""
    link = socket.socket(fileno=descriptor)
    link.set_inheritable(False)
    own_process()
    with link.makefile("rb") as file:
        start = json.loads(file.readline() or sys.exit(1))
    for spec, (held, digest) in start["objects"].items():
        os.set_inheritable(held, False)
        given_objects[spec] = GivenObject(held, digest)
    for number in () if start["takes_signals"] else STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    watchdog = [
        "/bin/sh",
        "-c",
        _WATCHDOG,
        "rl-watchdog",
        str(os.getpid()),
        str(start["grace"]),
        start["mark"],
    ]
    subprocess.Popen(watchdog, stdin=descriptor, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    if start["mark"]:  # After the watchdog has started, which must outlive the marked.
        with suppress(ValueError):  # The system has a lower limit of its own.
            resource.setrlimit(_RLIMIT_LOCKS, (int(start["mark"]), resource.getrlimit(_RLIMIT_LOCKS)[1]))
    module, _, name = entry.partition(":")
    try:
        status, outcome = 0, {"result": getattr(importlib.import_module(module), name)(**start["arguments"])}
    except (UserError, RunError) as error:
        status = 2 if isinstance(error, UserError) else 1
        outcome = {"error": str(error)[-_LONGEST_ERROR:], "is_users": status == 2}
    with suppress(OSError):
        link.sendall(json.dumps(outcome).encode())
    return status


def _drop_links() -> None:
    """A fork that the user's code makes must not keep the children alive after their parent."""
    for link in list(_links):
        link.close()


os.register_at_fork(after_in_child=_drop_links)
