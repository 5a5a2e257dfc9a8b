import asyncio
from contextlib import closing

import pytest

from rl.core.errors import UserError
from rl.orchestrator.rewards.functions import Attempt
from tests.support.tables import grade, open_rubric, table_cache, write_grader  # noqa: F401
from tests.support.tasks import qa_table, task_of

ATTEMPTS = [
    Attempt("Sum?", text, answer="12", info={"bonus": 5}, completion_ids=ids, columns={"gold": "12"}, step=7)
    for text, ids in [("", [2]), ("12", [8, 9, 2])]
]


def scores(folder, source):
    with open_rubric(write_grader(folder, source), workers=1) as rubric:
        rubric.check_arguments(["gold"])
        return asyncio.run(rubric.score(ATTEMPTS))


@pytest.mark.parametrize(
    ("parameters", "result", "rewards"),
    [
        ("completion_ids, **kwargs", "[len(each) for each in completion_ids]", [1, 3]),
        ("completion_ids, **kwargs", "len(completion_ids)", [1, 3]),
        ("completions, trainer_state, **kwargs", "[trainer_state.global_step] * len(completions)", [7, 7]),
        ("completions, gold, **kwargs", "[c[0]['content'] == g for c, g in zip(completions, gold)]", [0, 1]),
        ("prompts, **kwargs", "[len(prompt[-1].get('content')) for prompt in prompts]", [4, 4]),
        (
            "completions",
            "[isinstance(c, str) and c[1:] == '2' and c[0] + c[-1] == c for c in completions]",
            [0, 1],
        ),
        (
            "data_source, solution_str, ground_truth, extra_info=None",
            "(solution_str == ground_truth) + extra_info['bonus']",
            [5, 6],
        ),
        (
            "data_sources, solution_strs, ground_truths",
            "list(map(str.__eq__, solution_strs, ground_truths))",
            [0, 1],
        ),
    ],
)
def test_functions_written_for_trl_and_verl_run_unchanged(tmp_path, parameters, result, rewards):
    assert [each.reward for each in scores(tmp_path, f"def grade({parameters}): return {result}")] == rewards


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("def grade(completions, trainer_state): trainer_state.max_steps", "Write the value of max_steps"),
        ("def grade(**kwargs): return kwargs['completions']", "add completions to its parameters"),
    ],
)
def test_one_that_cannot_run_is_told_what_to_change(tmp_path, source, advice):
    assert advice in str(scores(tmp_path, source)[0])


def test_score_is_the_reward_of_a_verl_function_and_its_remarks_are_left_out(tmp_path, caplog):
    score, _ = scores(tmp_path, "def grade(solution_str): return {'score': 1, 'acc': True, 'pred': 'x'}")
    assert (score.reward, score.parts) == (1, {"grade": 1, "grade/acc": 1})
    assert not caplog.text


def test_the_first_sum_of_named_scores_gets_a_notice(tmp_path, caplog):
    found = scores(tmp_path, "def grade(completion): return {'score': 1, 'acc': 1}")
    assert [each.reward for each in found] == [2, 2]
    assert caplog.text.count("grade returned the scores 'score', 'acc', and their sum is the reward") == 1


def test_a_reward_that_would_overflow_is_a_failure_that_names_its_grader(tmp_path):
    function = write_grader(tmp_path, "def grade(completion): return eval(completion)")
    with open_rubric({"type": "function", "function": function, "weight": 1e300}, workers=1) as rubric:
        failures = grade(rubric, "1e308", "-1e308", "dict(a=1e308, b=1e308)", "10**400", "1e20")
    assert all(failure.startswith("The reward grade") for failure in failures)


@pytest.mark.parametrize(
    ("reward", "answer", "advice"),
    [
        ("number", "(4,-9)", "--reward math"),
        ("number", "2:5", "--reward math"),
        ("number", r"\frac{x}{2}", "--reward math"),
        ("math", r"\frac{1}{2", "unmatched brace"),
        ("math", "The claim follows from the lemma by induction.", "use a judge"),
    ],
)
def test_a_reference_that_would_be_misread_is_refused_by_row(tmp_path, reward, answer, advice):
    table = qa_table(
        tmp_path / "a.jsonl", [{"prompt": "Well?", "answer": each} for each in ("1", "2.5", answer)]
    )
    table["args"]["reward"] = reward
    with pytest.raises(
        UserError, match=f"a.jsonl, data row 3: the reward {reward} cannot grade it.*{advice}"
    ):
        task_of(table)
    table["args"]["reward"] = "exact"
    with closing(task_of(table)) as task:
        assert len(task.train) == 3
