"""How the sampler carries out a buffer's plan for a draw: help, and stopping early."""

import pytest

from rl import Environment
from rl.core.records import Help
from tests.support.episodes import (
    Chat,
    ScriptedModel,
    chat_tokenizer,
    play,
    scripted,
    trained_text,
    whole_text,
)
from tests.support.models import CHAT_TEMPLATE
from tests.support.templates import family_tokenizer

OPENING = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"


def test_help_opens_the_first_turn_only_and_is_graded_but_not_trained():
    model = scripted("X", "two")
    (rollout,) = play(Chat(2), model, help=Help("abcdefgh", 0.5), max_tokens=20)
    (trace,) = rollout.traces
    assert whole_text(model, trace).startswith(f"{OPENING}abcdX<|end|>\n<|start|>user\nagain")
    assert trained_text(model, trace) == "X<|end|>two<|end|>"
    assert trace.logprobs == tuple(-1.0 if trained else 0.0 for trained in trace.trainable)
    assert (rollout.messages[0]["content"], rollout.help_tokens) == ("abcdX", 4)
    assert [call["max_tokens"] for call in model.calls] == [16, 20]


@pytest.mark.parametrize(
    ("success", "limits", "given"),
    [
        ("abcdefghijklmnop", {"max_tokens": 8}, "abcdef"),
        ("abcdefghijklmnop", {"seq_len": len(chat_tokenizer().encode(OPENING)) + 8}, "abcdef"),
        ("abcd<|end|>efghijkl", {}, "abc"),
        ("abcd\nefghijkl", {"stop": ("\n",)}, "abc"),
        ("a", {}, ""),
    ],
)
def test_help_is_a_share_of_what_one_turn_could_hold(success, limits, given):
    (rollout,) = play(Chat(), scripted("X"), help=Help(success, 0.75), **limits)
    assert (rollout.completion, rollout.help_tokens, rollout.finish_reason) == (
        f"{given}X",
        len(given),
        "stop",
    )


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("qwen3", "<think>\nFirst one thing, and then another.\n</think>\n\nSeven<|im_end|>"),
        ("qwen3_5_think", "First one thing, and then another.\n</think>\n\nSeven<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>First one thing, and then another.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Seven<|return|>",
        ),
    ],
)
def test_a_thinking_model_goes_on_from_the_middle_of_its_own_thought(family, turn):
    class Reads(Environment):
        def score(self, episode):
            return float(
                (episode.reasoning, episode.content) == ("First one thing, and then another.", "Seven")
            )

    tokenizer = family_tokenizer(family)
    ids = list(tokenizer.encode(turn))
    (alone,) = play(Reads(), ScriptedModel(tokenizer, lambda prompt, seed: ids))
    model = ScriptedModel(tokenizer, lambda prompt, seed: ids[(len(ids) - 1) // 2 :])
    (helped,) = play(Reads(), model, help=Help(alone.completion, 0.5, is_sampled=True))
    assert (alone.reward, helped.reward, helped.completion) == (1, 1, alone.completion)
    assert helped.traces[0].token_ids == alone.traces[0].token_ids
    assert 0 < helped.help_tokens == alone.sampled_tokens - helped.sampled_tokens


@pytest.mark.parametrize("solution", ["aaaabbbb", "<think>aaaabbbb</think>ccccdddd"])
@pytest.mark.parametrize(
    ("family", "given"),
    [
        ("qwen3", "<think>\naaaa"),
        ("qwen3_5_think", "aaaa"),
        ("gptoss", "<|channel|>analysis<|message|>aaaa"),
        ("mistral_large_4", "[THINK]aaaa"),
        ("qwen3_5_nothink", None),
        ("qwen2_5", None),
    ],
)
def test_a_reference_solution_opens_the_thought_if_the_model_may_think(family, given, solution):
    model = ScriptedModel(family_tokenizer(family), lambda prompt, seed: [65])
    (rollout,) = play(Chat(), model, help=Help(solution, 0.5))
    ids = rollout.traces[0].token_ids[-1 - rollout.help_tokens : -1]
    assert model.tokenizer.decode(ids, skip_special_tokens=False) == (given or solution[-8:-4])


def test_a_template_that_refuses_answers_gets_the_solution_as_it_is():
    refusal = "{% if messages[-1].role == 'assistant' %}{{ raise_exception('No.') }}{% endif %}"
    (rollout,) = play(Chat(), scripted("X", template=refusal + CHAT_TEMPLATE), help=Help("abcd", 0.5))
    assert rollout.completion == "abX"


class Graded(Environment):
    def score(self, episode):
        return float(episode.completion)


def saying(texts):
    return ScriptedModel(chat_tokenizer(), lambda prompt, seed: texts[seed])


@pytest.mark.parametrize(
    ("texts", "sampled"),
    [("00001111", 4), ("11110000", 4), ("00010000", 8), ("000x0000", 8), ("11100", 3), ("00", 2)],
)
def test_a_group_stops_at_a_first_half_whose_rewards_are_all_there_and_equal(texts, sampled):
    model = saying(texts)
    rollouts = play(Graded(), model, count=len(texts), may_stop=True)
    assert len(model.calls) == sampled
    assert rollouts == play(Graded(), saying(texts), count=len(texts))[:sampled]


def test_a_reward_that_compares_rollouts_sees_the_whole_group():
    class Ranks(Environment):
        def score_group(self, episodes):
            ranked = sorted(episode.completion for episode in episodes)
            return [ranked.index(episode.completion) for episode in episodes]

    assert [each.reward for each in play(Ranks(), saying("ccab"), count=4, may_stop=True)] == [2, 2, 0, 1]
