"""TRL's side of `against_trl`, in a process of its own: FOLDER/work.json in, FOLDER/metrics.jsonl out."""

import json
import sys
import time
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

folder = Path(sys.argv[1])
work = json.loads((folder / "work.json").read_text())
rewards = []


def similarity(completions, answer, **_):
    texts = [completion[0]["content"].strip().lower() for completion in completions]
    rewards[:] = [SequenceMatcher(None, *pair).ratio() for pair in zip(texts, answer, strict=True)]
    return list(rewards)


class Stopwatch(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        row = {"time/step": time.perf_counter() - self.started, "reward/mean": fmean(rewards)}
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")


config = GRPOConfig(
    output_dir=str(folder),
    max_steps=work["steps"],
    learning_rate=work["lr"],
    lr_scheduler_type="constant",
    per_device_train_batch_size=work["batch_size"],
    num_generations=work["group"],
    max_completion_length=work["max_tokens"],
    shuffle_dataset=False,
    # Its defaults, bf16 and recomputed activations, are slower on a CPU.
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
)
dataset = Dataset.from_list(work["rows"])
GRPOTrainer(
    work["model"], reward_funcs=similarity, args=config, train_dataset=dataset, callbacks=[Stopwatch()]
).train()
