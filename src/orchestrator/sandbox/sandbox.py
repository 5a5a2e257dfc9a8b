"""Starting a sandbox, and having its supervisor run programs."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...core.errors import UserError
from ...core.text import printable
from .config import Limits
from .inside import supervisor
from .inside.judge import Tests
from .inside.supervisor import Job, Setup
from .seccomp import system_call_filter

_START_SECONDS = 60.0
_INSIDE = Path(__file__).parent / "inside"
_BOOTSTRAP = "import sys; sys.path.append(sys.argv.pop()); from inside.supervisor import main; main()"
_SYSTEM = "/usr/bin /usr/lib /usr/lib64 /bin /lib /lib64 /etc/ld.so.cache /etc/alternatives"
_VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    # Each thread counts as a process, and each of malloc's arenas would take 64 MB of the memory limit.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_UNUSED_IDS = range(0x7000_0000, 0x7FFE_0000, 2)
"""Above the ranges that are given to users and to containers."""

_PROBE = """
import decimal, os, threading
threading.stack_size(65536)
try:
    for _ in range({processes}):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
except RuntimeError:
    print("limited")
"""

Ending = Literal["exited", "time", "memory", "processes", "output"]


class SandboxFailed(RuntimeError):
    """The sandbox itself went wrong, so nothing is known about the program."""


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    """Either it exited, or this is the limit that stopped it."""
    status: int
    output: str


class Session:
    """One sandbox. Its programs run one after the other, and share nothing but their files."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def run(self, program: str, stdin: str = "", *, as_console: bool = False) -> Outcome:
        """With `as_console`, the output has the errors too, and the value of a last expression."""
        return self._ask(Job((program,), stdin, "console" if as_console else "script"))

    def test(self, parts: tuple[str, ...], tests: Tests) -> Outcome:
        """The status and the output are the judge's. The tests stay in this sandbox, so run nothing after."""
        return self._ask(Job(parts, "", "tested"), tests)

    def _ask(self, *messages: tuple[object, ...]) -> Outcome:
        for message in messages:
            self._link.sendall(supervisor.pack(message))
        ending, status, output = supervisor.receive(self._link.recv)
        return Outcome(ending, status, output.decode(errors="replace"))


class Sandbox:
    def __init__(self, limits: Limits, opt_out: str) -> None:
        """Raises `UserError` unless it works here. `opt_out` is how the user would do without it."""
        self.limits, self._opt_out = limits, opt_out
        self._is_isolated = limits.sandbox != "none"
        # The kernel lets root start any number of processes, so its programs become somebody else's.
        self._changes_user = self._is_isolated and _is_real_root()
        self._packages = [each for each in sys.path if each.endswith("-packages") and Path(each).is_dir()]
        python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
        self._command = [python, "-s", "-S", "-P", "-B", "-c", _BOOTSTRAP, str(_INSIDE.parent)]
        self._filter = b""
        if self._is_isolated:
            self._isolate()

    def __reduce__(self) -> tuple[object, ...]:
        """A notebook's tool is set up anew in the run, and this machine's paths stay out of its digest."""
        return Sandbox, (self.limits, self._opt_out)

    @contextmanager
    def session(self, limits: Limits | None = None) -> Iterator[Session]:
        """Raises `SandboxFailed`. All that runs in it ends with it, or with the thread that entered it."""
        limits = limits or self.limits
        with ExitStack() as cleanup:
            errors = cleanup.enter_context(tempfile.TemporaryFile())
            try:
                folder = "/tmp" if self._is_isolated else cleanup.enter_context(_scratch_folder())
                link, theirs = map(cleanup.enter_context, socket.socketpair())
                variables = _VARIABLES | {"HOME": folder, "TMPDIR": folder}
                end = theirs.fileno()
                process = subprocess.Popen(
                    self._command, stdin=end, stdout=end, stderr=errors, cwd=folder, env=variables
                )
                cleanup.callback(process.wait)
                cleanup.callback(process.kill)
                theirs.close()
                link.settimeout(supervisor.PATIENCE * limits.timeout + _START_SECONDS)
                link.sendall(supervisor.pack(self._setup(limits)))
                yield Session(link)
                # Not by a kill, which leaves a zombie wherever a container's first process reaps none.
                link.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_START_SECONDS)
            except (OSError, EOFError) as error:
                errors.seek(0)
                said = errors.read(10_000).decode(errors="replace").strip().splitlines()
                raise SandboxFailed(
                    f"The sandbox failed: {printable(said[-1]) if said else error}"
                ) from error

    def _setup(self, limits: Limits) -> Setup:
        return Setup(
            seconds=limits.timeout,
            memory=limits.memory_mb * 2**20,
            processes=limits.processes,
            output=limits.output_mb * 2**20,
            packages=self._packages,
            system_call_filter=self._filter,
            user=secrets.choice(_UNUSED_IDS) if self._changes_user else None,
        )

    def _isolate(self) -> None:
        try:
            self._filter = system_call_filter()
            self._command = [*self._bubblewrap(self._command[0]), *self._command[:-1], "/rl"]
            with self.session(Limits(processes=4)) as session:
                outcome = session.run(_PROBE.format(processes=4), as_console=True)
            if outcome.output != "limited\n":
                said = outcome.output.strip().splitlines()
                raise UserError(said[-1] if said else "its limit on processes does not hold")
        except (UserError, SandboxFailed) as error:
            cause = str(error).removeprefix("The sandbox failed: ").rstrip(".")
            raise UserError(
                f"A model's programs need a sandbox, and there is no working one: {cause}. Install it with "
                "`apt-get install bubblewrap` or `conda install -c conda-forge bubblewrap`. The system or "
                "container must also let it make namespaces. To run the programs with your own rights, "
                f"files and network instead, {self._opt_out}."
            ) from None

    def _bubblewrap(self, python: str) -> list[str]:
        if (program := shutil.which("bwrap")) is None:
            raise UserError("bwrap is not installed")
        words = [program, "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
        words += ["--hostname", "sandbox", "--die-with-parent", "--new-session", "--as-pid-1"]
        words += ["--cap-drop", "ALL"]
        if self._changes_user:
            words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_KILL"]
        else:
            words += ["--unshare-user"]
        words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--tmpfs", "/tmp"]
        libraries = [str(Path(python).parents[1] / name) for name in {"lib", sys.platlibdir}]
        # Python looks for its libraries beside its own file, or where it was built.
        libraries += [str(Path(sys.base_prefix, sys.platlibdir))]
        for path in dict.fromkeys([*_SYSTEM.split(), *libraries, python, *self._packages]):
            words += ["--dir", str(Path(path).parent), "--ro-bind-try", path, path]
        words += ["--ro-bind", str(_INSIDE), "/rl/inside", "--remount-ro", "/dev", "--remount-ro", "/"]
        return [*words, "--chdir", "/tmp", "--"]


def _is_real_root() -> bool:
    """Not the root of a rootless container, who is some user to the kernel."""
    with suppress(OSError):
        mapping = Path("/proc/self/uid_map").read_text(encoding="ascii").split()
        return os.getuid() == 0 and mapping == ["0", "0", str(2**32 - 1)]
    return os.getuid() == 0


def _scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="rl-program-", ignore_cleanup_errors=True)
