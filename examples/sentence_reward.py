"""A reward of your own. Try it, without a model:

rl problems examples/sentences.jsonl --grade --reward examples/sentence_reward.py:follows_rules
"""

import re


def follows_rules(completion: str, info: dict) -> dict[str, float]:
    """Name only the arguments that you need. Each score is logged, and `reward` is what is trained on."""
    words = re.findall(r"[\w']+", completion.lower())
    uses_word = float(info["word"] in words)
    # With a lower bound too, or the best answer would be the one word alone.
    right_length = float(4 <= len(words) <= info["max_words"])
    return {"reward": (uses_word + right_length) / 2, "uses_word": uses_word, "right_length": right_length}
