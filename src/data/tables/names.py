"""Column names as people type them."""

import re
import unicodedata

PROMPT_NAMES = ("prompt", "question", "problem", "messages")


def fold_name(name: str) -> str:
    """`Ground Truth` as `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
