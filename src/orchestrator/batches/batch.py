"""A released batch: every rollout that it settles, trained or not, and its metrics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev, stdev
from typing import Protocol

from ...core.records import Dropped, Group, Origin, Rollout, Sample
from ...trainer.config import AdvantageType
from ..config import OrchestratorConfig

TRAINED = "trained"
REPLAYED = "replayed"


@dataclass(frozen=True, slots=True)
class Entry:
    draw: int
    rollout: Rollout
    advantage: float | None
    status: str
    """`trained`, `replayed` if it is trained again, or why not."""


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
        return [Sample(entry.rollout, entry.advantage or 0.0) for entry in trained]


def make_batch(
    step: int,
    groups: Sequence[Group],
    dropped: Sequence[Dropped],
    metrics: Mapping[str, float],
    config: OrchestratorConfig,
    advantage: AdvantageType | None = "grpo",
    replayed: Sequence[Group] = (),
) -> Batch:
    entries = [entry for group in groups for entry in _released_entries(group, config, advantage)]
    entries += [
        replace(entry, status=REPLAYED)
        for group in replayed
        for entry in _released_entries(group, config, advantage)
        if entry.status == TRAINED
    ]
    entries += [
        Entry(drop.group.draw, rollout, None, rollout.error.kind if rollout.error else drop.reason)
        for drop in dropped
        for rollout in drop.group.rollouts
    ]
    statuses = Counter(entry.status for entry in entries)
    return Batch(
        step=step,
        entries=tuple(sorted(entries, key=lambda entry: entry.draw)),
        groups=len(groups),
        dropped=dict(Counter(drop.reason for drop in dropped)),
        metrics={
            **_reward_metrics(groups),
            **_completion_metrics(groups),
            "policy_lag/max": _largest_lag(step, [*groups, *replayed]),
            **{f"rollouts/{status}": count for status, count in sorted(statuses.items())},
            **metrics,
        },
    )


def _released_entries(group: Group, config: OrchestratorConfig, kind: AdvantageType | None) -> list[Entry]:
    advantage_of = advantage_function(kind, group.rollouts) if kind else lambda reward: None
    entries = []
    for rollout in group.rollouts:
        if rollout.reward is None:
            entries.append(
                Entry(group.draw, rollout, None, rollout.error.kind if rollout.error else "no_reward")
            )
        else:
            masked = config.mask_truncated_completions and rollout.finish_reason == "length"
            advantage = advantage_of(rollout.reward)
            entries.append(Entry(group.draw, rollout, advantage, "truncated" if masked else TRAINED))
    return entries


def _reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        values["reward/group_std"].append(pstdev(group.rewards))
        values["reward/no_spread_share"].append(len(set(group.rewards)) < 2)
        for rollout in group.rollouts:
            if rollout.reward is None:
                continue
            values["reward/mean"].append(rollout.reward)
            prefix = f"env/{rollout.environment}/" if rollout.environment else ""
            if prefix:
                values[f"{prefix}reward/mean"].append(rollout.reward)
            for name, score in rollout.scores.items():
                values[f"{prefix}score/{name}"].append(score)
    return {name: fmean(values[name]) for name in sorted(values)}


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


def advantage_function(kind: AdvantageType, group: Sequence[Rollout]) -> Callable[[float], float]:
    """Maps a reward in `group` to its advantage. Rollouts without a reward stay out of the baseline."""
    scored = [(rollout.reward, rollout.sampled_tokens) for rollout in group if rollout.reward is not None]
    rewards = [reward for reward, _ in scored]
    # Exactly zero: rounding in a mean would make the trainer compute a gradient of nothing.
    if len(set(rewards)) < 2:
        return lambda reward: 0.0
    mean = fmean(rewards)
    match kind:
        case "grpo":
            spread = stdev(rewards) + 1e-4
            return lambda reward: (reward - mean) / spread
        case "drgrpo":
            return lambda reward: reward - mean
        case "drgrpo-negclipped":
            return lambda reward: max(reward - mean, 0.0)
        case "rloo":
            return lambda reward: (reward - mean) * len(rewards) / (len(rewards) - 1)
        case "opo":
            tokens = sum(length for _, length in scored)
            baseline = sum(reward * length for reward, length in scored) / tokens if tokens else mean
            return lambda reward: reward - baseline
