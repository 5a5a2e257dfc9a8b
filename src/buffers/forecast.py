"""Predicts how a problem will go from how similar ones went, since most of a large dataset is untried."""

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..core.records import Problem
from .history import Floats

_DIMENSIONS = 512
_LONGEST_TEXT = 4000
_LONGEST_LABEL = 40
_WORD = re.compile(r"[\u3040-\u9fff]|\w+|\S")
_RIDGES = np.array([1e9, 10, 3, 1, 0.3])
"""The first leaves only the mean, for data whose text says nothing of its difficulty."""
_FEWEST_EXAMPLES = 4


def features_of(problem: Problem) -> Floats:
    """Its words, and its labels: lengths, task, environment and the short values in `info`."""
    prompt = problem.prompt
    contents = (each.get("content") if isinstance(each, Mapping) else each for each in _listed(prompt))
    text = "\n".join(map(str, contents))
    words = _WORD.findall(text[-_LONGEST_TEXT:].lower())
    sizes = {"prompt": len(text), "words": len(words), "answer": _words_in(problem.answer)}
    labels = [
        f"{name}/{steps}={round(steps * math.log2(size + 1))}"
        for name, size in sizes.items()
        for steps in (1, 8)
    ]
    info = problem.info if isinstance(problem.info, Mapping) else {}
    labels += _labels({**info, "/task": problem.task, "/environment": problem.environment})
    # A number's size tells more than its value.
    return _hashed("0" * len(word) if word.isdecimal() else word for word in words) + _hashed(labels)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _words_in(answer: object) -> int:
    return len(answer.split()) if isinstance(answer, str) else len(_listed(answer))


def _labels(values: Mapping[str, object]) -> Iterable[str]:
    for name, value in values.items():
        if isinstance(value, float):
            yield f"{name}={value:.1g}"
        elif isinstance(value, int):
            yield f"{name}={value:x}"
        elif isinstance(value, str) and len(value) <= _LONGEST_LABEL:
            yield f"{name}={value}"


def _hashed(terms: Iterable[str]) -> Floats:
    codes = np.array([zlib.crc32(term.encode(errors="replace")) for term in set(terms)], np.int64)
    signs = 1 - 2 * (codes >> 31)
    return np.bincount(codes % _DIMENSIONS, signs, _DIMENSIONS) / math.sqrt(max(len(codes), 1))


@dataclass(frozen=True)
class Forecast:
    """A ridge regression for each of some outcomes that lie between 0 and 1."""

    slopes: Floats
    intercepts: Floats

    @classmethod
    def fit(cls, features: Floats, outcomes: Floats, weights: Floats) -> Self:
        """Each outcome gets the ridge that best predicts the examples when they are left out in turn."""
        center, mean = (np.average(each, axis=0, weights=weights) for each in (features, outcomes))
        root = np.sqrt(weights)[:, None]
        x, y = root * (features - center), root * (outcomes - mean)
        # Whatever all prompts share, such as a long instruction, must not weaken what sets them apart.
        scale = (x**2).sum() / weights.sum()
        if len(weights) < _FEWEST_EXAMPLES or scale < 1e-9:
            return cls(np.zeros((features.shape[1], outcomes.shape[1])), mean)
        strengths, axes = np.linalg.eigh(x @ x.T / scale)
        along, errors = axes.T @ y, []
        for ridge in _RIDGES:
            kept = strengths / (strengths + ridge)
            leverage = axes**2 @ kept + weights / weights.sum()
            errors.append((((y - axes @ (kept[:, None] * along)) / (1 - leverage)[:, None]) ** 2).sum(axis=0))
        ridges = _RIDGES[np.round(errors, 9).argmin(axis=0)]
        slopes = x.T @ (axes @ (along / (strengths[:, None] + ridges))) / scale
        return cls(slopes, mean - center @ slopes)

    def __call__(self, features: Floats) -> Floats:
        return np.asarray(features @ self.slopes + self.intercepts).clip(0, 1)
