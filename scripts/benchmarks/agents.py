"""A step with a function agent, against one with an Environment that holds the same conversation."""

import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks._duel import MODEL, ROUNDS, run_ours
from benchmarks._figures import meets

PLAYERS = Path(__file__).with_name("_storytellers.py")
RUN = ["--model-name", MODEL, "--max-steps", "3", "--async-level", "0"]
RUN += ["--orchestrator.batch-size", "16", "--orchestrator.sampling.max-tokens", "8"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "stories.jsonl"
        rows = ({"prompt": f"Tell a long story about {count} cats."} for count in range(2, 66))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = {"id": str(PLAYERS), "args": {"dataset_name": str(data)}}
        sides = {
            "Environment": ["--orchestrator.environment", json.dumps(own)],
            "agent": ["--agent", f"{PLAYERS}:run", "--data", str(data), "--reward", f"{PLAYERS}:reward"],
        }
        ratios = []
        for number in range(ROUNDS):
            seconds = {}
            # In turns, so that a drift in the machine's speed favours neither.
            for name in sorted(sides, reverse=bool(number % 2)):
                print(name, flush=True)
                run = run_ours([*RUN, *sides[name]], lambda rows: False)
                seconds[name] = fmean(run.column("time/step")[1:])
            ratios.append(seconds["agent"] / seconds["Environment"])
    return meets("A step with the agent, as a share of the Environment's", ratios, at_most=1.2)
