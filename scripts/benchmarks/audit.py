"""How many references made wrong on purpose the audit finds, and how many right ones it accuses."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._duel import MODEL

EACH, WRONG_OF_EACH, ROLLOUTS, TEMPERATURE = 40, 4, 8, 0.7


def main() -> None:
    rows = make_problems(random.Random(0))
    with tempfile.TemporaryDirectory() as scratch:
        data, rated, samples = (Path(scratch) / name for name in ("data.jsonl", "rated", "samples.jsonl"))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        task = ["--data", data, "--reward", "number", "--orchestrator.environment.args.raw-prompt"]
        task += ["--orchestrator.sampling.stop", json.dumps(["\n", ",", "."]), "--eval.max-tokens", 5]
        task += ["--eval.rollouts-per-example", ROLLOUTS, "--eval.temperature", TEMPERATURE]
        print(
            rl(
                "eval",
                MODEL,
                *task,
                "--out",
                rated,
                "--samples",
                samples,
                "--by",
                "kind",
                "--by",
                "reference",
            )
        )
        findings = rl("buffer", "audit", rated, "--samples", samples, "--only", "reference", "--json")
        unsolved = rl("buffer", "show", rated, "--max-reward", 0, "--json")
    print(findings)
    for name, output in (("The audit", findings), ("Dropping what was never solved", unsolved)):
        listed = {json.loads(line)["problem_id"] for line in output.splitlines()}
        wrong, right = (
            {row["id"] for row in rows if row["reference"] == each} for each in ("wrong", "right")
        )
        print(
            f"{name} finds {len(listed & wrong)} of {len(wrong)} wrong references, "
            f"and accuses {len(listed & right)} of {len(right)} right ones."
        )


def make_problems(rng: random.Random) -> list[dict]:
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    starts = rng.sample(range(1, 95), EACH)
    kinds = {
        "count": [(f"{n}, {n + 1}, {n + 2}, {n + 3},", n + 4) for n in starts],
        "sum": [(f"10 + 2 = 12\n0 + 5 = 5\n{a} + {b} =", a + b) for a, b in rng.sample(pairs, EACH)],
        "product": [(f"10 x 2 = 20\n0 x 5 = 0\n{a} x {b} =", a * b) for a, b in rng.sample(pairs, EACH)],
    }
    rows = []
    for kind, problems in kinds.items():
        wrong = rng.sample(range(EACH), WRONG_OF_EACH)
        for index, (prompt, answer) in enumerate(problems):
            slip = rng.choice([-1, 1, 2, 10]) if index in wrong else 0
            labels = {"id": f"{kind}-{index}", "kind": kind, "reference": "wrong" if slip else "right"}
            rows.append(labels | {"prompt": prompt, "answer": answer + slip})
    return rows


def rl(*args: object) -> str:
    command = [sys.executable, "-m", "rl", *map(str, args)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=800).stdout.rstrip()
