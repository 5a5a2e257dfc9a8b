from dataclasses import replace

import pytest
import torch

from rl.model.loading import load_model
from tests.support.models import build_model
from tests.support.samples import (
    gradient_of,
    make_pairs,
    make_sample,
    make_trace,
    make_trainer,
    plain_scores,
    relative_error,
    train,
)

STILL = {"lr": 0.0, "max_norm": 0.0}


@pytest.mark.parametrize("limits", [{}, {"micro_batch_size": 1}, {"micro_batch_tokens": 16}], ids=str)
def test_the_gradient_is_that_of_plain_autograd_however_the_pairs_are_cut(tiny_model, tmp_path, limits):
    moved, samples = build_model(tmp_path, seed=1, initializer_range=0.2), make_pairs()
    plain, start, margins = load_model(moved, "cpu"), load_model(tiny_model, "cpu"), torch.zeros(3)
    for sample in samples:
        gain = plain_scores(plain, sample.rollout)[0] - plain_scores(start, sample.rollout)[0].detach()
        margins[sample.draw] += 0.3 * sample.advantage * gain.sum()
    expected = -torch.nn.functional.logsigmoid(margins).mean()
    expected.backward()

    trainer = make_trainer(
        tiny_model, algorithm="dpo", weights=moved, optim=STILL, dpo={"beta": 0.3}, **limits
    )
    alone = replace(samples[0], draw=9)
    metrics = train(trainer, [*samples, alone])
    assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-5
    figures = [expected.item(), margins.mean().item(), (margins > 0).float().mean().item()]
    assert [metrics[name] for name in ("loss", "pairs/margin", "pairs/accuracy")] == pytest.approx(
        figures, abs=1e-5
    )


def test_a_pairs_prompt_is_computed_once_and_a_batch_without_a_pair_is_skipped(tiny_model):
    prompt, trainer = tuple(range(50)), make_trainer(tiny_model, algorithm="dpo")
    pair = [
        make_sample(make_trace(prompt, (first, 7, 8)), advantage=side) for first, side in ((1, 1), (2, -1))
    ]
    assert train(trainer, pair)["tokens/computed"] == 50 + 2 + 2
    assert train(trainer, [replace(each, advantage=0.0) for each in pair], 2)["skips/no_signal"] == 1
