"""The fast path gives the gradient that ordinary passes and autograd give."""

import pytest
import torch

from rl.model.kernels import linear, logprobs
from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.model.tree import Tree
from rl.model.tree_support import largest_tree
from rl.trainer.batching.packing import Packer
from rl.trainer.batching.passes import score_batch
from rl.trainer.batching.segments import segments_of
from tests.support.models import ARCHITECTURES, build_model
from tests.support.samples import gradient_of, make_batch, make_trainer, plain_scores, relative_error, train

# Leaves the weights and the gradient as they are.
STILL = {"lr": 0.0, "max_norm": 0.0}
# Large weights, so that attention is sharp and a wrong mask or position shows.
SHARP = {"initializer_range": 0.2}
SMALL = ARCHITECTURES["llama"]
NEO = {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}

MODELS = {
    "llama": ("llama", {}, True),
    "qwen3": ("qwen3", {}, True),
    "gpt2, with dropout": ("gpt2", {}, True),
    "sliding window": ("mistral", {}, True),
    "soft cap, alternating windows": ("gemma2", {}, True),
    "scaled logits": ("granite", {**SMALL, "logits_scaling": 4.0}, True),
    "biased head": ("phi", {**SMALL, "tie_word_embeddings": False}, True),
    "experts": ("mixtral", {**SMALL, "num_local_experts": 4}, True),
    "window by index": ("gpt_neo", {**NEO, "window_size": 12}, True),
    "dynamic rope": ("llama", {"max_position_embeddings": 13, "rope_parameters": DYNAMIC_ROPE}, True),
    "alibi": ("bloom", {}, False),
    "alibi that takes a mask": ("mpt", {"d_model": 32, "n_heads": 4, "n_layers": 2}, False),
    "mamba": ("mamba", {}, False),
    "rwkv": ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1}, False),
}


def plain_loss(model, samples, *, loss, reference=None):
    """The textbook loss, rollout by rollout."""
    step_tokens, total = sum(sample.rollout.sampled_tokens for sample in samples), 0
    for sample in samples:
        own, entropies = plain_scores(model, sample.rollout)
        sampler = torch.cat([torch.tensor(t.logprobs)[list(t.trainable)] for t in sample.rollout.traces])
        kind = loss.get("type", "ratio")
        ratio = (own - sampler).mean().exp().expand(len(own)) if kind == "gspo" else (own - sampler).exp()
        if kind == "ratio":
            losses = -ratio.detach().clamp(max=4) * sample.advantage * own
        else:
            losses = -torch.minimum(ratio * sample.advantage, ratio.clamp(0.8, 1.2) * sample.advantage)
        losses = losses - loss.get("entropy_coef", 0) * entropies
        if reference is not None:
            difference = plain_scores(reference, sample.rollout)[0].detach() - own
            losses = losses + loss["kl_coef"] * (difference.exp() - difference - 1)
        divisors = {"token": step_tokens, "sequence": len(own) * len(samples), "constant": 9 * len(samples)}
        total = total + losses.sum() / divisors[loss.get("norm_type", "token")]
    return total


@pytest.mark.parametrize("smallest_weight", [linear.SMALLEST_WEIGHT, 0], ids=["torch", "oneDNN"])
@pytest.mark.parametrize("name", MODELS)
def test_logprobs_and_gradients_equal_those_of_plain_rows(name, smallest_weight, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", smallest_weight)
    monkeypatch.setattr(linear, "_SLAB_ROWS", 100)
    architecture, overrides, takes_trees = MODELS[name]
    folder = build_model(tmp_path, architecture, **overrides, **SHARP)
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 258 * 7)
    samples, loss = make_batch(), {"entropy_coef": 0.3}

    scorer = Scorer.of(load_model(folder, "cpu"))
    packer = Packer.for_model(
        scorer.model, max_tokens=99, max_segments=None, largest_tree=largest_tree(scorer)
    )
    batches = list(packer.pack(segments_of(samples)))
    assert any(isinstance(batch.layout, Tree) for batch in batches) == takes_trees
    assert scorer.head.linear is not None
    actual = {}
    for batch in batches:
        parts = score_batch(scorer, batch).logprobs.split(
            [len(segment.positions) for segment in batch.segments]
        )
        actual |= {(p.rollout, p.token_ids): part for p, part in zip(batch.segments, parts, strict=True)}

    plain = load_model(folder, "cpu").train(architecture == "rwkv")

    def forgetful(*args, **kwargs):
        if name == "dynamic rope":
            plain(torch.tensor([[1]]))
        return plain(*args, **kwargs)

    for index, sample in enumerate(samples):
        found = torch.cat([actual[index, trace.token_ids] for trace in sample.rollout.traces])
        torch.testing.assert_close(found, plain_scores(forgetful, sample.rollout)[0], atol=1e-4, rtol=0)

    trainer = make_trainer(folder, optim=STILL, loss=loss)
    metrics = train(trainer, samples)
    expected = plain_loss(forgetful, samples, loss=loss)
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-4
    assert metrics["grad_norm"] == pytest.approx(gradient_of(plain).norm().item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["ratio", "clip", "gspo"])
@pytest.mark.parametrize(
    "normaliser", [{}, {"norm_type": "sequence"}, {"norm_type": "constant", "norm_length": 9}], ids=str
)
def test_the_gradient_does_not_depend_on_the_micro_batch_size(tiny_model, kind, normaliser):
    samples, loss = make_batch(), {"type": kind, **normaliser}
    plain = load_model(tiny_model, "cpu")
    expected = plain_loss(plain, samples, loss=loss)
    expected.backward()
    computed = []
    for limits in ({}, {"micro_batch_size": 3}, {"micro_batch_size": 1}, {"micro_batch_tokens": 13}):
        trainer = make_trainer(tiny_model, optim=STILL, loss=loss, **limits)
        metrics = train(trainer, samples)
        assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
        assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-5
        computed.append(metrics["tokens/computed"])
    assert computed[0] < min(computed[1:])


def test_the_kl_penalty_is_to_the_starting_model_and_reaches_rollouts_without_advantage(tiny_model, tmp_path):
    moved, samples, loss = build_model(tmp_path, seed=1), make_batch(), {"kl_coef": 5.0}
    plain = load_model(moved, "cpu")
    plain_loss(plain, samples, loss=loss, reference=load_model(tiny_model, "cpu")).backward()
    trainer = make_trainer(tiny_model, weights=moved, optim=STILL, loss=loss)
    metrics = train(trainer, samples)
    assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-5
    assert metrics["kl"] > 1e-3
    assert metrics["tokens/trained"] == metrics["tokens/trainable"]


def test_a_rollout_without_advantage_is_counted_but_not_computed(tiny_model):
    samples, trainer = make_batch(), make_trainer(tiny_model, optim=STILL)
    with_it = train(trainer, samples)
    without = train(trainer, [sample for sample in samples if sample.advantage])
    assert with_it["tokens/computed"] == without["tokens/computed"]
    assert (with_it["tokens/trainable"], with_it["tokens/trained"]) == (35, 31)
    assert with_it["grad_norm"] == pytest.approx(without["grad_norm"] * 31 / 35)
