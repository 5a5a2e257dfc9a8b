import asyncio
from contextlib import closing
from pathlib import Path

import pytest
import tomli

from rl.core.errors import UserError
from rl.core.records import Problem
from rl.orchestrator.environments.base import Episode
from rl.orchestrator.environments.config import QAArgs, QAConfig, ReverseTextConfig
from rl.orchestrator.environments.qa import QAEnvironment
from rl.orchestrator.environments.task import inexact_grading
from rl.orchestrator.environments.trial import RewardTester
from tests.support.episodes import play, scripted
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401

ROW = {"question": "Why?", "answer": "007", "info": {"a": [0.3]}, "level": 2}


def open_environment(tmp_path, **args):
    return closing(QAEnvironment(QAArgs(dataset_name=write_jsonl(tmp_path / "a.jsonl", [ROW]), **args)))


def test_a_function_gets_the_keywords_and_columns_that_it_names(tmp_path):
    grader = write_grader(
        tmp_path,
        """
        def grade(prompt, completion, messages, answer, info, *, level, unknown=3):
            assert (prompt, completion, answer, info) == ("Why?", "So.", "007", {"a": [0.3]})
            assert [message["role"] for message in messages] == ["system", "user"]
            return level * unknown
        """,
    )
    with open_environment(tmp_path, reward=grader, system_prompt="Be brief.") as environment:
        problem = environment.problem("1", environment.dataset()[0])
        episode = Episode(problem, environment.messages(problem), completion="So.")
        assert asyncio.run(environment.score(episode)).reward == 6
        assert not environment.scores_groups


def test_a_trl_function_sees_the_whole_group_in_trls_form(tmp_path):
    grader = write_grader(
        tmp_path,
        """
        def grade(prompts, completions, level, log_metric, **kwargs):
            log_metric("calls", 1)
            assert kwargs["answer"] == ["007"] * 3 and prompts[0][0]["content"] == "Why?"
            texts = [completion[0]["content"] for completion in completions]
            return [texts.count(text) * each if text != "007" else None for text, each in zip(texts, level)]
        """,
    )
    with open_environment(tmp_path, reward=[grader, "exact"]) as environment:
        problem = environment.problem("1", {**ROW, "question": [{"role": "user", "content": "Why?"}]})
        episodes = [Episode(problem, completion=text) for text in ("a", "a", "007")]
        assert environment.scores_groups
        assert [score.reward for score in asyncio.run(environment.score_group(episodes))] == [4, 4, 1]


def test_a_keyword_that_nothing_can_give_is_refused_before_any_work(tmp_path):
    grader = write_grader(tmp_path, "def grade(completion, anwser): ...")
    with (
        open_environment(tmp_path, reward=grader) as environment,
        pytest.raises(UserError, match="mean answer"),
    ):
        environment.dataset()


def test_a_prompts_own_system_message_wins(tmp_path):
    chat = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Why?"}]
    with open_environment(tmp_path, system_prompt="Be brief.") as environment:
        assert environment.messages(Problem("1", chat)) == chat


def test_evaluation_can_have_a_split_of_its_own(tmp_path):
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", [{**ROW, "question": split}])
    environment = QAEnvironment(QAArgs(dataset_name=str(tmp_path), eval_split="test"))
    assert (environment.dataset()[0]["question"], environment.eval_dataset()[0]["question"]) == (
        "train",
        "test",
    )


@pytest.mark.parametrize("again", [False, True])
def test_evaluation_can_have_a_subset_of_its_own(tmp_path, again):
    for subset in ("easy", "hard"):
        (tmp_path / subset).mkdir()
        write_jsonl(tmp_path / subset / "train.jsonl", [{**ROW, "question": subset}])
    named = {"dataset_name": str(tmp_path), "eval_dataset_name": str(tmp_path) if again else None}
    environment = QAEnvironment(QAArgs(**named, dataset_subset="easy", eval_subset="hard"))
    assert environment.eval_dataset()[0]["question"] == "hard"


def test_the_wrong_answer_of_a_trial_does_not_end_in_the_right_number(tmp_path):
    answers = ["5 * 8\n#### 40", "33 + 7\n#### 40", "#### 3"]
    with open_environment(tmp_path, reward="number") as environment:
        problems = [Problem(each, "Why?", each) for each in answers]
        trials = asyncio.run(RewardTester(environment, ["number"]).try_all(problems))
    assert [trial.rewards["wrong"] for trial in trials] == [0, 0, 0]


def test_only_functions_count_as_the_users_code_and_arguments_survive_a_dump():
    args = QAArgs(
        dataset_name="a.csv",
        reward=["math", "a.py:f", '{"type": "function", "function": "b:g"}', "regex:a:b"],
    )
    assert args.user_code() == ["a.py:f", "b:g"]
    assert QAArgs(**args.model_dump()) == args


@pytest.mark.parametrize("name", ["csv_task", "custom_reward"])
def test_the_examples_prefer_their_reference_answers(name, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    args = tomli.loads(Path(f"configs/{name}/orch.toml").read_text())["environment"]["args"]
    with closing(QAEnvironment(QAArgs(**args))) as environment:
        problems = [environment.problem(str(number), row) for number, row in enumerate(environment.dataset())]
        types = [reward.type for reward in QAArgs(**args).reward]
        trials = asyncio.run(RewardTester(environment, types).try_all(problems))
    assert len(trials) > 20
    assert all(trial.rewards["reference"] >= 1 and not trial.doubts for trial in trials)


@pytest.mark.parametrize("takes", ["completion", "completions"])
def test_a_graders_timeout_is_told_apart_from_its_other_failures(tmp_path, takes):
    source = f"import time\ndef grade({takes}): time.sleep(100 if 'hang' in {takes} else 1 / 0)"
    with open_environment(tmp_path, reward=write_grader(tmp_path, source), reward_timeout=1) as environment:
        kinds = [play(environment, scripted(turn))[0].error.kind for turn in ("raise", "hang")]
    assert kinds == ["reward_error", "timeout"]


def test_a_judge_is_found_among_a_runs_rewards():
    judge = {"type": "judge", "base_url": "http://127.0.0.1:1/v1", "model": "m", "weight": 0}
    plain, judged = (QAConfig(args={"dataset_name": "a.csv", "reward": r}) for r in ("math", ["math", judge]))
    assert inexact_grading(judged) and inexact_grading([ReverseTextConfig(), plain, judged])
    assert not inexact_grading(plain) and not inexact_grading([ReverseTextConfig(), plain])


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_raw_prompt_reaches_the_model_as_written(tmp_path, as_chat):
    text, model = "<|start|>user\nWhy?<|end|>\n<|start|>assistant\nI think ", scripted("007")
    with open_environment(tmp_path, raw_prompt=True) as environment:
        prompt = [{"role": "user", "content": text}] if as_chat else text
        (rollout,) = play(environment, model, problem=environment.problem("1", {**ROW, "question": prompt}))
    assert (model.calls[0]["prompt_ids"], rollout.reward) == (tuple(model.tokenizer.encode(text)), 1)


def test_a_raw_prompt_cannot_be_several_messages(tmp_path):
    chat = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Why?"}]
    with (
        open_environment(tmp_path, raw_prompt=True) as environment,
        pytest.raises(UserError, match="one text"),
    ):
        environment.problem("1", {"prompt": chat})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"prompt_template": "{a}", "prompt_column": "a"}, "only one"),
        ({"raw_prompt": True, "system_prompt": "Hi"}, "no effect"),
        ({"answer_index_base": 0}, "needs a prompt_template"),
        *[
            ({"encoding": name}, "not an encoding")
            for name in ("klingon", "rot13", "punycode", "undefined", "")
        ],
        *[({"delimiter": text}, "one character") for text in ("", ";;", '"', "\n")],
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(args, message):
    with pytest.raises(ValueError, match=message):
        QAArgs(dataset_name="a.csv", **args)


def test_the_overrides_serve_the_training_and_the_evaluation_file(tmp_path):
    (tmp_path / "a.csv").write_bytes("q\tanswer\ncafé, thé\t1\n".encode("mac_roman"))
    names = dict.fromkeys(("dataset_name", "eval_dataset_name"), str(tmp_path / "a.csv"))
    args = QAArgs(**names, prompt_template="Say {q}", encoding="mac_roman", delimiter="tab")
    with closing(QAEnvironment(args)) as environment:
        for dataset in (environment.dataset(), environment.eval_dataset()):
            assert environment.problem("1", dataset[0]).prompt == "Say café, thé"
