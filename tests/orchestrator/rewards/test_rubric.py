import asyncio

import pytest

from rl.core.errors import UserError
from rl.orchestrator.rewards.answers import exact, similarity
from rl.orchestrator.rewards.functions import Attempt
from tests.support.tables import grade, open_rubric, reasons, write_grader


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (" 007\n", "007", 1),
        ("7", "007", 0),
        ("7", 7, 1),
        ("paris", "Paris", 0),
        ("<think>Rome?</think> Paris", "Paris", 1),
        ("cafe\u0301", "caf\xe9", 1),
        ("NYC", ["New York", "NYC"], 1),
    ],
)
def test_exact_ignores_only_what_cannot_be_seen(completion, answer, reward):
    assert exact(completion, answer) == reward


def test_similarity_holds_for_long_texts():
    assert similarity("x" + "ab " * 100 + "c", "ab " * 100 + "c") == pytest.approx(602 / 603)


def test_a_pattern_must_occur_and_its_group_must_be_the_answer():
    with open_rubric([{"type": "regex", "pattern": "^Sure", "weight": 0.25}, r"regex:\(([A-D])\)"]) as rubric:
        assert grade(rubric, "Sure: (B)", "(B), no, (C)", "Sure", answer="B") == [1.25, 0, 0.25]


def test_rewards_are_weighed_and_each_is_logged(tmp_path):
    grader = write_grader(
        tmp_path, "def grade(completion): return {'short': True, 'length': len(completion)}"
    )
    with open_rubric(
        ["number", {"type": "number", "weight": 0}, {"type": "function", "function": grader, "weight": -0.5}]
    ) as rubric:
        (score,) = asyncio.run(rubric.score([Attempt("Why?", "42", answer=42)]))
    assert score.reward == -0.5
    assert score.parts == {"number": 1, "number_2": 1, "grade": 3, "grade/short": 1, "grade/length": 2}


def test_only_a_finite_number_is_a_reward(tmp_path):
    grader = write_grader(
        tmp_path,
        """
        import numpy
        RESULTS = [numpy.float32(1), 0, None, float("nan"), float("inf"), "1", {"reward": None}, {}, [1]]
        def grade(completion): return RESULTS[int(completion)]
        """,
    )
    with open_rubric(grader, workers=1) as rubric:
        one, zero, *failures = grade(rubric, *map(str, range(9)))
    assert (one, zero) == (1, 0)
    assert all("not a finite number" in failure for failure in failures)


def test_a_batched_function_must_score_every_completion(tmp_path):
    grader = write_grader(tmp_path, "def grade(completions, **kwargs): return [None]")
    with open_rubric(grader) as rubric:
        assert all("must return a list of 2" in failure for failure in grade(rubric, "a", "b"))
        assert grade(rubric, "a") == ["Every reward that has a weight returned None."]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def grader(): ...", "defines no 'grade'. Did you mean grader"),
        ("\nimport nothing_like_it", r"ModuleNotFoundError.*grader\.py, line 2"),
        ("grade = 3", "is not a function"),
        ("import os; os._exit(3)", r"crashed as it loaded: it exited with status 3"),
    ],
)
def test_a_function_that_cannot_load_is_refused_at_the_start(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        open_rubric(write_grader(tmp_path, source))


def test_a_misspelled_built_in_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean number"):
        open_rubric("nubmer")


def test_each_graders_reason_is_kept_under_its_name(tmp_path):
    source = "def grade(completion): return {'reward': 0, 'reason': 'Rude.', 'pred': completion[:2]}"
    with open_rubric(["number", write_grader(tmp_path, source)]) as rubric:
        assert reasons(rubric, "So 1/4", "No", "17", answer=17) == [
            "number: The final number is 0.25.\ngrade: Rude.\npred: So",
            "number: No final number was found.\ngrade: Rude.\npred: No",
            "grade: Rude.\npred: 17",
        ]
