import pytest

from tests.support.episodes import (
    Chat,
    ScriptedModel,
    chat_tokenizer,
    in_turn,
    play,
    scripted,
    trained_text,
    whole_text,
)
from tests.support.models import CHAT_TEMPLATE

OPENING = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"
AGAIN = "\n<|start|>user\nagain<|end|>\n<|start|>assistant\n"


def test_turns_form_one_trace_in_which_only_the_models_tokens_train():
    model = scripted("one", "two", "three")
    (rollout,) = play(Chat(3), model)
    (trace,) = rollout.traces
    assert whole_text(model, trace) == f"{OPENING}one<|end|>{AGAIN}two<|end|>{AGAIN}three<|end|>"
    assert trained_text(model, trace) == "one<|end|>two<|end|>three<|end|>"
    assert trace.logprobs == tuple(-1.0 if trained else 0.0 for trained in trace.trainable)
    assert rollout.completion == "one\n[user] again\n[assistant] two\n[user] again\n[assistant] three"
    assert len({call["seed"] for call in model.calls}) == 3


def test_an_unusual_split_of_a_word_is_kept_in_later_turns():
    tokenizer = chat_tokenizer(extra_tokens=["cat"])
    split = [*tokenizer.encode("ca"), *tokenizer.encode("t<|end|>")]
    assert len(split) > len(tokenizer.encode("cat<|end|>"))
    model = ScriptedModel(tokenizer, in_turn(split, "x"))
    (rollout,) = play(Chat(2), model)
    first, second = (call["prompt_ids"] for call in model.calls)
    assert second[: len(first) + len(split)] == (*first, *split)
    assert len(rollout.traces) == 1


def test_a_template_that_rewrites_earlier_turns_splits_where_the_prefix_breaks():
    forgetful = CHAT_TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")
    model = scripted("plain", "hmm</think>yes", "done", template=forgetful)
    (rollout,) = play(Chat(3), model)
    first, second = rollout.traces
    assert trained_text(model, first) == "plain<|end|>hmm</think>yes<|end|>"
    assert whole_text(model, second) == f"{OPENING}plain<|end|>{AGAIN}yes<|end|>{AGAIN}done<|end|>"
    assert trained_text(model, second) == "done<|end|>"


@pytest.mark.parametrize("turn", [" padded \n", "", " ", "left "])
def test_a_template_that_trims_turns_does_not_split(turn):
    model = scripted(turn, "two", template=CHAT_TEMPLATE.replace("message.content", "message.content | trim"))
    (trace,) = play(Chat(2), model)[0].traces
    assert whole_text(model, trace) == f"{OPENING}{turn}<|end|>{AGAIN}two<|end|>"


def test_any_end_token_ends_a_turn_once_even_on_the_limit():
    tokenizer = chat_tokenizer(extra_ends=["<|eot|>"])
    model = ScriptedModel(tokenizer, lambda prompt, seed: tokenizer.encode("ab<|eot|>"))
    (rollout,) = play(Chat(2), model, max_tokens=3)
    assert rollout.finish_reason == "stop"
    assert whole_text(model, rollout.traces[0]) == f"{OPENING}ab<|eot|>{AGAIN}ab<|eot|>"


def test_the_end_that_closes_a_cut_off_turn_is_not_trained():
    model = scripted("abcdef", "abcdef")
    (rollout,) = play(Chat(2), model, max_tokens=3)
    assert whole_text(model, rollout.traces[0]) == f"{OPENING}abc<|end|>{AGAIN}abc"
    assert trained_text(model, rollout.traces[0]) == "abcabc"
    assert rollout.finish_reason == "length"


def test_a_model_without_a_template_extends_its_ids_too():
    model = ScriptedModel(chat_tokenizer(""), lambda prompt, seed: " ok")
    (trace,) = play(Chat(2), model)[0].traces
    assert (
        whole_text(model, trace) == "User: hi\n\nAssistant: ok<|end|>\n\nUser: again\n\nAssistant: ok<|end|>"
    )


@pytest.mark.parametrize("room", [2, 1, 0, -1])
def test_a_prompt_near_the_limit_is_sampled_whole_or_skipped(room):
    model = scripted("abcdef")
    prompt = tuple(model.tokenizer.encode(OPENING))
    (rollout,) = play(Chat(), model, seq_len=len(prompt) + room, max_tokens=100)
    if room > 0:
        assert model.calls == [{"prompt_ids": prompt, "seed": 0, "max_tokens": room}]
        assert (rollout.sampled_tokens, rollout.finish_reason, rollout.reward) == (room, "length", 1.0)
    else:
        assert (model.calls, rollout.traces, rollout.reward) == ([], (), None)
        assert rollout.error.kind == "prompt_too_long"


def test_a_conversation_that_outgrows_the_limit_is_scored_as_it_stands():
    model = scripted("one", "two")
    (rollout,) = play(Chat(2), model, seq_len=len(model.tokenizer.encode(OPENING)) + 10)
    assert whole_text(model, rollout.traces[0]) == f"{OPENING}one<|end|>"
    assert (rollout.finish_reason, rollout.reward) == ("length", 1.0)


def test_a_turn_without_ids_is_a_failed_request():
    (rollout,) = play(Chat(), scripted([]))
    assert rollout.error.kind == "request_failed"
    assert "0 token ids" in rollout.error.message
