"""The code reward: 1 if the program in a reply passes all of its row's tests."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.errors import UserError
from ..sandbox.config import Limits
from ..sandbox.inside.judge import BROKEN, PASSED
from ..sandbox.sandbox import Outcome, Sandbox, SandboxFailed, Session
from .answers import after_thinking
from .code_tests import Calls, Pair, read_tests

_OPT_OUT = """give --reward '{"type": "code", "sandbox": "none"}'"""
_PYTHON = ("python", "python3", "py", "py3")


class CodeGrader:
    def __init__(self, limits: Limits) -> None:
        self._sandbox = Sandbox(limits, _OPT_OUT)

    def grade(self, /, completion: str, prompt: Any, info: Any, answer: Any, **row: Any) -> dict[str, Any]:
        tests = read_tests(row | {"prompt": prompt}, info, answer)
        program = find_program(
            after_thinking(completion), tests.tests.names if isinstance(tests, Calls) else ()
        )
        if not program.strip():
            return {"reward": 0.0, "timed_out": 0.0, "reason": "The reply holds no program."}
        try:
            with self._sandbox.session() as session:
                run = _run_calls if isinstance(tests, Calls) else _run_pairs
                passed, last = run(session, program, tests)  # type: ignore[arg-type]
        except SandboxFailed as error:
            raise UserError(str(error)) from error
        # Not what it printed, which may differ from run to run.
        ending = "failed a test" if last.ending == "exited" else f"was stopped by the limit on {last.ending}"
        reason = "" if passed else f"The program {ending}."
        return {"reward": float(passed), "timed_out": float(last.ending == "time"), "reason": reason}


def _run_calls(session: Session, program: str, calls: Calls) -> tuple[bool, Outcome]:
    first = next((line for line in program.splitlines() if line.strip()), "")
    # An indented reply is the body of the function that the prompt ends in.
    parts = (f"{calls.stub}\n{program}",) if first[0].isspace() else (calls.stub, program)
    outcome = session.test(parts, calls.tests)
    if outcome.ending == "exited" and outcome.status == BROKEN:
        raise UserError(f"The problem's tests cannot judge a program: {outcome.output}.")
    return outcome.ending == "exited" and outcome.status == PASSED, outcome


def _run_pairs(session: Session, program: str, pairs: list[Pair]) -> tuple[bool, Outcome]:
    """The expected output never enters the sandbox."""
    for pair in pairs:
        outcome = session.run(program, pair.stdin if pair.stdin.endswith("\n") else f"{pair.stdin}\n")
        if outcome.ending != "exited" or outcome.status or _lines(outcome.output) != _lines(pair.stdout):
            return False, outcome
    return True, outcome


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def find_program(reply: str, names: Sequence[str]) -> str:
    """The last block of Python that defines one of `names`, since an example of its use often follows."""
    blocks = list(_blocks(reply.replace("\r\n", "\n")))
    if not blocks:
        return reply
    wanted = "|".join(names) or "(?!)"
    defines = re.compile(rf"^(?:(?:def|class) +(?:{wanted})\b|(?:{wanted}) *=)", re.MULTILINE)
    candidates = [(language, text) for language, text in reversed(blocks) if language in (*_PYTHON, "")]
    # Without a name to go by, an unmarked block is more likely the program's output.
    return max(
        candidates, key=lambda each: 2 if defines.search(each[1]) else bool(each[0]), default=("", "")
    )[1]


def _blocks(reply: str) -> Iterator[tuple[str, str]]:
    """Each fenced block's language and text. Models also put a fence at the end of a line."""
    lines = iter(reply.split("\n"))
    for line in lines:
        before, fence, after = line.partition("```")
        if not (fence and (opening := re.fullmatch(r"(`*) ?([\w+#-]*)\s*", after))):
            continue
        closing, indent, body = fence + opening[1], "" if before.strip() else before, []
        for inner in lines:
            body.append(inner.removeprefix(indent))
            if inner.rstrip().endswith(closing):
                body[-1] = body[-1].rstrip().rstrip("`")
                break
        yield opening[2].lower(), "\n".join(body).rstrip()
