"""The class that a task is written against, and the two records that its methods see."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ...core.records import Message, Problem, Score
from ...data.columns import read_problem
from ...model.chat.turns import Turn

if TYPE_CHECKING:
    from datasets import Dataset

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]
Rows: TypeAlias = "Dataset | Iterable[Mapping[str, Any]]"


Verdict: TypeAlias = float | Mapping[str, float] | Score | None
"""A mapping's `reward` entry is the reward; without one, its entries are summed. None is no reward."""

Reply: TypeAlias = str | Message | Sequence[Message] | None
"""Text is a user message. None ends the episode."""


@dataclass(slots=True)
class Episode:
    """One rollout while it is played. No other rollout sees it."""

    problem: Problem
    messages: list[Message] = field(default_factory=list)
    """The whole conversation so far, from the opening messages on."""
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    """Seeded from the request. Draw from nothing else, and a resumed run plays the same episodes."""
    state: dict[str, Any] = field(default_factory=dict)
    """The environment's own notes on this episode."""
    completion: str = ""
    """The text of the model's latest turn."""
    completion_ids: tuple[int, ...] = ()
    """The ids of that turn. Empty from an endpoint that returns none."""
    turns: int = 0
    """How many turns the model has taken."""
    truncated: bool = False
    """Whether the latest turn was cut off, or the conversation ran out of room."""
    step: int = 0
    """How many steps precede the one that it is drawn for. In an evaluation, the step that is evaluated."""
    is_training: bool = False
    """Whether it is drawn for a batch, and not for an evaluation."""
    last_turn: Turn | None = None
    """`completion`, as the model's chat format has read it."""

    @property
    def reasoning(self) -> str:
        """The reasoning in `completion`, in whatever form the model writes it."""
        return self._turn.reasoning or ""

    @property
    def content(self) -> str:
        """`completion` without its reasoning and tool calls. Reasoning that was cut off leaves nothing."""
        return self._turn.content

    @property
    def _turn(self) -> Turn:
        turn = self.last_turn
        return turn if turn and turn.text == self.completion else Turn.from_text(self.completion)


class Environment:
    """A task: its problems, its side of the conversation, and its reward.

    Write `dataset` and `score`; the rest is optional. `messages`, `respond`, `score`, `score_group` and
    tools may be plain or async. Many episodes are in play at once, plain methods on threads of their
    own, so keep what changes in `episode.state` and not on `self`.
    """

    tools: Sequence[Callable[..., Any]] = ()
    """Functions that the model may call. Their names, type hints and docstrings describe them to it."""

    max_turns: int = 10
    """The most turns that the model gets in one episode."""

    def dataset(self) -> Rows:
        """The problems to train on: a `datasets.Dataset`, or dicts with a `prompt`."""
        raise NotImplementedError

    def eval_dataset(self) -> Rows | None:
        """The problems held out for evaluation, if the task has its own."""
        return None

    def problem(self, problem_id: str, row: Mapping[str, Any]) -> Problem:
        """Read one row by its own keys: it may come from a checkpoint instead of from `dataset`."""
        return read_problem(problem_id, row)

    def messages(self, problem: Problem) -> MaybeAsync[list[Message]]:
        """The messages that open an episode. Instructions belong here, not in the rows."""
        if isinstance(problem.prompt, str):
            return [{"role": "user", "content": problem.prompt}]
        return list(problem.prompt)

    def respond(self, episode: Episode) -> MaybeAsync[Reply]:
        """Answer the model's latest turn, or return None to end the episode.

        It sees every turn that calls no tool: also one that was cut off, and the last one allowed.
        """
        return None

    def score(self, episode: Episode) -> MaybeAsync[Verdict]:
        """The reward of a finished episode. If this raises, the rollout has no reward and is not trained."""
        raise NotImplementedError

    def score_group(self, episodes: Sequence[Episode]) -> MaybeAsync[Sequence[Verdict | Exception]]:
        """Instead of `score`: one verdict for each finished episode of one problem, in order.

        An exception in the place of a verdict fails that rollout alone.
        """
        raise NotImplementedError

    @property
    def scores_groups(self) -> bool:
        """Whether `score_group` is called instead of `score`."""
        return type(self).score_group is not Environment.score_group

    def close(self) -> MaybeAsync[None]:
        """Release whatever the environment holds."""
        return None
