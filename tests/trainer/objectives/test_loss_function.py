"""A user's own loss sees whole rollouts, and its mistakes are named."""

import runpy
from pathlib import Path

import pytest
import torch

from rl.core.errors import UserError
from rl.model.loading import load_model
from rl.trainer.config import TrainerConfig
from rl.trainer.errors import LossFailed
from rl.trainer.objectives.loss_function import LossFunction
from tests.support.models import build_model
from tests.support.runs import PLUGINS
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_trainer,
    plain_scores,
    relative_error,
    train,
    weights_of,
)

OWN = PLUGINS / "own_algorithms.py"
COPY = f"{Path(__file__).parents[3]}/examples/my_algorithm.py:loss"
STILL = {"lr": 0.0, "max_norm": 0.0}


def function(name, **keys):
    return LossFunction(TrainerConfig(loss={"type": name, **keys}).loss)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ({}, {}),
        ({}, {"norm_type": "sequence", "kl_coef": 0.1, "entropy_coef": 0.01}),
        ({"max_seq_len": 6, "micro_batch_tokens": 8}, {}),
    ],
)
def test_a_copy_of_the_default_loss_gives_the_same_bits(tiny_model, config, keys):
    built_in, own = (make_trainer(tiny_model, loss={"type": t, **keys}, **config) for t in ("ratio", COPY))
    for step in (1, 2):
        theirs, ours = train(built_in, make_batch(step), step), train(own, make_batch(step), step)
        assert ours.pop("custom/capped") == theirs.pop("clip_share")
        assert (ours.pop("tokens/computed") > theirs.pop("tokens/computed")) or not config
        assert ours == theirs
    assert torch.equal(weights_of(own.model), weights_of(built_in.model))


def test_a_tokenwise_loss_is_spared_the_pass_that_reads_a_whole_rollout(tiny_model):
    losses = ({}, {"type": COPY, "tokenwise": True}, {"type": COPY})
    trainers = (make_trainer(tiny_model, loss=loss, micro_batch_size=1) for loss in losses)
    built_in, tokenwise, whole = (train(each, make_batch())["tokens/computed"] for each in trainers)
    assert built_in == tokenwise < whole


@pytest.mark.parametrize("limits", [{}, {"micro_batch_size": 1}], ids=["one pass", "traces apart"])
def test_a_loss_across_a_rollouts_tokens_has_the_gradient_of_plain_autograd(tiny_model, tmp_path, limits):
    moved, samples = build_model(tmp_path, seed=1, initializer_range=0.2), make_batch()
    plain, start, softest = (
        load_model(moved, "cpu"),
        load_model(tiny_model, "cpu"),
        runpy.run_path(OWN)["softest"],
    )
    expected = 0
    for sample in samples:
        reference = plain_scores(start, sample.rollout)[0].detach()
        expected += (
            softest(*plain_scores(plain, sample.rollout), reference, sample.advantage, 3)[0].sum() / 35
        )
    expected.backward()

    loss = {"type": f"{OWN}:softest", "args": {"scale": 3}}
    trainer = make_trainer(tiny_model, weights=moved, optim=STILL, loss=loss, **limits)
    metrics = train(trainer, samples)
    assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-5
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    # A number is averaged over the rollouts, and a tensor over the tokens.
    assert (metrics["custom/length"], metrics["custom/weight"]) == pytest.approx((35 / 7, 7 / 35))
    assert "kl" not in metrics


def test_a_loss_may_change_its_arguments_and_return_plain_zeros(tiny_model):
    samples = [sample for sample in make_batch() if sample.advantage]
    own = train(make_trainer(tiny_model, loss={"type": f"{OWN}:in_place"}, micro_batch_size=1), samples)
    assert own["mismatch_kl"] == pytest.approx(train(make_trainer(tiny_model), samples)["mismatch_kl"])
    assert own["grad_norm"] > 0


def test_only_a_loss_that_never_learns_without_an_advantage_skips_such_rollouts():
    names = ["ratio", "clip", "gspo", "sapo", COPY, "dppo", f"{OWN}:beyond_a_bound", f"{OWN}:late_term"]
    assert [function(name).needs_advantage("cpu") for name in names] == [True] * 5 + [False] * 3


def test_a_loss_may_count_on_the_lengths_that_its_run_samples():
    loss = function(f"{OWN}:by_position")
    loss.check("cpu")
    assert loss.needs_advantage("cpu")


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("averaged", {}, r"one loss for each token, but returned the shape \[\], on a rollout of 3 tokens"),
        ("detached", {}, "has no gradient"),
        ("standardised", {}, "returned nan for a token, on a rollout of 1 token"),
        ("steep", {}, "has a gradient that is not finite"),
        ("misspelt", {}, "takes 'log_probs'.* Did you mean logprobs"),
        ("chatty", {}, "'fine' as the metric remark"),
        ("softest", {}, "takes 'scale'.* its args table"),
        ("softest", {"scael": 1}, "has no option 'scael'. Did you mean scale"),
        ("softest", {"scale": "big"}, r"failed on a rollout .*: TypeError: .*own_algorithms.py, line \d+"),
        ("torch", {}, "is not a plain function"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_mistake_is_named_before_the_first_step(name, args, message):
    with pytest.raises(UserError, match=message):
        function(f"{OWN}:{name}", args=args).check("cpu")


def test_a_fault_that_only_a_real_rollout_shows_leaves_the_trainer_as_it_was(tiny_model):
    trainer = make_trainer(tiny_model, loss={"type": f"{OWN}:breaks_on_four_tokens", "entropy_coef": 0.1})
    before = weights_of(trainer.model)
    with pytest.raises(LossFailed, match="returned nan for a token, on a rollout of 4 tokens"):
        trainer.step(make_batch(), 1)
    assert torch.equal(weights_of(trainer.model), before)
