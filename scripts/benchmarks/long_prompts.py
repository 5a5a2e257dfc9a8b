"""Prompts of 512 tokens with 16 new ones, in groups of 8, here and in TRL."""

from benchmarks._stories import compare_steps


def main() -> bool:
    # All 32 rollouts in one pass would need more than 24 GB in TRL.
    return compare_steps(prompt_tokens=512, new_tokens=16, steps=3, trl_rows=8, target=6)
