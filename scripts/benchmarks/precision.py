"""The steps that the shipped config takes to its reward, in bfloat16 and in float32."""

import os
from pathlib import Path
from statistics import fmean

from benchmarks._duel import REVERSE_TEXT, run_ours
from benchmarks._figures import meets
from benchmarks.reverse_text import MOST_STEPS, SEEDS, has_learned

from rl.model.devices import cpu_has_bfloat16


def main() -> bool:
    if not cpu_has_bfloat16():
        os.environ["PYTHONPATH"] = str(Path(__file__).with_name("_wide_products"))
    steps = {}
    for dtype in ("bfloat16", "float32"):
        print(dtype, flush=True)
        args = [
            *REVERSE_TEXT,
            "--max-steps",
            str(MOST_STEPS),
            "--trainer.dtype",
            dtype,
            "--inference.dtype",
            dtype,
        ]
        runs = [run_ours([*args, "--seed", str(seed)], has_learned) for seed in SEEDS]
        if not all(has_learned(run.rows) for run in runs):
            print(f"A run fell short of the reward in {MOST_STEPS} steps.")
            return False
        steps[dtype] = [len(run.rows) for run in runs]
        mismatch = fmean(row["mismatch_kl"] for run in runs for row in run.rows if "mismatch_kl" in row)
        print(f"  Steps: {steps[dtype]}. Mean mismatch_kl: {mismatch:.1e}.")
    share = fmean(steps["bfloat16"]) / fmean(steps["float32"])
    return meets("Steps in bfloat16, as a share of float32's", [share], at_most=1.25)
