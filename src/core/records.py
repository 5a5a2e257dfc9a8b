"""The nouns of the system, in the order that a problem meets them on its way to a gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, Literal

Message = dict[str, Any]
"""A chat message in OpenAI's shape: a `role`, its `content`, and perhaps `tool_calls`."""

Prompt = str | list[Message]

FinishReason = Literal["stop", "length", "error"]

FailureKind = Literal[
    "prompt_too_long", "request_failed", "environment_error", "agent_error", "reward_error", "timeout"
]

LARGEST_REWARD = 1e30
"""Beyond it, sums and squares of rewards overflow, and so does an advantage in float32."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One row of a dataset. `prompt` is the user's raw text, before any instruction is added."""

    id: str
    prompt: Prompt
    answer: Any = None
    task: str = "default"
    info: Mapping[str, Any] = field(default_factory=dict)
    environment: str | None = None
    """Which environment it belongs to, in a run that has several."""
    raw_prompt: bool = False
    """Whether the text of its messages goes to the model as it is, without the chat template."""


@dataclass(frozen=True, slots=True)
class Help:
    """The model's first turn begins with the first `share` of the tokens of a success."""

    success: str
    share: float
    is_sampled: bool = False
    """Whether the model wrote it, and so with the markers of its chat format."""


@dataclass(frozen=True, slots=True)
class DrawPlan:
    """How a buffer wants one draw to be sampled."""

    help: Help | None = None
    may_stop_early: bool = False
    """Whether the second half of the group is left out if the first half's rewards are all equal."""


@dataclass(frozen=True, slots=True)
class RolloutRequest:
    """One attempt to be made at a problem."""

    problem: Problem
    seed: int = 0
    temperature: float = 1.0
    max_tokens: int | None = None
    """The most new tokens in one turn. None allows whatever the sequence has room for."""
    step: int = 0
    """How many steps precede the one that it is drawn for. In an evaluation, the step that is evaluated."""
    top_p: float = 1.0
    """For evaluation only: a cut-off distribution is not the one that is trained."""
    stop: tuple[str, ...] = ()
    """Each of these ends a turn."""
    is_training: bool = False
    help: Help | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Completion:
    """What the server sampled for one turn. The ids include the end token; the text does not."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    text: str
    finish_reason: FinishReason
    reasoning: str | None = None
    """From a chat endpoint that returns it apart from the text."""
    tool_calls: tuple[Message, ...] = ()
    """From a chat endpoint that was given tools."""
    turn: Mapping[str, Any] | None = None
    """Its parts, from a server of ours whose chat format read them."""
    usage: Usage | None = None
    """From a chat endpoint, which gives no ids to count."""


@dataclass(frozen=True, slots=True)
class Trace:
    """One unbroken token sequence, exactly as the sampler saw and extended it."""

    token_ids: tuple[int, ...]
    trainable: tuple[bool, ...]
    """True for the tokens that the policy sampled. Never true for the first."""
    logprobs: tuple[float, ...]
    """The sampler's logprob of each token after temperature, and 0 where it is not trainable."""


@dataclass(frozen=True, slots=True)
class Branch:
    """One of an agent's conversations. A message that was sampled in it has its number of `tokens`."""

    messages: tuple[Message, ...]
    """Those that follow the shared ones."""
    parent: int | None = None
    """The index of the earlier branch that it begins like."""
    shared: int = 0
    """How many messages it has in common with that branch."""


@dataclass(frozen=True, slots=True)
class Origin:
    """What made a rollout. Token ids and logprobs mean nothing apart from it."""

    run_id: str = ""
    tokenizer: str = ""
    """A fingerprint of the vocabulary."""
    policy_version: int = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a rollout has no reward."""

    kind: FailureKind
    message: str


@dataclass(frozen=True, slots=True)
class Reading:
    """A rollout's last turn, as the model's chat format took it apart for the grader."""

    reasoning: str
    content: str


@dataclass(frozen=True, slots=True)
class Rollout:
    """One finished attempt. It has either a finite `reward` or an `error`, never both."""

    problem_id: str
    prompt: Prompt
    completion: str
    traces: tuple[Trace, ...]
    """One, unless a template rewrote earlier turns or an agent branched; none if nothing was sampled."""
    temperature: float
    finish_reason: FinishReason
    origin: Origin
    reward: float | None = None
    error: Failure | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    """The named parts of the reward."""
    environment: str | None = None
    branches: tuple[Branch, ...] = ()
    """What an agent and the model said. `completion` is then the answer that was graded."""
    messages: tuple[Message, ...] = ()
    """All that follows the opening, if that is more than one turn. `completion` then joins them."""
    reading: Reading | None = None
    """Only where `<think>` tags in the last turn's text would not give the same."""
    reason: str = ""
    """What the grader said of it."""
    help_tokens: int = 0
    """How many tokens at the start of `completion` were given as help. They are not trained."""

    @property
    def sampled_tokens(self) -> int:
        return sum(sum(trace.trainable) for trace in self.traces)


def conversation_of(rollout: Rollout) -> dict[str, Any]:
    """As JSON, whatever it holds of what was said besides `completion`."""
    parts = {
        "branches": [asdict(branch) for branch in rollout.branches],
        "messages": list(rollout.messages),
        "reading": rollout.reading and asdict(rollout.reading),
    }
    return {name: part for name, part in parts.items() if part}


@dataclass(frozen=True, slots=True)
class Group:
    """The rollouts of one draw of one problem. They share a baseline."""

    draw: int
    """Counts the run's draws from 0."""
    problem_id: str
    rollouts: tuple[Rollout, ...]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def mean_reward(self) -> float | None:
        rewards = self.rewards
        return fmean(rewards) if rewards else None

    @property
    def origin(self) -> Origin:
        return self.rollouts[0].origin

    @property
    def had_help(self) -> bool:
        return any(rollout.help_tokens for rollout in self.rollouts)


@dataclass(frozen=True, slots=True)
class Dropped:
    """A group that will never be trained, and why: `too_easy`, `stale`, `no_reward`, ..."""

    group: Group
    reason: str


@dataclass(frozen=True, slots=True)
class Sample:
    """A rollout as the trainer gets it."""

    rollout: Rollout
    advantage: float
    draw: int = 0
    teacher_logprobs: tuple[float, ...] = ()
    """One for each sampled token, if the teacher is a server."""


@dataclass(frozen=True, slots=True)
class Score:
    """A reward, and named parts that are logged beside it."""

    reward: float
    parts: Mapping[str, float] = field(default_factory=dict)
    reason: str = field(default="", compare=False)
    """Why, in words. It is logged with the rollout."""
