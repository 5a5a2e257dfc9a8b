"""TRL's side of `_duel`, in a process of its own: FOLDER/work.json in, FOLDER/metrics.jsonl out."""

import json
import sys
import time
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

ON_GPU = torch.cuda.is_available()

folder = Path(sys.argv[1])
work = json.loads((folder / "work.json").read_text())
scored = {}


def similarity(completions, completion_ids, answer, **_):
    texts = [completion[0]["content"].strip().lower() for completion in completions]
    pairs = zip(texts, answer, strict=True)
    rewards = [SequenceMatcher(None, text, wanted.lower(), autojunk=False).ratio() for text, wanted in pairs]
    scored.update({"reward/mean": fmean(rewards), "completion/mean_tokens": fmean(map(len, completion_ids))})
    return rewards


class Stopwatch(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        if ON_GPU:
            torch.cuda.synchronize()
        row = {"time/step": time.perf_counter() - self.started, **scored}
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")


config = GRPOConfig(
    output_dir=str(folder),
    max_steps=work["steps"],
    learning_rate=work["lr"],
    lr_scheduler_type="constant",
    seed=work["seed"],
    per_device_train_batch_size=work["rollouts_a_pass"],
    gradient_accumulation_steps=work["batch_size"] // work["rollouts_a_pass"],
    num_generations=work["group"],
    max_completion_length=work["max_tokens"],
    shuffle_dataset=False,
    use_cpu=not ON_GPU,
    bf16=work["bf16"],
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
)
dataset = Dataset.from_list(work["rows"])
GRPOTrainer(
    work["model"], reward_funcs=similarity, args=config, train_dataset=dataset, callbacks=[Stopwatch()]
).train()
