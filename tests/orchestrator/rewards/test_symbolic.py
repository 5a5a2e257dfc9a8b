import random
import subprocess
import sys

import pytest

from tests.support.replies import change_a_digit, wrapped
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
        ("12", "<think>six twice</think>\n<answer>12</answer>", "<think>12</think><answer>6</answer>"),
        (r"3\sqrt{5}", r"<answer>3\sqrt{5}</answer>", "<answer>3</answer>"),
        (r"3\sqrt{5}", "The root shrinks.\nAnswer: 3\\sqrt{5}", "Answer: 5"),
        ("3", "Answer: 3", "The root shrinks.\nAnswer: 3\\sqrt{7}"),
        ("9", r"I had \boxed{4}. With the tax it is \boxed{9}.", r"\boxed{9}, but no: \boxed{4}"),
        ("2.5e-6", r"\boxed{2.5 \times 10^{-6}}", r"\boxed{2.6 \times 10^{-6}}"),
        ("0.0000002", r"\boxed{2e-7}", r"\boxed{0.0000004}"),
        (r"\frac{1}{3}", r"\boxed{0.333333}", r"\boxed{0.33}"),
        ("Yes", r"\boxed{\text{yes}}", "Answer: no"),
        ("ab", r"\boxed{ba}", r"\boxed{a}"),
        ("B", "The answer is B.", "The answer is C."),
        (r"\text{east}", "Answer: East", "Answer: seat"),
    ],
)
def test_equal_expressions_score_one(rubric, answer, right, wrong):
    assert grade(rubric, right, wrong, answer=answer) == [1, 0]


FORMS = [
    "A",
    "0.000000A",
    "A.5e-B",
    r"\frac{A}{B}",
    r"A\sqrt{B}",
    r"\frac{A\pi}{B}",
    "Ax^2 + Bx",
    "A - Bi",
    "(A, -B)",
    r"\left[ A, \infty \right)",
    r"A^\circ",
    "y = Ax + B",
    r"\begin{pmatrix} A \\ B \end{pmatrix}",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_formula_scores_one_in_any_wrapping_and_zero_with_another_digit_sign_or_term(rubric, form):
    rng = random.Random(form)
    a, b = rng.randint(21, 69), rng.randint(3, 9)

    def filled(a):
        return form.replace("A", str(a)).replace("B", str(b))

    right = wrapped(filled(a))
    misses = [filled(change_a_digit(str(a), rng)), filled(f"{a} + 2")]
    misses.append("-" + filled(a) if form.startswith("0") else filled(-a))
    wrong = [reply for miss in misses for reply in rng.sample(wrapped(miss), 7)]
    rewards = dict(zip(right + wrong, grade(rubric, *right, *wrong, answer=filled(a)), strict=True))
    assert rewards == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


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
