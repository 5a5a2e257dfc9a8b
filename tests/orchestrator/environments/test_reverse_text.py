import pytest

import rl
from rl.core.errors import UserError
from rl.orchestrator.environments.reverse_text import NOUNS
from tests.support.episodes import play, scripted, whole_text
from tests.support.tasks import problems_of, task_of


def prompts(problem_set):
    return [problem.prompt for problem in problems_of(problem_set)]


def test_generated_problems_are_raw_distinct_and_apart_from_the_held_out():
    task = task_of({})
    texts = prompts(task.train) + prompts(task.held_out)
    assert len(set(texts)) == len(texts) == 1024 + 64
    assert {len(text.split()) for text in texts} == {2, 3, 4}
    assert {word for text in texts for word in text.split()} == set(NOUNS)
    assert len(set(NOUNS)) == 40
    assert texts[0] == "cat cup boat"


@pytest.mark.parametrize(
    ("args", "row", "said", "reward"),
    [
        ({}, {"prompt": "cat dog"}, " Dog cat\n", 1.0),
        ({}, {"prompt": "cat dog"}, "dog", 0.6),
        ({}, {"prompt": "cat dog"}, "", 0.0),
        ({}, {"prompt": "cat dog", "answer": "mine"}, "mine", 1.0),
        ({"unit": "characters"}, {"prompt": "cat dog"}, "god tac", 1.0),
    ],
)
def test_the_reward_is_similarity_to_the_reversed_text(args, row, said, reward):
    environment, model = rl.load_environment("reverse-text", **args), scripted(said)
    (rollout,) = play(environment, model, problem=environment.problem("p", row))
    assert rollout.reward == pytest.approx(reward)
    assert rollout.prompt == "cat dog"
    assert whole_text(model, rollout.traces[0]).count("in reverse order: cat dog") == 1


def test_a_later_stage_on_some_of_the_problems_is_evaluated_on_the_same_ones(tmp_path):
    first = task_of({})
    first.train.dataset.select(range(0, 100, 7)).save_to_disk(tmp_path / "kept")
    second = task_of({"args": {"dataset_name": str(tmp_path / "kept")}})
    assert len(second.train) == 15
    assert problems_of(second.held_out) == problems_of(first.held_out)


def test_a_held_out_text_that_the_dataset_trains_on_is_no_longer_held_out(tmp_path):
    leaked, *rest = prompts(task_of({}).held_out)
    (tmp_path / "texts.csv").write_text(f"prompt\n{leaked}\n")
    assert prompts(task_of({"args": {"dataset_name": str(tmp_path / "texts.csv")}}).held_out) == rest


def test_other_texts_are_not_evaluated_on_generated_nouns(tmp_path):
    (tmp_path / "texts.csv").write_text("prompt\nto be or not to be\n")
    assert task_of({"args": {"dataset_name": str(tmp_path / "texts.csv")}}).held_out is None
    (tmp_path / "test.csv").write_text("prompt\nthat is the question\n")
    args = {"dataset_name": str(tmp_path / "texts.csv"), "eval_dataset_name": str(tmp_path / "test.csv")}
    assert prompts(task_of({"args": args}).held_out) == ["that is the question"]


def test_a_split_without_a_dataset_is_refused():
    with pytest.raises(UserError, match="no dataset_name"):
        task_of({"args": {"dataset_split": "train"}})
