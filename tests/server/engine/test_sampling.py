import math
import random
from collections import Counter

import pytest
import torch

from rl.server.engine import sampling as sampling_module
from rl.server.engine.sampling import Draw, SamplingParams, draw_on_device, draw_on_host

LOGITS = torch.tensor([0.1, 0.0, 0.4, 0.2, 0.3]).log()
MIXED = [
    SamplingParams(),
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.7, alternatives=3),
    SamplingParams(top_k=1, alternatives=1),
    SamplingParams(top_k=40),
    SamplingParams(temperature=1.4, top_p=0.9, alternatives=20),
    SamplingParams(top_k=300, top_p=0.6),
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

pytestmark = pytest.mark.any_device


@pytest.fixture(params=["host", "device"])
def draw(request):
    """The tokens that some numbers stand for, in either way of drawing."""
    function, device = (draw_on_host, "cpu") if request.param == "host" else (draw_on_device, DEVICE)
    return lambda logits, sampling, uniforms: function(
        [Draw(logits.to(device), sampling, uniform) for uniform in uniforms]
    )


def mixed_draws(dtype, device):
    rows = torch.randn(70, 3001, generator=torch.Generator().manual_seed(0)).mul(3).to(device, dtype)
    generator = random.Random(0)
    return [Draw(row, MIXED[index % len(MIXED)], generator.random()) for index, row in enumerate(rows)]


@pytest.mark.parametrize(("function", "device"), [(draw_on_host, "cpu"), (draw_on_device, DEVICE)])
def test_a_token_that_is_given_gets_its_logprob_beside_one_that_is_drawn(function, device):
    logits, greedy = LOGITS.to(device), SamplingParams(temperature=0)
    tokens = function([Draw(logits, greedy, 0.5, 0), Draw(logits, greedy, 0.5)])
    assert {token.id: math.exp(token.logprob) for token in tokens} == pytest.approx({0: 0.1, 2: 0.4})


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
def test_tokens_are_drawn_in_proportion(draw, sampling, weights):
    counts = Counter(token.id for token in draw(LOGITS, sampling, [step / 1000 for step in range(1000)]))
    total = sum(weights.values())
    assert counts == pytest.approx(
        {token: 1000 * weight / total for token, weight in weights.items()}, abs=1.5
    )


def test_logprobs_follow_temperature_but_not_truncation(draw):
    (token,) = draw(LOGITS, SamplingParams(temperature=0.5, top_k=1, alternatives=5), [0.5])
    assert token.logprob == pytest.approx(math.log(16 / 30))
    assert [other.id for other in token.alternatives] == [2, 4, 3, 0, 1]
    assert math.isfinite(token.alternatives[-1].logprob)


@pytest.mark.parametrize("top_k", [None, 3])
def test_an_impossible_token_is_never_drawn(draw, top_k):
    tokens = draw(torch.tensor([-math.inf, 0, -math.inf]), SamplingParams(top_k=top_k), [0.0, 1 - 2**-53])
    assert [token.id for token in tokens] == [1, 1]


@pytest.mark.parametrize("top_p", [1.0, 0.5])
@pytest.mark.parametrize("bad", [[0, 1, math.nan], [0, 1, math.inf], [-math.inf] * 3])
def test_logits_that_are_not_numbers_are_refused(draw, bad, top_p):
    assert draw(torch.tensor(bad), SamplingParams(top_p=top_p), [0.1, 0.9]) == [None, None]


def test_a_draw_over_a_large_vocabulary_inverts_the_running_sum(draw):
    logits = torch.randn(1700, generator=torch.Generator().manual_seed(0)) * 3
    logits[:600] = logits[1020:1030] = logits[-200:] = -math.inf
    logprobs = logits.double().log_softmax(0)
    ends = logprobs.exp().cumsum(0)
    uniforms = [*(step / 500 for step in range(500)), 1 - 2**-53]
    for uniform, token in zip(uniforms, draw(logits, SamplingParams(), uniforms), strict=True):
        assert ends[token.id - 1] - 1e-6 < 1 - uniform <= ends[token.id] + 1e-6
        assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-5)


def test_a_device_draws_what_the_host_does():
    found = draw_on_device(mixed_draws(torch.float32, DEVICE))
    for ours, theirs in zip(found, draw_on_host(mixed_draws(torch.float32, "cpu")), strict=True):
        for token, other in zip((ours, *ours.alternatives), (theirs, *theirs.alternatives), strict=True):
            assert (token.id, token.logprob) == (other.id, pytest.approx(other.logprob, abs=1e-5))


def test_a_draw_on_a_device_is_the_same_alone_or_crowded(monkeypatch):
    draws = mixed_draws(torch.bfloat16, DEVICE)  # In which many logits are tied.
    draws[3].logits[7] = math.nan
    alone = [draw_on_device([draw])[0] for draw in draws]
    assert alone.count(None) == 1
    assert draw_on_device(draws) == alone == draw_on_device(draws[::-1])[::-1]
    monkeypatch.setattr(sampling_module, "_LOGITS_AT_ONCE", 10_000)
    assert draw_on_device(draws) == alone
