import subprocess
import sys

import pytest

from tests.support.tables import grade, open_rubric

pytest.importorskip("math_verify")


@pytest.fixture(scope="module")
def rubric():
    with open_rubric("math", workers=1) as rubric:
        yield rubric


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{2}", r"So it is $\boxed{0.5}$.", r"\boxed{2}"),
        (0.75, "The answer is 3/4", "The answer is 4/3"),
        ("x^2+1", "1 + x^2", "1"),
        (r"2\sqrt{2}", r"\boxed{\sqrt{8}}", "2"),
        ("9 * 2 = 18\n#### 18", "She makes 18 dollars.", ""),
        ("-5.5", "The answer is 2.5-2^3", "The answer is 2^3-2.5"),
    ],
)
def test_equal_expressions_score_one(rubric, answer, right, wrong):
    assert grade(rubric, right, wrong, answer=answer) == [1, 0]


def test_code_in_a_completion_is_not_run(rubric, tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    assert grade(rubric, code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", answer="77777") == [
        0,
        0,
        0,
    ]
    assert not (tmp_path / "ran").exists()


def test_text_that_reaches_sympy_is_not_run_either(tmp_path):
    script = """
import contextlib, math_verify, sympy
from rl.orchestrator.rewards.symbolic import forbid_eval
sympy.sympify("open('before', 'w').close()")
forbid_eval()
for parse in (sympy.sympify, math_verify.parser.parse_expr_cached, sympy.parse_expr):
    with contextlib.suppress(Exception):
        parse("open('after', 'w').close()")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    assert [path.name for path in tmp_path.iterdir()] == ["before"]
