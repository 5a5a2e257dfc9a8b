"""Prompts of 512 tokens with 16 new ones, in groups of 8, here and in TRL."""

from benchmarks._stories import compare_stories


def main() -> bool:
    return compare_stories(prompt_tokens=512, new_tokens=16, steps=2, target=6)
