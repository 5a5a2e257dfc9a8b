"""A run reduced to its buffer: problems with known pass rates, and the calls that the orchestrator makes."""

import json
import random
from dataclasses import dataclass, field

from datasets import Dataset, load_from_disk
from pydantic import TypeAdapter

from rl.buffers.base import Buffer
from rl.buffers.config import BufferConfig
from rl.buffers.factory import build_buffer
from rl.core.records import Failure, Group, Origin, Problem, Rollout, Trace
from rl.data.problems import ProblemSet

ORIGIN = Origin("run", "tokenizer")


def read_problem(problem_id, row):
    return Problem(problem_id, row["prompt"], info=dict(row), environment=row.get("environment"))


def dataset_of(size, **columns):
    """Problems p0, p1, ... that are solved never, sometimes or always."""
    names = [f"p{n}" for n in range(size)]
    rates = [(0.0, 0.3, 0.5, 0.7, 1.0)[n % 5] for n in range(size)]
    return Dataset.from_dict({"id": names, "prompt": names, "rate": rates} | columns)


def buffer_of(dataset, kind="simple", *, shares=None, seed=0, origin=ORIGIN, **options):
    config = TypeAdapter(BufferConfig).validate_python({"type": kind, **options})
    return build_buffer(config, ProblemSet(dataset, read_problem, shares), seed=seed, origin=origin)


def group_of(problem_id, rewards, draw=0, version=0, **fields):
    trace = Trace((1, 2, 3), (False, True, True), (0.0, -0.1 - draw / 7, -1e-9))
    origin = Origin(ORIGIN.run_id, ORIGIN.tokenizer, version)
    rollouts = []
    for reward in rewards:
        error = Failure("reward_error", "no") if reward is None else None
        rollouts.append(
            Rollout(problem_id, "q", "é\ud800", (trace,), 1.0, "stop", origin, reward, error, **fields)
        )
    return Group(draw, problem_id, tuple(rollouts))


def saved_rows(buffer, folder):
    buffer.save(folder)
    return {row["problem_id"]: row for row in load_from_disk(folder / "buffer")}


def metadata_of(rows):
    return {problem_id: json.loads(row["metadata"]) for problem_id, row in rows.items()}


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Simulation:
    buffer: Buffer
    groups: int = 4
    steps: int = 0
    draws: int = 0
    log: list = field(default_factory=list)
    dropped: list = field(default_factory=list)
    trained: list = field(default_factory=list)
    replayed: list = field(default_factory=list)
    max_age: int = 1

    def run(self, steps):
        for _ in range(steps):
            for _ in self.calls():
                pass
        return self

    def calls(self):
        """One step, pausing wherever a checkpoint may be taken."""
        self.dropped += self.buffer.expire(self.steps - self.max_age)
        yield
        limit = self.draws + 16 * self.groups
        while self.draws < limit and (count := self.buffer.draws_needed(self.groups)):
            problems = self.buffer.sample_problems(count)
            plans = {number: self.buffer._plan_draw(problem) for number, problem in enumerate(problems)}
            self.log += [problems, tuple(plans.values())]
            yield
            groups = [self._score(self.buffer.problem(problems[at].id), plan) for at, plan in plans.items()]
            self.dropped += self.buffer.update(groups)
            yield
        release = self.buffer.release(self.groups)
        self.trained += release.fresh
        self.replayed += release.replayed
        yield
        self.log.append(self.buffer.take_metrics())
        self.steps += 1

    def _score(self, problem, plan):
        rng = random.Random(self.draws)
        broken = rng.random() < 0.05
        rate = 0.5 if plan.help else problem.info["rate"]
        rewards = [None if broken else float(rng.random() < rate) for _ in range(7)]
        self.draws += 1
        return group_of(problem.id, rewards, self.draws - 1, self.steps, help_tokens=int(bool(plan.help)))
