"""Data files and reward functions, written on the spot."""

import asyncio
import json
import textwrap
from contextlib import closing

import pytest

from rl.orchestrator.rewards.functions import Attempt


@pytest.fixture(autouse=True)
def table_cache(tmp_path_factory, monkeypatch):
    """Import this into a test module to keep its tables out of the user's cache."""
    import datasets

    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_grader(folder, source):
    """The spec of the function `grade` in `source`."""
    (folder / "grader.py").write_text(textwrap.dedent(source))
    return f"{folder / 'grader.py'}:grade"


def open_rubric(reward, *, workers=2, timeout=60):
    from rl.orchestrator.environments.config import QAArgs
    from rl.orchestrator.rewards.rubric import Rubric

    return closing(Rubric(QAArgs(dataset_name="-", reward=reward).reward, workers=workers, timeout=timeout))


def grade(rubric, *completions, answer=None):
    """The reward of each completion, or the message of its failure."""
    verdicts = asyncio.run(rubric.score([Attempt("Why?", text, answer=answer) for text in completions]))
    return [str(verdict) if isinstance(verdict, Exception) else verdict.reward for verdict in verdicts]


def reasons(rubric, *completions, answer=None):
    verdicts = asyncio.run(rubric.score([Attempt("Why?", text, answer=answer) for text in completions]))
    return [verdict.reason for verdict in verdicts]
