"""A step with a function agent, against one with an Environment that holds the same conversation."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks._duel import MODEL, run_ours
from benchmarks._figures import meets, spread

PLAYERS = Path(__file__).with_name("_storytellers.py")
RUN = ["--model-name", MODEL, "--max-steps", "7", "--async-level", "0"]
RUN += ["--orchestrator.batch-size", "16", "--orchestrator.sampling.max-tokens", "8"]
RUN += ["--trainer.threads", "1", "--inference.threads", "1"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "stories.jsonl"
        rows = ({"prompt": f"Tell a long story about {count} cats."} for count in range(2, 66))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = {"id": str(PLAYERS), "args": {"dataset_name": str(data)}}
        sides = [
            ["--orchestrator.environment", json.dumps(own)],
            ["--agent", f"{PLAYERS}:run", "--data", str(data), "--reward", f"{PLAYERS}:reward"],
        ]
        # Side by side on a thread each, so that both meet the same drift in the machine's speed.
        with ThreadPoolExecutor(2) as pool:
            runs = list(pool.map(lambda side: run_ours([*RUN, *side], lambda rows: False), sides))
    # In its first step a run takes its memory, and in its last it may have the machine to itself.
    seconds = [run.column("time/step")[1:-1] for run in runs]
    for name, run, steps in zip(("Environment", "agent"), runs, seconds, strict=True):
        sampling = run.column("time/sample")[1:-1]
        print(f"With the {name}: {spread(steps)} s a step, of which {spread(sampling)} s are sampling.")
    ratios = [agent / environment for environment, agent in zip(*seconds, strict=True)]
    return meets("A step with the agent, as a share of the Environment's", ratios, at_most=1.2)
