"""The sandbox's first process: it forks each program, holds it to the limits, and says how it ended.

It runs no code of a model's or a dataset's. No program can signal it or read its memory.
"""

import ctypes
import marshal
import os
import resource
import signal
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from .judge import Tests, judge
from .program import run_script, serve_tests

PATIENCE = 10
"""Waiting for a core is not charged, but a run ends after this many times its limit all the same."""

_TICK_SECONDS = 0.02
_OPEN_FILES = 128
_STACK_BYTES = 128 * 2**20
_BYTES_OF_AN_INODE = 1024
_SET_PDEATHSIG, _SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _MODE_FILTER = 1, 4, 22, 38, 2
_WRITABLE = ("/tmp", "/dev/shm")
_LENGTH = struct.Struct("Q")
_libc = ctypes.CDLL(None, use_errno=True)


class Setup(NamedTuple):
    seconds: float
    memory: int
    processes: int
    output: int
    packages: list[str]
    system_call_filter: bytes
    """Empty if the user has opted out of the sandbox."""
    user: int | None
    """Who a program becomes. The judge has the next id."""


class Job(NamedTuple):
    parts: tuple[str, ...]
    """The program. Each part is compiled alone, and all share their globals."""
    stdin: str
    mode: Literal["script", "console", "tested"]


def pack(message: tuple[object, ...]) -> bytes:
    body = marshal.dumps(tuple(message))  # type: ignore[arg-type]
    return _LENGTH.pack(len(body)) + body


def receive(read: Callable[[int], bytes]) -> Any:
    """Never a byte more than one message, so that a program is forked before its tests are in memory."""

    def exactly(count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (chunk := read(min(count - len(data), 1 << 20))):
                raise EOFError("it ended without an answer")
            data += chunk
        return data

    return marshal.loads(exactly(*_LENGTH.unpack(exactly(_LENGTH.size))))


def main() -> None:
    setup = Setup(*_next_message())
    sys.path[-1:] = setup.packages
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123 (a quick start)
        file.write("1000")  # Should the machine run out of memory, a program goes and not the trainer.
    _prctl(_SET_DUMPABLE, 0)
    # The first process of a namespace gets only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    for folder in _WRITABLE if setup.user else ():
        os.chmod(folder, 0o1777)  # noqa: PTH101
    while True:
        sys.stdout.buffer.write(pack(_Run(setup, Job(*_next_message())).outcome()))
        sys.stdout.buffer.flush()


def _next_message() -> Any:
    try:
        return receive(lambda count: os.read(0, count))
    except EOFError:
        os._exit(0)


class _Run:
    """A child leaves through here by an exception, so that it ends as Python does. Catch none."""

    def __init__(self, setup: Setup, job: Job) -> None:
        self._setup, self._is_tested = setup, job.mode == "tested"
        self._cpu_before = _cpu_of_reaped()
        self._statuses: dict[int, int | None] = {}
        stdin, self._printed, nowhere = os.memfd_create("stdin"), os.memfd_create("stdout"), _null()
        os.write(stdin, job.stdin.encode(errors="replace"))
        os.lseek(stdin, 0, os.SEEK_SET)
        streams = [stdin, self._printed, self._printed if job.mode == "console" else nowhere]
        if not self._is_tested:
            self._program = self._start(streams, lambda: run_script(job.parts[0], job.mode == "console"))
            self._awaited, self._result, spent = self._program, self._printed, []
        else:
            calls, replies = os.pipe(), os.pipe()
            self._program = self._start([*streams, calls[0], replies[1]], lambda: serve_tests(job.parts))
            tests, self._result = Tests(*_next_message()), os.memfd_create("verdict")
            streams = [nowhere, nowhere, self._result, replies[0], calls[1]]
            self._awaited, spent = (
                self._start(streams, lambda: judge(tests), is_judge=True),
                [*calls, *replies],
            )
        for descriptor in (stdin, nowhere, *spent):
            os.close(descriptor)

    def outcome(self) -> tuple[str, int, bytes]:
        ending = self._watch()
        for leader in self._statuses:
            with suppress(ProcessLookupError):
                os.killpg(leader, signal.SIGKILL)
        self._reap(0)
        output = os.pread(self._result, min(os.fstat(self._result).st_size, self._setup.output), 0)
        for descriptor in {self._printed, self._result}:
            os.close(descriptor)
        return ending, self._statuses[self._awaited] or 0, output

    def _start(self, streams: list[int], work: Callable[[], int], *, is_judge: bool = False) -> int:
        """`streams` become the child's descriptors from 0 on, and it keeps no others."""
        faults, report = os.pipe()
        if (child := os.fork()) == 0:
            try:
                self._confine(is_judge)
                # Above them all first, since one may lie where another is to go.
                for place, copy in enumerate([os.dup2(each, 64 + n) for n, each in enumerate(streams)]):
                    os.dup2(copy, place)
            except Exception as error:
                os.write(report, repr(error).encode())
                os._exit(1)
            os.closerange(len(streams), _OPEN_FILES)
            sys.exit(work())
        os.close(report)
        if fault := os.read(faults, 1000):
            raise RuntimeError(f"cannot confine a program: {fault.decode(errors='replace')}")
        os.close(faults)
        self._statuses[child] = None
        return child

    def _confine(self, is_judge: bool) -> None:
        setup = self._setup
        os.setpgid(0, 0)
        limits = {
            resource.RLIMIT_AS: setup.memory,
            resource.RLIMIT_CPU: int(setup.seconds) + 2,
            resource.RLIMIT_FSIZE: setup.output,
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_STACK: _STACK_BYTES,
            resource.RLIMIT_CORE: 0,
        }
        if setup.system_call_filter:
            # The kernel counts by user, and without a user of its own the program shares ours.
            others = 0 if setup.user else 1 + self._is_tested
            limits[resource.RLIMIT_NPROC] = setup.processes + others
        for kind, wanted in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard),) * 2)
        if setup.user:
            os.setgroups([])
            os.setgid(setup.user + is_judge)
            os.setuid(setup.user + is_judge)
        _prctl(_SET_DUMPABLE, not is_judge)
        _prctl(_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if setup.system_call_filter:
            steps = ctypes.create_string_buffer(setup.system_call_filter)
            header = struct.pack("HP", len(setup.system_call_filter) // 8, ctypes.addressof(steps))
            program = ctypes.create_string_buffer(header)
            _prctl(_SET_NO_NEW_PRIVS, 1)
            _prctl(_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program))

    def _watch(self) -> str:
        """The kernel limits each process alone. This limits them together."""
        setup, asleep = self._setup, 0.0
        started = before = time.monotonic()
        while True:
            signal.sigtimedwait([signal.SIGCHLD], _TICK_SECONDS)
            self._reap(os.WNOHANG)
            processes = list(_processes_in(self._statuses))
            now, own = time.monotonic(), [each for each in processes if each.group == self._program]
            if not any(each.is_runnable for each in processes):
                asleep += min(now - before, 2 * _TICK_SECONDS)  # Beyond that, it is we who were held up.
            cpu = sum(each.cpu for each in processes) + _cpu_of_reaped() - self._cpu_before
            files = _size_of_files() if setup.system_call_filter else 0
            if os.fstat(self._printed).st_size >= setup.output:
                return "output"
            if sum(each.memory for each in own) + files > setup.memory:
                return "memory"
            if sum(each.threads for each in own) > setup.processes:
                return "processes"
            if cpu + asleep > setup.seconds:
                return "time"
            if self._statuses[self._awaited] is not None:
                return "exited"
            if now - started > PATIENCE * setup.seconds:
                return "time"
            before = now

    def _reap(self, options: int) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, options))[0]:
                if ended[0] in self._statuses:
                    self._statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])


class _Process(NamedTuple):
    group: int
    cpu: float
    memory: int
    threads: int
    is_runnable: bool


def _processes_in(groups: dict[int, Any]) -> Iterator[_Process]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, IndexError, ValueError):  # It has just gone.
            if int((whole := _status(pid))[2]) in groups:
                # By thread, since the first may sleep or have ended while the others work.
                threads = [_status(f"{pid}/task/{each}") for each in os.listdir(f"/proc/{pid}/task")]  # noqa: PTH208
                yield _Process(
                    group=int(whole[2]),
                    cpu=sum(map(int, whole[11:15])) / os.sysconf("SC_CLK_TCK"),
                    memory=max(int(each[21]) for each in threads) * resource.getpagesize(),
                    threads=len(threads),
                    is_runnable=any(each[0] in b"RD" for each in threads),
                )


def _status(name: str) -> list[bytes]:
    """The fields of proc_pid_stat(5), from the state on."""
    with open(f"/proc/{name}/stat", "rb", buffering=0) as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()


def _size_of_files() -> int:
    return sum(
        (each.f_blocks - each.f_bfree) * each.f_frsize + (each.f_files - each.f_ffree) * _BYTES_OF_AN_INODE
        for each in map(os.statvfs, _WRITABLE)
    )


def _cpu_of_reaped() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _null() -> int:
    return os.open(os.devnull, os.O_RDWR)


def _prctl(option: int, *values: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (*values, 0, 0, 0)[:4])):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
