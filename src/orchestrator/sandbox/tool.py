"""The sandbox as a tool for environments."""

import os
import threading
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from ...core.errors import UserError
from .config import Limits
from .sandbox import Outcome, Sandbox

_STOPPED = {
    "time": "it ran for more than {0.timeout:g} s",
    "memory": "it used more than {0.memory_mb} MB of memory",
    "processes": "it had more than {0.processes} processes and threads",
    "output": "it printed more than {0.output_mb} MB",
}
_INEXACT = "the Python tool's programs may print something else another time, or meet a limit"
# Hundreds of episodes may call at once, and each program may take all of its memory.
_slots = threading.BoundedSemaphore(len(os.sched_getaffinity(0)))


def python_tool(*, max_characters: int = 4000, **limits: Any) -> Callable[[str], str]:
    """A tool called `python`, which runs the model's code in the sandbox of the code reward.

    `limits` are that reward's: `timeout`, `memory_mb`, `processes`, `output_mb` and `sandbox`.
    The model is shown the start and the end of what its code prints, `max_characters` in all.
    """
    try:
        sandbox = Sandbox(Limits(**limits), 'pass sandbox="none" to rl.python_tool')
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"rl.python_tool: {fault['loc'][0]}: {fault['msg']}.") from None
    if max_characters < 2:
        raise UserError(f"rl.python_tool: max_characters must be 2 or more, not {max_characters}.")

    def python(code: str) -> str:
        """Run a Python program and return what it prints. Each call starts afresh, with no network."""
        return _describe(_run(sandbox, code), sandbox.limits, max_characters)

    python.inexact_reason = _INEXACT  # type: ignore[attr-defined]
    return python


def _run(sandbox: Sandbox, code: str) -> Outcome:
    with _slots, sandbox.session() as session:
        return session.run(code, as_console=True)


def _describe(outcome: Outcome, limits: Limits, max_characters: int) -> str:
    if outcome.ending != "exited":
        # Without its output, since timing decides how far it came.
        return f"The program was stopped, because {_STOPPED[outcome.ending].format(limits)}."
    text, half = outcome.output.rstrip(), max_characters // 2
    if len(text) > max_characters:
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters are left out]\n{text[-half:]}"
    if outcome.status < 0:
        return f"{text}\nThe program was killed by signal {-outcome.status}.".lstrip()
    return text or f"The program printed nothing, and exited with status {outcome.status}."
