"""The first steps of the shipped config, with 12 new tokens a rollout, here and in TRL."""

from benchmarks._duel import REVERSE_TEXT, compare_steps


def main() -> bool:
    return compare_steps([*REVERSE_TEXT, "--max-steps", "5"], target=8)
