"""From users' files to the tokens that SFT and ILQL train on."""

import asyncio
import json
from pathlib import Path

import pytest

from rl.core.errors import UserError
from rl.core.records import Origin
from rl.data.problems import Catalog
from rl.model.tokenizer import ChatTokenizer
from rl.orchestrator.batches.offline import OfflineSource
from rl.orchestrator.config import OrchestratorConfig
from rl.orchestrator.environments.task import load_task
from tests.support.runs import LETTERS

LIST_GAME = str(Path(__file__).parents[3] / "examples" / "list_game.py")


@pytest.fixture
def read(tiny_model, tmp_path):
    """Each example's text, with its trainable tokens in brackets."""
    tokenizer = ChatTokenizer.load(tiny_model)

    def show(trace):
        text, inside = "", False
        for token, trainable in zip(trace.token_ids, trace.trainable, strict=True):
            text += "]["[trainable] * (trainable != inside) + tokenizer.decode([token], False)
            inside = trainable
        return text + "]"

    def read(rows=None, *, name="samples.jsonl", uses_rewards=False, min_reward=None, **keys):
        if rows is not None:
            lines = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
            (tmp_path / name).write_text(lines)
            keys["offline"] = {"data": str(tmp_path / name), "min_reward": min_reward}
        config = OrchestratorConfig.model_validate({"batch_size": 6, **keys})
        source = OfflineSource(config, uses_rewards=uses_rewards, seed=0)
        asyncio.run(source.fill(load_task(config.environment, holdout=None), tokenizer))
        asyncio.run(source.sample_batch(1, Origin()))
        return sorted({show(entry.rollout.traces[0]) for entry in source.take().entries})

    return read


def chat(prompt, answer):
    return f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n[{answer}]"


def test_an_environments_answer_follows_its_instruction_and_ends_the_turn(read, tmp_path):
    (tmp_path / "words.jsonl").write_text('{"prompt": "a b"}')
    environment = {"id": "reverse-text", "args": {"dataset_name": str(tmp_path / "words.jsonl")}}
    assert read(environment=environment) == [chat("Write these words in reverse order: a b", "b a<|end|>")]


def test_a_tables_prompt_is_used_as_written_and_a_cut_off_answer_gets_no_end(read):
    rows = "Prompt,Completion,finish_reason\nx,007,stop\ny,go on,length\n"
    assert read(rows, name="samples.csv") == [chat("x", "007<|end|>"), chat("y", "go on")]


def test_what_cannot_be_trained_is_left_out_and_counted(read, caplog):
    rows = [
        {"prompt": "kept", "completion": "a", "reward": 1},
        {"prompt": "poor", "completion": "a", "reward": 0},
        {"prompt": "unscored", "completion": "a", "reward": None},
        {"prompt": "long", "completion": "a" * 30, "reward": 1},
        {"problem_id": "held0", "prompt": "held 0", "completion": "a", "reward": 1},
    ]
    assert read(rows, min_reward=0.5, seq_len=40, environment={"id": LETTERS}) == [chat("kept", "a<|end|>")]
    assert "1 below min_reward, 1 without a reward, 1 longer than seq_len, 1 held out" in caplog.text


def test_only_the_models_turns_of_a_logged_episode_are_trained(read):
    environment = {"id": LIST_GAME}
    problem = Catalog(load_task(OrchestratorConfig(environment=environment).environment, holdout=None).train)
    first = problem.problem(0)
    row = {
        "problem_id": first.id,
        "prompt": first.prompt,
        "completion": "a\n[user] b\n[assistant] c",
        "reward": 1,
    }
    (text,) = read([row], name="step_1.jsonl", environment=environment)
    assert text.endswith(f"assistant\n[a<|end|>]\n{chat('b', 'c<|end|>')}")


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([{"prompt": "a", "reward": 1}], "row 1: there is no completion column"),
        ([{"prompt": "a", "completion": "b"}], "row 1: there is no reward column"),
        ([{"prompt": "a", "completion": "b", "reward": "good"}], "not a number"),
        ([{"prompt": "a", "completion": ["b"], "reward": 1}], "neither text nor messages"),
        ([{"prompt": "a", "completion": "b", "reward": 1}] * 2, "nothing to prefer"),
        ([{"prompt": "a", "completion": "b", "reward": None}], "no example to train on"),
    ],
)
def test_samples_that_ilql_cannot_use_are_refused_with_the_reason(read, rows, reason):
    with pytest.raises(UserError, match=reason):
        read(rows, uses_rewards=True)
