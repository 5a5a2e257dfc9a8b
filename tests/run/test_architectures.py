"""Each of today's model families, from its fast paths to its export."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl.model.loading import load_model
from rl.server.engine.batched import BatchedRunner
from tests.server.engine.test_engine import crowd, sample, sample_cold_and_alone
from tests.support.architectures import FAMILIES, build_family
from tests.support.runs import Runner, assert_twins, rl, write_config
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    relative_error,
    train,
)
from tests.support.server import running_server
from tests.trainer.objectives.test_policy_gradient import STILL, plain_loss

TOKENS = torch.arange(40, 60)[None]


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, tmp_path_factory):
    return build_family(tmp_path_factory.mktemp(name), name)


@pytest.fixture(scope="module")
def trainer(model):
    return make_trainer(model, optim=STILL)


@pytest.fixture(scope="module")
def server(model):
    """Its base URL, and its engine."""
    apps = []
    with running_server(model, wrap=lambda app: apps.append(app) or app, max_model_len=256) as base_url:
        yield base_url, apps[0].state.engine


def as_published(folder):
    """With none of our code, and the plainest of transformers'."""
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )


def test_the_gradient_of_a_tree_equals_that_of_plain_rows(model, trainer):
    plain, stem = as_published(model), tuple(range(130))
    # The second tree is attended to in blocks.
    large = [make_sample(make_trace(stem, (7, first, 9)), advantage=first - 1.5) for first in (1, 2, 3)]
    for samples in (make_batch(), large):
        metrics = train(trainer, samples)
        plain.zero_grad()
        plain_loss(plain, samples, loss={}).backward()
        assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-4
    assert metrics["tokens/computed"] < 2 * len(stem) and trainer._trained.scorer.block_nodes < len(stem)


def test_the_samplers_logprobs_are_the_trainers_whatever_shares_their_pass(model, trainer, server):
    engine, orders = server[1], crowd()
    assert isinstance(engine.model.runner, BatchedRunner)
    engine.update_weights(model, "same").result(60)
    crowded = sample(engine, orders)
    assert sample_cold_and_alone(engine, model, orders[::5]) == crowded[::5]
    for order, tokens in list(zip(orders, crowded, strict=True))[::3]:
        expected = trainer.rescore(order.prompt, [token.id for token in tokens], order.sampling.temperature)
        assert [token.logprob for token in tokens] == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("lora", [[], ["--trainer.lora.rank", 2]], ids=["whole", "lora"])
@torch.no_grad()
def test_a_resumed_run_equals_its_twin_and_its_export_reloads(model, server, lora, tmp_path, monkeypatch):
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    run = Runner(write_config(tmp_path / "run.toml", model, server[0]), tmp_path)
    flags = [*lora, "--async-level", 0, "--max-steps", 2, "--ckpt.interval", 1]
    twin = run("twin", *flags).succeeded()
    assert_twins(run.resume("resumed", twin, 1, *flags).folder, twin.folder, 2)
    # The first step has moved the weights, and the second samples from all that moved.
    assert twin.metrics[0]["grad_norm"] > 0 and twin.metrics[1]["mismatch_kl"] < 1e-7

    rl("ckpt", "export", twin.folder, tmp_path / "export").succeeded()
    trained = load_model(twin.folder / "checkpoints/step_2/model", "cpu")(TOKENS, use_cache=False).logits
    exported = as_published(tmp_path / "export")(TOKENS, use_cache=False).logits
    torch.testing.assert_close(exported, trained, atol=1e-4, rtol=0)
    assert not torch.allclose(as_published(model)(TOKENS, use_cache=False).logits, trained, atol=1e-2)
