import random
from fractions import Fraction

import pytest

from rl.orchestrator.rewards.numbers import final_number, number
from tests.support.replies import change_a_digit, wrapped

NOT_ONE_NUMBER = [
    "(4,-9)",
    "2:5",
    "x + 1",
    "3x",
    "1 + 2i",
    "[0, 5)",
    "4 or 5",
    r"\log 2",
    "x < 3",
    "5!",
    "2^8",
]
NOT_ONE_NUMBER += ["52_8", "5x - 7y + 4 = 0", "2ab+bc", "3R^2", "x**2", "2k"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("She has 3, then 16-3 = 13.", "13"),
        ("16-3", "3"),
        ("9 * 2 = 18\n#### 18\nI checked it 2 times.", "18"),
        ("#### Step 1\n#### 2. Add\nThat makes 40", "40"),
        ("#### 9 * 2 = 18 eggs in 2 days", "18"),
        ("#### -$1,200.50", "-1200.5"),
        (r"\boxed{7} no: \boxed{1{,}234} after 3 tries", "1234"),
        (r"\boxed{\$12,\!000}", "12000"),
        (r"\boxed{18 \text{ m}^2}", "18"),
        (r"\boxed{-\dfrac{3}{4}}", "-3/4"),
        (r"\boxed{2\frac{1}{2}}", "5/2"),
        (r"\boxed{90^\circ}", "90"),
        (r"3 \times 10^{5}", "300000"),
        ("<answer>1 000 000 km</answer> 2", "1000000"),
        ("It is **12kg** of CO2", "12"),
        ("5 m/s^2", "5"),
        ("25 cm²", "25"),
        ("1,00,000 rupees", "100000"),
        ("1,2,3", "3"),
        ("\u22124 °C", "-4"),
        ("答案是42", "42"),
        ("about .5", "1/2"),
        ("So...5", "5"),
        ("1 1/2 cups", "3/2"),
        ("50%", "50"),
        ("007", "7"),
        ("1e5", "100000"),
    ],
)
def test_the_final_number_is_found(text, value):
    assert final_number(text) == Fraction(value)


@pytest.mark.parametrize(
    "text",
    ["", "none", "1/0", r"4, so \boxed{12", r"\boxed{\sqrt{2}}", r"2\pi", "2^10", r"\frac{x}{2}", "9" * 5000],
    ids=range(9),
)
def test_what_is_not_a_plain_number_is_no_answer(text):
    assert final_number(text) is None


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("18.00", "So 9 * 2 = 18.\n#### 18", 1),
        ("0.3", 0.1 + 0.2, 1),
        ("0.33", "1/3", 0),
        ("10000000000001", 10**13, 0),
        ("0", 0, 1),
        ("-5", 5, 0),
        ("<think>It is 5", 5, 0),
        ("<think>5</think>No idea.", 5, 0),
        (r"\boxed{4, 5, 6}", "6", 0),
        (r"\boxed{5} or \boxed{6}", "6", 0),
        (r"\boxed{x + 6}", "6", 0),
        (r"\boxed{x = 6}", "6", 1),
        ("Answer: 3:6", "6", 0),
        ("The answer is 6. That took 2 steps.", "6", 1),
        ("Answer:\n9 - 7 = 2\n2 * 3 = 6", "6", 1),
        ("To find the answer: 1. Add them.\nThat makes 6.", "6", 1),
        ("The answer is 6, which is twice 3.", "6", 1),
        ("The answer is 6 - I am sure", "6", 1),
        ("2", [2, 8], 1),
        ("8", [2, 8], 1),
        ("5", [2, 8], 0),
    ],
)
def test_numbers_are_compared_by_value(completion, answer, reward):
    assert number(completion, answer) == reward


@pytest.mark.parametrize("answer", ["Paris", "12,5", "1.234,5", "0,125", None, *NOT_ONE_NUMBER])
def test_a_reference_that_is_no_clear_number_is_a_failure(answer):
    with pytest.raises(ValueError, match="reference answer"):
        number("5", answer)


def random_number(rng):
    whole = rng.randint(1, 10 ** rng.randint(1, 9))
    forms = [
        f"{whole}",
        f"{whole:,}",
        f"{whole % 1000}.{rng.randint(1, 999)}",
        f"0.{'0' * rng.randint(0, 12)}{rng.randint(1, 99)}",
        f"{whole % 50 + 1}/{rng.randint(2, 50)}",
        rf"\frac{{{whole % 50 + 1}}}{{{rng.randint(2, 50)}}}",
        f"{rng.randint(1, 9)}.{rng.randint(1, 9)}e{rng.randint(-30, 30)}",
    ]
    return rng.choice(forms)


def test_a_number_scores_one_in_any_wrapping_and_zero_with_another_digit_or_sign():
    rng = random.Random(0)
    for _ in range(200):
        size = random_number(rng)
        sign, other_sign = rng.sample(["", "-"], 2)
        for reply in wrapped(sign + size):
            assert number(reply, sign + size) == 1, reply
        for reply in wrapped(sign + change_a_digit(size, rng)) + wrapped(other_sign + size):
            assert number(reply, sign + size) == 0, (reply, sign + size)
