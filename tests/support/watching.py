"""Made-up steps and run folders, for what shows a run without needing one."""

import json
import math
import random

from rl.core.records import Origin, Rollout
from rl.orchestrator.batches.batch import Batch, Entry
from rl.orchestrator.batches.run_log import RunLog

AWKWARD = (
    '[bold red]x[/] [/nope] \x1b[2J\x1b]0;title\x07 </script><!-- <img src=x onerror="window.ran=1"> '
    "<b>&amp; $data \u202e 日本語"
)
"""Text that a terminal, rich, a template or a browser would act on if it were not kept as text."""


def batch_of(step, completions=("good", "bad"), prompt="What is it?"):
    """One group, with rewards that fall from 1 to 0."""
    entries = []
    for index, completion in enumerate(completions):
        reward = 1 - index / (len(completions) - 1)
        rollout = Rollout(f"p{step}", prompt, completion, (), 1.0, "stop", Origin(), reward)
        entries.append(Entry(step, rollout, reward - 0.5, "trained"))
    return Batch(step, tuple(entries), 1, {}, {})


def row_of(step, **changes):
    """The metrics of a healthy run. In `changes`, __ stands for /."""
    noise = random.Random(step).gauss(0, 0.03)
    return {
        "step": step,
        "reward/mean": 0.2 + 0.6 * math.tanh(step / 3000) + noise,
        "reward/no_spread_share": 0.25,
        "completion/truncated_share": 0.1,
        "policy_lag/max": 0,
        "draws": 4,
        "loss": noise,
        "entropy": 1.5,
        "mismatch_kl": 1e-4,
        "tokens/trainable": 400,
        "buffer/pool/easy": min(step, 30),
        "buffer/pool/normal": 60 - min(step, 30),
        "buffer/pool/hard": 5,
        "time/step": 2.0,
        "time/sample": 0.5,
        "time/train": 1.5,
    } | {name.replace("__", "/"): value for name, value in changes.items()}


def write_run(folder, steps, *, config="", completions=("good", "bad"), prompt="What is it?", **changes):
    folder.mkdir(parents=True)
    log = RunLog(folder)
    for step in range(1, steps + 1):
        log.write_step(batch_of(step, completions, prompt), row_of(step, **changes))
    (folder / "config.toml").write_text(config, encoding="utf-8")
    return folder


def write_evaluation(folder, step, rewards):
    """`rewards` lists those of each problem's rollouts, by its id."""
    rows = [
        {"problem_id": name, "prompt": f"Question {name}", "completion": "held", "reward": reward}
        for name, values in rewards.items()
        for reward in values
    ]
    write_rows(RunLog(folder).eval_samples_path(step), rows)


def write_regraded_run(folder, old=7, new=2**63):
    """Eight steps. After step 4, a grader that paid 0.9 for anything gives way to a strict one."""
    write_run(folder, 0)
    rows = [
        {"step": 0},
        *(row_of(step, reward__mean=0.9 if step <= 4 else step / 50) for step in range(1, 9)),
    ]
    held_out = {0: (0.8, 0.9), 2: (0.9, 0.9), 4: (0.9, 1.0), 6: (0.1, 0.2), 8: (0.2, 0.4)}
    for step, row in enumerate(rows):
        grader = old if step <= 4 else new
        if step and grader:
            row["grader/batch"] = grader
        if step in held_out:
            write_evaluation(folder, step, dict(zip("ab", ([each] for each in held_out[step]), strict=True)))
            row |= {"eval/reward/mean": sum(held_out[step]) / 2} | ({"grader": grader} if grader else {})
    write_rows(folder / "metrics.jsonl", rows)
    return rows


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
