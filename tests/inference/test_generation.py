import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from inference.generation import Generation, Order
from inference.sampling import Distribution, Sampling
from policy.tokenizer import ChatTokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ChatTokenizer.load(tiny_model)


def pieces(tokenizer, ids, stream, prompt=(1,), **order):
    generation, found = Generation(0, Order(prompt, 0, len(ids), **order), tokenizer), []
    for token in ids:
        generation.advance(Distribution(torch.eye(258)[token], Sampling(temperature=0)))
        if stream or generation.finish_reason:
            found.append(generation.take_piece(None))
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
    found = pieces(tokenizer, tokenizer.encode(said), stream, stop=stop, end_tokens=tokenizer.end_token_ids)
    assert "".join(piece.text for piece in found) == text
    assert found[-1].finish_reason == reason
    assert sum(len(piece.tokens) for piece in found) == count


@pytest.mark.parametrize(("continues", "text"), [(True, " big cat"), (False, "big cat")])
def test_spaces_that_belong_to_tokens_survive(continues, text):
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁big": 1, "▁cat": 2}, unk_token="▁a"))
    backend.decoder = decoders.Metaspace()
    tokenizer = ChatTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), frozenset(), None)
    found = pieces(tokenizer, [1, 2], True, prompt=(0,), continues_text=continues)
    assert "".join(piece.text for piece in found) == text
