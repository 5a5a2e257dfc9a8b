"""What a new reward changes: the scores, and the rankings within groups, which training follows."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Any

from ...core.records import Score
from ..conversations import excerpt
from ..report.run_files import question
from .replay import Failed, Regraded, RegradedGroup, Skipped

_RANKINGS = {
    "same": "rank their rollouts as before",
    "reversed": "now prefer a rollout to one that was better",
    "gained": "had equal rewards, and now teach something",
    "lost": "now have equal rewards, and teach nothing",
    "ties": "only gain or lose a tie",
}


@dataclass(frozen=True, slots=True)
class Change:
    step: int
    held_out: bool
    problem_id: str
    prompt: Any
    answer: Any
    completion: str
    before: float | None
    after: float | None
    reason: str
    """The new grader's, or why it failed."""


@dataclass
class Means:
    """Over what has a reward on both sides."""

    count: int = 0
    before: float = 0.0
    after: float = 0.0

    def add(self, before: float, after: float) -> None:
        self.count += 1
        self.before += (before - self.before) / self.count
        self.after += (after - self.after) / self.count


@dataclass
class Comparison:
    most_examples: int
    groups: int = 0
    rewards: Means = field(default_factory=Means)
    moves: Counter[str] = field(default_factory=Counter)
    rankings: Counter[str] = field(default_factory=Counter)
    held_out: defaultdict[int, Means] = field(default_factory=lambda: defaultdict(Means))
    skipped: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    first_failure: str = ""
    notes: list[str] = field(default_factory=list)
    _examples: dict[str, list[tuple[float, int, Change]]] = field(
        default_factory=lambda: {"rose": [], "fell": []}
    )

    def add(self, group: RegradedGroup) -> list[Change]:
        """Returns the group's rollouts whose reward is another now."""
        pairs = [
            (before, after)
            for each in group.rollouts
            if (before := each.old.reward) is not None and (after := each.reward) is not None
        ]
        for each in group.rollouts:
            if isinstance(each.new, Skipped):
                self.skipped[each.new.why] += 1
            elif isinstance(each.new, Failed):
                self.failed += 1
                self.first_failure = self.first_failure or each.new.message
        changes = [_change(group, each) for each in group.rollouts if _has_changed(each)]
        if group.logged.draw is not None:
            self._add_trained(group, pairs, changes)
        elif pairs:
            self.held_out[group.logged.step].add(*map(fmean, zip(*pairs, strict=True)))
        return changes

    def _add_trained(
        self, group: RegradedGroup, pairs: list[tuple[float, float]], changes: list[Change]
    ) -> None:
        self.groups += any(each.reward is not None for each in group.rollouts)
        for pair in pairs:
            self.rewards.add(*pair)
        if len(pairs) > 1:
            self.rankings[_ranking(pairs)] += 1
        largest: dict[str, tuple[float, int, Change]] = {}
        for change in changes:
            if change.after is not None and change.before is None:
                self.moves["first_reward"] += 1
            elif change.after is not None and change.before is not None:
                way, size = (
                    "rose" if change.after > change.before else "fell",
                    abs(change.after - change.before),
                )
                self.moves[way] += 1
                if way not in largest or size > largest[way][0]:
                    largest[way] = size, self.groups, change
        # One of a group, whose rollouts tend to be alike.
        for way, example in largest.items():
            self._examples[way] = heapq.nlargest(self.most_examples, [*self._examples[way], example])

    def figures(self) -> dict[str, Any]:
        return {
            "groups": self.groups,
            "reward": asdict(self.rewards),
            **{name: self.moves[name] for name in ("rose", "fell", "first_reward")},
            "rankings": {name: self.rankings[name] for name in _RANKINGS},
            "held_out": {step: asdict(means) for step, means in self.held_out.items()},
            "skipped": dict(self.skipped),
            "failed": self.failed,
            "notes": self.notes,
        }

    def describe(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        rewards, moves = self.rewards, self.moves
        yield f"Scored {rewards.count + moves['first_reward']:,} rollouts of {self.groups:,} groups again."
        if rewards.count:
            same = rewards.count - moves["rose"] - moves["fell"]
            yield f"  mean reward  {rewards.before:.3f} -> {rewards.after:.3f}"
            yield f"  rollouts     {moves['rose']:,} rose, {moves['fell']:,} fell, {same:,} stayed"
        if moves["first_reward"]:
            yield f"  {moves['first_reward']:,} rollouts had no reward, and now have one."
        if self.rankings:
            yield "Training follows the ranking within each group:"
            yield from (
                f"  {self.rankings[name]:>7,} {text}"
                for name, text in _RANKINGS.items()
                if self.rankings[name]
            )
        if steps := sorted(self.held_out):
            yield "Held-out reward:"
            for step in dict.fromkeys([steps[0], steps[len(steps) // 2], steps[-1]]):
                means = self.held_out[step]
                yield f"  step {step:<6} {means.before:.3f} -> {means.after:.3f} on {means.count:,} problems"
        yield from (f"Left out: {count:,} rollouts {why}." for why, count in self.skipped.items())
        yield from self.notes
        for way, examples in self._examples.items():
            for _, _, change in examples:
                move = f"{way} from {change.before:g} to {change.after:g}"
                yield f"\n{change.problem_id}, step {change.step}: {move}"
                fields = {
                    "prompt": question(change.prompt),
                    "answer": change.answer,
                    "completion": change.completion,
                    "reason": change.reason,
                }
                yield from (
                    f"  {name:<10} {excerpt(str(text), 13)}"
                    for name, text in fields.items()
                    if text not in (None, "")
                )


def _order(one: float, other: float) -> int:
    return 0 if math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-12) else 1 if one > other else -1


def _ranking(rewards: list[tuple[float, float]]) -> str:
    orders = {(_order(a[0], b[0]), _order(a[1], b[1])) for a, b in combinations(rewards, 2)}
    if all(before == after for before, after in orders):
        return "same"
    if any(before * after < 0 for before, after in orders):
        return "reversed"
    if not any(before for before, _ in orders):
        return "gained"
    return "ties" if any(after for _, after in orders) else "lost"


def _has_changed(rollout: Regraded) -> bool:
    before, after = rollout.old.reward, rollout.reward
    if before is None or after is None:
        return before != after and not isinstance(rollout.new, Skipped)
    return bool(_order(before, after))


def _change(group: RegradedGroup, rollout: Regraded) -> Change:
    logged, old, new = group.logged, rollout.old, rollout.new
    return Change(
        step=logged.step,
        held_out=logged.draw is None,
        problem_id=logged.problem_id,
        prompt=old.row.get("prompt"),
        answer=group.problem and group.problem.answer,
        completion=old.completion,
        before=old.reward,
        after=rollout.reward,
        reason=new.reason if isinstance(new, Score) else new.message if isinstance(new, Failed) else "",
    )
