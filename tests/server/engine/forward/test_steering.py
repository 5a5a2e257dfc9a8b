"""Decoding with ILQL's heads."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from rl.core.errors import UserError
from rl.model.heads import ILQLHeads
from rl.server.config import InferenceConfig
from rl.server.engine.engine import Engine
from tests.support.models import build_model
from tests.support.samples import make_trainer, randomise
from tests.support.server import running_server

PROMPT = [5, 6, 7]


def steered_model(folder, architecture="llama"):
    trainer = make_trainer(build_model(folder / "base", architecture), algorithm="ilql", ilql={"top_k": 5})
    randomise(trainer.heads)
    trainer.save_model(folder / "steered")
    return trainer


def complete(base_url, prompt=PROMPT, seed=0):
    body = {"prompt": prompt, "seed": seed, "max_tokens": 6, "logprobs": 0, "return_token_ids": True}
    with openai.OpenAI(base_url=base_url, api_key="test-token") as client:
        body["model"] = client.models.list().data[0].id
        choice = client.post("/completions", cast_to=object, body=body)["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def load(base_url, folder):
    with openai.OpenAI(base_url=base_url.removesuffix("/v1"), api_key="test-token") as client:
        client.post("/update_weights", cast_to=object, body={"path": str(folder), "version": folder.name})


@pytest.mark.parametrize(("architecture", "beta"), [("llama", None), ("gemma2", 3.0), ("mamba", None)])
@torch.no_grad()
def test_tokens_are_drawn_from_the_best_of_logprob_plus_advantage(tmp_path, architecture, beta):
    trainer = steered_model(tmp_path, architecture)
    with running_server(tmp_path / "steered", ilql_beta=beta) as base_url:
        tokens, logprobs = complete(base_url)
    ids, heads = torch.tensor([PROMPT + tokens[:-1]]), trainer.heads
    states = trainer.model.base_model(ids)[0][0, 2:]
    advantages = torch.minimum(heads.target_q[0](states), heads.target_q[1](states)) - heads.v(states)
    scores = trainer.model(ids).logits[0, 2:].log_softmax(1) + (beta or 1) * advantages
    expected = scores[range(len(tokens)), tokens] - scores.topk(5).values.logsumexp(1)
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_heads_come_and_go_with_the_weights_and_a_crowd_changes_no_bit(tmp_path):
    steered_model(tmp_path)
    with running_server(tmp_path / "base") as base_url, ThreadPoolExecutor(12) as pool:
        plain = complete(base_url)
        load(base_url, tmp_path / "steered")
        alone = complete(base_url)
        load(base_url, tmp_path / "steered")
        crowd = list(pool.map(lambda n: complete(base_url, PROMPT + [9] * n, seed=n), range(12)))
        assert crowd[0] == alone != plain

        ILQLHeads.file_in(tmp_path / "steered").write_bytes(b"damaged")
        with pytest.raises(openai.BadRequestError, match="Cannot read the heads"):
            load(base_url, tmp_path / "steered")
        assert complete(base_url) == alone
        load(base_url, tmp_path / "base")
        assert complete(base_url) == plain


def test_a_beta_without_heads_is_refused(tiny_model):
    with pytest.raises(UserError, match="no ILQL heads"):
        Engine(tiny_model, InferenceConfig(ilql_beta=2))
