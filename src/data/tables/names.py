"""Column names as people type them."""

import re
import unicodedata

PROMPT_NAMES = ("prompt", "question", "problem", "messages", "conversations", "conversation")

FLAG = "--orchestrator.environment.args."
"""How the flags that say how to read a table begin."""


def fold_name(name: str) -> str:
    """`Ground Truth` as `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
