import asyncio
import json

import pytest

from rl.core.errors import UserError
from rl.core.records import Origin
from rl.orchestrator.config import EvalConfig
from rl.orchestrator.evaluation import Evaluator
from rl.orchestrator.rollouts.sampler import RolloutSampler
from tests.support.episodes import ScriptedModel, chat_tokenizer
from tests.support.tasks import qa_table, task_of


def reverses_words(prompt, seed):
    text = prompt.partition("order: ")[2].partition("<|end|>")[0]
    return " ".join(text.split()[::-1])


def evaluator_of(task, seed=0, **config):
    model = ScriptedModel(chat_tokenizer(), reverses_words)
    sampler = RolloutSampler(task, model, model.tokenizer, seq_len=200, timeout=60)
    return Evaluator(EvalConfig(**config), task, sampler, seed=seed, max_tokens=50), model


def test_each_environment_gets_its_own_figures_and_every_sample_is_saved(tmp_path):
    task = task_of({"name": "words"}, {"name": "letters", "args": {"unit": "characters"}})
    evaluator, _ = evaluator_of(task, num_examples=5, rollouts_per_example=2)
    evaluation = asyncio.run(
        evaluator.evaluate(Origin(policy_version=4), tmp_path / "evals" / "samples.jsonl")
    )
    metrics = evaluation.metrics
    assert metrics["eval/env/words/reward/mean"] == metrics["eval/env/words/pass@2"] == 1
    assert metrics["eval/env/letters/pass@2"] == 0
    assert evaluation.reward == pytest.approx((1 + metrics["eval/env/letters/reward/mean"]) / 2)
    assert metrics["eval/reward/ci_low"] < evaluation.reward < metrics["eval/reward/ci_high"]
    assert "words: reward 1.000 (95% CI 0.566 to 1.000) on 5 problems" in evaluation.summary()
    rows = [json.loads(line) for line in (tmp_path / "evals" / "samples.jsonl").read_text().splitlines()]
    assert [row["environment"] for row in rows] == ["words"] * 10 + ["letters"] * 10
    assert (rows[0]["completion"], rows[0]["policy_version"]) == (rows[0]["answer"], 4)


@pytest.mark.parametrize(
    ("reward", "end"),
    [(["exact", "similarity"], "; parts: exact 0.000, similarity 0.800"), ("exact", "@1 0.000")],
)
def test_the_line_gives_the_parts_of_a_reward_that_has_several(tmp_path, reward, end):
    rows = [{"prompt": f"{number} order: b a", "answer": "ab"} for number in range(20)]
    table = qa_table(tmp_path / "a.jsonl", rows)
    table["args"]["reward"] = reward
    task = task_of(table, holdout=0.5)
    assert asyncio.run(evaluator_of(task)[0].evaluate(Origin())).summary().endswith(end)


def test_every_step_is_evaluated_on_the_same_problems_with_the_same_seeds():
    def requests(seed, version):
        evaluator, model = evaluator_of(
            task_of({}), seed, num_examples=6, rollouts_per_example=2, max_tokens=9
        )
        asyncio.run(evaluator.evaluate(Origin(policy_version=version)))
        assert {call["max_tokens"] for call in model.calls} == {9}
        return {call["seed"]: call["prompt_ids"] for call in model.calls}

    first, other_seed = requests(0, 0), requests(1, 0)
    assert len(first) == 12 and first == requests(0, 5)
    assert set(first.values()) == set(other_seed.values()) and not set(first) & set(other_seed)


def test_evaluating_with_nothing_held_out_names_the_flag(tmp_path):
    with pytest.raises(UserError, match=r"eval\.holdout"):
        evaluator_of(task_of(qa_table(tmp_path / "a.jsonl", [{"prompt": "a", "answer": "b"}])))
