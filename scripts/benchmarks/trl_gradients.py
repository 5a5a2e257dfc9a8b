"""GRPO's and RLOO's gradients beside TRL's. TRL samples a batch; each takes it from rewards to a gradient."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

from rl.core.records import Group, Origin, Rollout, Trace
from rl.model.loading import load_model
from rl.model.weights import write_weights
from rl.orchestrator.batches.advantages import AdvantageFunction
from rl.orchestrator.batches.batch import make_batch
from rl.orchestrator.config import OrchestratorConfig
from rl.trainer.algorithms import ALGORITHMS
from tests.support.models import build_model
from tests.support.samples import gradient_of, make_trace, make_trainer, plain_scores, relative_error

PROMPTS, GROUP, TEMPERATURE, TARGET = ["say a word", "count"], 4, 0.8, 1e-4
# Our algorithm and loss; TRL's trainer and options. With two iterations, the second is compared: by then the
# weights have left the sampler's and the reference's, so the ratio, the clip and the KL all take part.
CASES = {
    "grpo": ("grpo", {}, "GRPO", {"beta": 0.0}),
    "grpo, clipped, off-policy, with KL": (
        "grpo",
        {"type": "clip", "kl_coef": 0.3},
        "GRPO",
        {"beta": 0.3, "num_iterations": 2, "use_bias_correction_kl": False},
    ),
    "rloo": ("rloo", {}, "RLOO", {"beta": 0.0}),
}


class Capture(TrainerCallback):
    def __init__(self, folder):
        self.folder, self.sampled = folder, []

    def reward(self, prompts, completion_ids, **_):
        rewards = [sum(ids) % 11 / 10 for ids in completion_ids]
        self.sampled += zip(prompts, completion_ids, rewards, strict=True)
        return rewards

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradient = gradient_of(model)
        write_weights(model, self.folder)


def main() -> bool:
    errors = []
    for name, (algorithm, loss, their_name, options) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            start = build_model(Path(scratch) / "start", initializer_range=0.1)
            theirs = run_trl(start, their_name, options)
            still = {"lr": 0.0, "max_norm": 0.0}
            ours = make_trainer(start, algorithm=algorithm, weights=theirs.folder, optim=still, loss=loss)
            advantage = AdvantageFunction(ALGORITHMS[algorithm].advantage)
            batch = make_batch(1, groups(start, theirs.sampled), [], OrchestratorConfig(), advantage)
            metrics = ours.step(batch.samples, 1)
        errors.append(relative_error(gradient_of(ours.model), theirs.gradient))
        print(
            f"{name}: relative difference {errors[-1]:.1e} from TRL {trl.__version__} "
            f"(norm {metrics['grad_norm']:.3f}, {metrics['clip_share']:.0%} of tokens clipped)"
        )
    print(f"Target: under {TARGET:g}.")
    return all(error < TARGET for error in errors)


def run_trl(start, name, options):
    capture = Capture(start.with_name("moved"))
    config = getattr(trl, f"{name}Config")(
        output_dir=str(start.with_name("trl")),
        per_device_train_batch_size=len(PROMPTS) * GROUP,
        num_generations=GROUP,
        max_completion_length=8,
        # So that the completions differ in length.
        generation_kwargs={"sequence_bias": [[[AutoTokenizer.from_pretrained(start).eos_token_id], 3.0]]},
        temperature=TEMPERATURE,
        max_steps=options.get("num_iterations", 1),
        learning_rate=1e-3,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = getattr(trl, f"{name}Trainer")(str(start), capture.reward, config, dataset, callbacks=[capture])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return capture


@torch.no_grad()
def groups(start, sampled):
    tokenizer, sampler = AutoTokenizer.from_pretrained(start), load_model(start, "cpu")
    assert len(sampled) == len(PROMPTS) * GROUP and len({len(ids) for _, ids, _ in sampled}) > 1

    def rollout(prompt, ids, reward):
        trace = make_trace(tokenizer.encode(prompt), ids)
        made = Rollout(prompt, prompt, "", (trace,), TEMPERATURE, "stop", Origin(), reward)
        logprobs = (*trace.logprobs[: -len(ids)], *plain_scores(sampler, made)[0].tolist())
        return replace(made, traces=(Trace(trace.token_ids, trace.trainable, logprobs),))

    return [
        Group(draw, prompt, tuple(rollout(*each) for each in sampled if each[0] == prompt))
        for draw, prompt in enumerate(PROMPTS)
    ]
