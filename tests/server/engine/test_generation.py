import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rl.model.tokenizer import ChatTokenizer
from rl.server.engine.generation import Generation, SequenceRequest
from rl.server.engine.sampling import Token


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ChatTokenizer.load(tiny_model)


def chunks(tokenizer, ids, stream, prompt=(1,), **order):
    generation, found = Generation(0, SequenceRequest(prompt, 0, len(ids), **order), tokenizer), []
    for token in ids:
        generation.advance(Token(token, 0.0))
        if stream or generation.finish_reason:
            found.append(generation.take_chunk(None))
        if generation.finish_reason:
            return found


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("said", "stop", "text", "reason", "count"),
    [
        ("né 日本 🙂", (), "né 日本 🙂", "length", 15),
        ("one two three", ("three", "two"), "one ", "stop", 7),
        ("aab aaab!", ("aaab",), "aab ", "stop", 8),
        ("a日本b", ("本",), "a日", "stop", 7),
        ("almost sto", ("stop",), "almost sto", "length", 10),
        ("hi<|end|>more", (), "hi", "stop", 3),
        ("hi<|end|>", (), "hi", "stop", 3),
        ("a<|start|>b", (), "ab", "length", 3),
    ],
)
def test_text_ends_where_it_should(tokenizer, stream, said, stop, text, reason, count):
    found = chunks(tokenizer, tokenizer.encode(said), stream, stop=stop, end_tokens=tokenizer.end_token_ids)
    assert "".join(chunk.text for chunk in found) == text
    assert found[-1].finish_reason == reason
    assert sum(len(chunk.tokens) for chunk in found) == count


@pytest.mark.parametrize(("continues", "text"), [(True, " big cat"), (False, "big cat")])
def test_spaces_that_belong_to_tokens_survive(continues, text):
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁big": 1, "▁cat": 2}, unk_token="▁a"))
    backend.decoder = decoders.Metaspace()
    tokenizer = ChatTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), frozenset(), None)
    found = chunks(tokenizer, [1, 2], True, prompt=(0,), continues_text=continues)
    assert "".join(chunk.text for chunk in found) == text
