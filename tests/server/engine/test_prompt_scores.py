"""`prompt_logprobs`, in vLLM's shape."""

import random

import openai
import pytest
import torch

from rl.model.loading import load_model
from tests.support.models import build_model
from tests.support.server import running_server

SHARED = random.Random(0).choices(range(256), k=40)
PROMPTS = [SHARED, [*SHARED[:21], 5, 6, 7], [9]]


def complete(base_url, prompt, **body):
    with openai.OpenAI(base_url=base_url, api_key="unused") as client:
        body = {"prompt": prompt, "max_tokens": 3, "seed": 0, "temperature": 0.7, "logprobs": 0, **body}
        return client.post("/completions", cast_to=object, body=body)["choices"]


@pytest.mark.any_device
@pytest.mark.parametrize("architecture", ["llama", "mamba", "bloom"])
def test_they_are_the_models_own_whatever_else_runs_and_leave_the_completion_as_it_was(
    architecture, tmp_path
):
    folder = build_model(tmp_path, architecture, initializer_range=0.2)
    model = load_model(folder, "cpu")
    with running_server(folder, max_sequences=8, dtype="float32") as base_url:
        together = complete(base_url, PROMPTS, prompt_logprobs=2)
        for prompt, choice in zip(PROMPTS, together, strict=True):
            assert (
                choice["prompt_logprobs"]
                == complete(base_url, prompt, prompt_logprobs=2)[0]["prompt_logprobs"]
            )
            assert choice["logprobs"] == complete(base_url, prompt)[0]["logprobs"]
            expected = (model(torch.tensor([prompt])).logits[0].detach() / 0.7).log_softmax(1)
            first, *rest = choice["prompt_logprobs"]
            assert first is None
            for token, found, row in zip(prompt[1:], rest, expected[:-1], strict=True):
                wanted = {token, *row.topk(2).indices.tolist()}
                assert {int(key): each["logprob"] for key, each in found.items()} == pytest.approx(
                    {each: row[each].item() for each in wanted}, abs=1e-4
                )
                assert found[str(row.argmax().item())]["rank"] == 1


def test_a_prompt_is_computed_once_and_a_stream_is_refused(tiny_model):
    apps = []
    with running_server(tiny_model, wrap=lambda app: apps.append(app) or app) as base_url:
        runner = apps[0].state.engine.model.runner
        before = runner.tokens_computed
        [choice] = complete(base_url, "Hello there", prompt_logprobs=0, max_tokens=1)
        assert runner.tokens_computed - before == len("Hello there")
        texts = [each["decoded_token"] for found in choice["prompt_logprobs"][1:] for each in found.values()]
        assert "".join(texts) == "ello there"
        with pytest.raises(openai.BadRequestError, match="a stream cannot have them"):
            complete(base_url, "Hello", prompt_logprobs=0, stream=True)
