"""Prompts of 32 tokens with 128 new ones, where sharing saves little, here and in TRL."""

from benchmarks._stories import compare_stories


def main() -> bool:
    return compare_stories(prompt_tokens=32, new_tokens=128, steps=2, target=3)
