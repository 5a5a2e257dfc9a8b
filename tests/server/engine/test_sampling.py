import math
from collections import Counter

import pytest
import torch

from rl.server.engine.sampling import Distribution, SamplingParams

LOGITS = torch.tensor([0.1, 0.0, 0.4, 0.2, 0.3]).log()


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (SamplingParams(), {0: 1, 2: 4, 3: 2, 4: 3}),
        (SamplingParams(temperature=0.5), {0: 1, 2: 16, 3: 4, 4: 9}),
        (SamplingParams(temperature=0), {2: 1}),
        (SamplingParams(top_k=2), {2: 4, 4: 3}),
        (SamplingParams(top_k=99), {0: 1, 2: 4, 3: 2, 4: 3}),
        (SamplingParams(top_p=0.8), {2: 4, 3: 2, 4: 3}),
        (SamplingParams(top_k=2, top_p=0.5), {2: 1}),
    ],
)
def test_tokens_are_drawn_in_proportion(sampling, weights):
    distribution = Distribution(LOGITS, sampling)
    counts = Counter(distribution.draw(step / 1000).id for step in range(1000))
    total = sum(weights.values())
    assert counts == pytest.approx(
        {token: 1000 * weight / total for token, weight in weights.items()}, abs=1.5
    )


def test_logprobs_follow_temperature_but_not_truncation():
    token = Distribution(LOGITS, SamplingParams(temperature=0.5, top_k=1, alternatives=5)).draw(0.5)
    assert token.logprob == pytest.approx(math.log(16 / 30))
    assert [other.id for other in token.alternatives] == [2, 4, 3, 0, 1]
    assert math.isfinite(token.alternatives[-1].logprob)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_an_impossible_token_is_never_drawn(uniform):
    assert Distribution(torch.tensor([-math.inf, 0, -math.inf]), SamplingParams()).draw(uniform).id == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_numbers_are_refused(bad):
    with pytest.raises(FloatingPointError):
        Distribution(torch.tensor([0, 1, bad]), SamplingParams())


def test_a_draw_over_a_large_vocabulary_inverts_the_running_sum():
    logits = torch.randn(1700, generator=torch.Generator().manual_seed(0)) * 3
    logits[:600] = logits[1020:1030] = logits[-200:] = -math.inf
    distribution, logprobs = Distribution(logits, SamplingParams()), logits.double().log_softmax(0)
    ends = logprobs.exp().cumsum(0)
    for uniform in [*(step / 500 for step in range(500)), 1 - 2**-53]:
        token = distribution.draw(uniform)
        assert ends[token.id - 1] - 1e-6 < 1 - uniform <= ends[token.id] + 1e-6
        assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-5)
