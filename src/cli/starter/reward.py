"""The reward. To try it without a model:

rl problems problems.jsonl --grade --reward reward.py:reward
"""

from difflib import SequenceMatcher


def reward(completion: str, answer: str) -> float:
    """Higher is better. Partial credit gives a weak model something to learn from."""
    return SequenceMatcher(None, completion.strip().lower(), answer.lower()).ratio()
