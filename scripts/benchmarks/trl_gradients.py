"""Our gradients beside TRL's. Each takes a batch that TRL sampled, or a file of pairs, to a gradient."""

import asyncio
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

from rl.core.records import Group, Origin, Rollout, Trace
from rl.model.loading import load_model
from rl.model.tokenizer import load_tokenizer
from rl.model.weights import write_weights
from rl.orchestrator.batches.advantages import AdvantageFunction
from rl.orchestrator.batches.batch import make_batch
from rl.orchestrator.batches.pairs import PairSource
from rl.orchestrator.config import OrchestratorConfig
from rl.orchestrator.environments.task import load_task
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
    "sapo, off-policy": (
        "grpo",
        {"type": "sapo", "norm_type": "sequence"},
        "GRPO",
        {"beta": 0.0, "num_iterations": 2, "loss_type": "sapo"},
    ),
}
PAIRS = [
    {"prompt": "say a word:", "chosen": " tree", "rejected": " no, not today"},
    {"prompt": "say a word:", "chosen": " river", "rejected": " rival"},
    {"prompt": "count:", "chosen": " 1 2 3 4", "rejected": " 7"},
]
STILL = {"lr": 0.0, "max_norm": 0.0}
TRL_OPTIONS = {
    "learning_rate": 1e-3,
    "max_grad_norm": 0,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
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
            ours = make_trainer(start, algorithm=algorithm, weights=theirs.folder, optim=STILL, loss=loss)
            advantage = AdvantageFunction(ALGORITHMS[algorithm].advantage)
            batch = make_batch(1, groups(start, theirs.sampled), [], OrchestratorConfig(), advantage)
            metrics = ours.step(batch.samples, 1)
        errors.append(relative_error(gradient_of(ours.model), theirs.gradient))
        remark = (
            f"mismatch_kl {metrics['mismatch_kl']:.2g}, {metrics.get('clip_share', 0):.0%} of tokens clipped"
        )
        report(name, errors[-1], metrics, remark)
    with tempfile.TemporaryDirectory() as scratch:
        errors.append(compare_dpo(build_model(Path(scratch) / "start", initializer_range=0.1)))
    print(f"Target: under {TARGET:g}.")
    return all(error < TARGET for error in errors)


def report(name, error, metrics, remark):
    print(
        f"{name}: relative difference {error:.1e} from TRL {trl.__version__} "
        f"(norm {metrics['grad_norm']:.3f}, {remark})"
    )


def compare_dpo(start):
    """At the second step, when the weights have left the reference's."""
    theirs, file = Capture(start.with_name("moved")), start.with_name("pairs.jsonl")
    config = trl.DPOConfig(
        str(start.with_name("trl")), per_device_train_batch_size=len(PAIRS), max_steps=2, **TRL_OPTIONS
    )
    trainer = trl.DPOTrainer(
        str(start), args=config, train_dataset=Dataset.from_list(PAIRS), callbacks=[theirs]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    file.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    environment = {"id": "qa", "args": {"dataset_name": str(file), "raw_prompt": True, "reward": []}}
    settings = OrchestratorConfig(batch_size=len(PAIRS), environment=environment)
    source = PairSource(settings, uses_rewards=True, seed=0)
    asyncio.run(source.fill(load_task(settings.environment, holdout=None), load_tokenizer(start)))
    asyncio.run(source.sample_batch(1, Origin()))
    ours = make_trainer(start, algorithm="dpo", weights=theirs.folder, optim=STILL)
    metrics = ours.step(source.take().samples, 1)
    error = relative_error(gradient_of(ours.model), theirs.gradient)
    report("dpo", error, metrics, f"margin {metrics['pairs/margin']:.2f}")
    return error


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
        **TRL_OPTIONS,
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
