"""A released batch: every rollout that it settles, trained or not, and its metrics."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev
from typing import Protocol

from ...core.records import Dropped, Group, Origin, Rollout, Sample
from ..config import OrchestratorConfig
from .advantages import AdvantageFunction

TRAINED = "trained"
REPLAYED = "replayed"


@dataclass(frozen=True, slots=True)
class Entry:
    draw: int
    rollout: Rollout
    advantage: float | None
    status: str
    """`trained`, `replayed` if it is trained again, or why not."""
    length_penalty: float = 0.0
    """Kept beside the rollout, whose own reward is all that the buffer and the reward's metrics see."""

    @property
    def trained_reward(self) -> float | None:
        return None if self.rollout.reward is None else self.rollout.reward + self.length_penalty


@dataclass(frozen=True, slots=True)
class Batch:
    """Fixed at its release, so that it trains as it was sampled whatever a resume changes."""

    step: int
    entries: tuple[Entry, ...]
    groups: int
    """How many draws it trains for the first time."""
    dropped: Mapping[str, int]
    """How many further groups were dropped while this batch was filled, by reason."""
    metrics: Mapping[str, float]

    @property
    def samples(self) -> list[Sample]:
        trained = (entry for entry in self.entries if entry.status in (TRAINED, REPLAYED))
        return [
            Sample(replace(e.rollout, reward=e.trained_reward), e.advantage or 0.0, e.draw) for e in trained
        ]


def make_batch(
    step: int,
    groups: Sequence[Group],
    dropped: Sequence[Dropped],
    config: OrchestratorConfig,
    advantage: AdvantageFunction | None,
    replayed: Sequence[Group] = (),
) -> Batch:
    """Raises `AdvantageFailed`."""
    entries: list[Entry] = []
    figures: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        own, custom = _released_entries(group, config, advantage)
        entries += own
        for name, value in custom.items():
            figures[name].append(value)
    if config.length_penalty:
        figures["reward/length_penalty"] = [e.length_penalty for e in entries if e.rollout.reward is not None]
    entries += [
        replace(entry, status=REPLAYED)
        for group in replayed
        for entry in _released_entries(group, config, advantage)[0]
        if entry.status == TRAINED
    ]
    entries += [
        Entry(drop.group.draw, rollout, None, rollout.error.kind if rollout.error else drop.reason)
        for drop in dropped
        for rollout in drop.group.rollouts
    ]
    if not config.has_reward:
        # The zeros that stand in for rewards on the way through the buffer are nobody's verdict.
        entries = [replace(entry, rollout=replace(entry.rollout, reward=None)) for entry in entries]
    if left_out := sum(max(0, config.rollouts_per_example - len(group.rollouts)) for group in groups):
        figures["rollouts/not_sampled"] = [left_out]
    statuses = Counter(entry.status for entry in entries)
    return Batch(
        step=step,
        entries=tuple(sorted(entries, key=lambda entry: entry.draw)),
        groups=len(groups),
        dropped=dict(Counter(drop.reason for drop in dropped)),
        metrics={
            **_reward_metrics(groups if config.has_reward else ()),
            **{name: sum(values) / len(values) for name, values in figures.items()},
            **_completion_metrics(groups),
            "policy_lag/max": _largest_lag(step, [*groups, *replayed]),
            **{f"rollouts/{status}": count for status, count in sorted(statuses.items())},
        },
    )


def _released_entries(
    group: Group, config: OrchestratorConfig, advantage: AdvantageFunction | None
) -> tuple[list[Entry], Mapping[str, float]]:
    """And the advantage function's metrics. Rollouts without a reward stay out of the baseline."""
    entries = [_entry(group.draw, rollout, config) for rollout in group.rollouts]
    if advantage is None:
        return entries, {}
    scored = {at: entry for at, entry in enumerate(entries) if entry.rollout.reward is not None}
    rewards = [entry.trained_reward or 0.0 for entry in scored.values()]
    values, metrics = advantage(
        rewards, [entry.rollout for entry in scored.values()], group_size=len(entries)
    )
    for at, value in zip(scored, values, strict=True):
        entries[at] = replace(entries[at], advantage=value)
    return entries, metrics


def _entry(draw: int, rollout: Rollout, config: OrchestratorConfig) -> Entry:
    if rollout.reward is None:
        return Entry(draw, rollout, None, rollout.error.kind if rollout.error else "no_reward")
    masked = config.mask_truncated_completions and rollout.finish_reason == "length"
    penalty, tokens = config.length_penalty, rollout.help_tokens + rollout.sampled_tokens
    lost = penalty.of(tokens, config.sampling.max_tokens) if penalty else 0.0
    return Entry(draw, rollout, None, "truncated" if masked else TRAINED, lost)


def _reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    values: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    size = max((len(group.rollouts) for group in groups), default=0)
    for group in groups:
        values["reward/group_std"].append((pstdev(group.rewards), 1))
        values["reward/no_spread_share"].append((len(set(group.rewards)) < 2, 1))
        for rollout in group.rollouts:
            # A group that stopped early counts like a whole one.
            for name, value in _rewards_of(rollout).items():
                values[name].append((value, size / len(group.rollouts)))
    return {name: fmean(*zip(*values[name], strict=True)) for name in sorted(values)}


def _rewards_of(rollout: Rollout) -> dict[str, float]:
    if rollout.reward is None:
        return {}
    if rollout.help_tokens:
        return {"help/reward/mean": rollout.reward, "help/mean_tokens": rollout.help_tokens}
    prefix = f"env/{rollout.environment}/" if rollout.environment else ""
    scores = {f"{prefix}score/{name}": score for name, score in rollout.scores.items()}
    return {"reward/mean": rollout.reward, f"{prefix}reward/mean": rollout.reward, **scores}


def _completion_metrics(groups: Sequence[Group]) -> dict[str, float]:
    scored = [rollout for group in groups for rollout in group.rollouts if rollout.reward is not None]
    return {
        "completion/mean_tokens": fmean(rollout.sampled_tokens for rollout in scored),
        "completion/truncated_share": fmean(rollout.finish_reason == "length" for rollout in scored),
    }


def _largest_lag(step: int, groups: Sequence[Group]) -> int:
    scored = (rollout for group in groups for rollout in group.rollouts if rollout.reward is not None)
    return max(step - 1 - rollout.origin.policy_version for rollout in scored)


class BatchSource(Protocol):
    @property
    def samples_the_policy(self) -> bool:
        """Whether the server must hold the latest weights while a batch is made."""

    @property
    def batches(self) -> Sequence[Batch]:
        """Those that are ready and not yet trained, the next step's first."""

    async def sample_batch(self, step: int, origin: Origin) -> None:
        """Add the batch for `step` to `batches`. May be cancelled and called again."""

    def take(self) -> Batch:
        """Remove the first batch, now that it has been trained."""
