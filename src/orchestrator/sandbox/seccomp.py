"""The system calls that a program may not make, as a filter for the kernel."""

import errno
import platform
import struct
from typing import NamedTuple

from ...core.errors import UserError


class _Numbers(NamedTuple):
    x86_64: int
    aarch64: int


_ARCHITECTURE = _Numbers(0xC000003E, 0xC00000B7)
_CLONE, _CLONE3, _PRLIMIT = _Numbers(56, 220), _Numbers(435, 435), _Numbers(302, 261)
_REFUSED = {
    # Not every kind of socket is confined to a network namespace.
    "socket": _Numbers(41, 198),
    # A program stays in the process group that is measured and killed.
    "setsid": _Numbers(112, 157),
    "setpgid": _Numbers(109, 154),
    # In a namespace of its own, it could mount more memory.
    "unshare": _Numbers(272, 97),
    "setns": _Numbers(308, 268),
    # Memory that no process is charged for.
    "memfd_create": _Numbers(319, 279),
    "memfd_secret": _Numbers(447, 447),
    "shmget": _Numbers(29, 194),
    "msgget": _Numbers(68, 186),
    "semget": _Numbers(64, 190),
    # The user's keyring is inherited.
    "add_key": _Numbers(248, 217),
    "request_key": _Numbers(249, 218),
    "keyctl": _Numbers(250, 219),
    # Reading the tests' process, or starving the supervisor.
    "ptrace": _Numbers(101, 117),
    "process_vm_readv": _Numbers(310, 270),
    "process_vm_writev": _Numbers(311, 271),
    "setpriority": _Numbers(141, 140),
    "sched_setscheduler": _Numbers(144, 119),
    "sched_setattr": _Numbers(314, 274),
    # Large parts of the kernel that no solution needs.
    "bpf": _Numbers(321, 280),
    "io_uring_setup": _Numbers(425, 425),
    "perf_event_open": _Numbers(298, 241),
    "userfaultfd": _Numbers(323, 282),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X32_CALLS, _CLONE_NEWUSER = 0x40000000, 0x10000000


def system_call_filter() -> bytes:
    if (machine := platform.machine()) not in _Numbers._fields:
        raise UserError(f"it runs on {' and '.join(_Numbers._fields)}, and this is {machine}")

    def step(code: int, value: int | _Numbers, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        number = value if isinstance(value, int) else getattr(value, machine)
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, number)

    allow, refuse = step(_RETURN, _ALLOW), step(_RETURN, _FAIL | errno.EPERM)
    steps = [step(_LOAD, _ARCHITECTURE_AT), step(_IF_EQUAL, _ARCHITECTURE, 1), refuse]
    steps += [step(_LOAD, _NUMBER_AT), step(_IF_AT_LEAST, _X32_CALLS, 0, 1), refuse]
    for numbers in _REFUSED.values():
        steps += [step(_IF_EQUAL, numbers, 0, 1), refuse]
    # A filter cannot read clone3's flags. On this error, libc uses clone instead.
    steps += [step(_IF_EQUAL, _CLONE3, 0, 1), step(_RETURN, _FAIL | errno.ENOSYS)]
    argument = step(_LOAD, _FIRST_ARGUMENT_AT)
    steps += [step(_IF_EQUAL, _CLONE, 0, 4), argument, step(_IF_ANY_BIT, _CLONE_NEWUSER, 0, 1), refuse, allow]
    # Its own limits, which it can only lower, and no other process's.
    steps += [step(_IF_EQUAL, _PRLIMIT, 0, 3), argument, step(_IF_EQUAL, 0, 1), refuse]
    return b"".join([*steps, allow])
