"""The shipped config, from launch to a 5-step mean reward of 0.80, here and in TRL."""

from statistics import fmean

from benchmarks._duel import REVERSE_TEXT, duel, fastest_trl, memory_meets_target
from benchmarks._figures import meets

SEEDS, MOST_STEPS, FIRST_STEPS = (0, 1, 2), 60, 10


def has_learned(rows: list[dict]) -> bool:
    return len(rows) >= FIRST_STEPS and fmean(row["reward/mean"] for row in rows[-5:]) >= 0.8


def main() -> bool:
    duels, trl = [], fastest_trl(REVERSE_TEXT)
    for seed in SEEDS:
        print(f"Seed {seed}", flush=True)
        args = [*REVERSE_TEXT, "--seed", str(seed), "--max-steps", str(MOST_STEPS)]
        duels.append(duel(args, trl, is_done=has_learned))
    both_learned = all(has_learned(side.rows) for sides in duels for side in sides)
    if not both_learned:
        print(f"A run fell short of the reward in {MOST_STEPS} steps, so its time is a lower bound.")
    first = [[sum(side.column("time/step")[:FIRST_STEPS]) for side in sides] for sides in duels]
    to_reward = [theirs.wall_seconds / ours.wall_seconds for ours, theirs in duels]
    verdicts = [
        meets(f"Speed over the first {FIRST_STEPS} steps", [b / a for a, b in first], at_least=4),
        meets("Speed from launch to the reward", to_reward, at_least=8),
        memory_meets_target(duels),
    ]
    return both_learned and all(verdicts)
