"""One regrading, from the command's words to the corrected buffer."""

import asyncio
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console
from rich.progress import track

from ...buffers.storage.export import check_destination, write_history
from ...buffers.storage.reading import read_groups, read_history
from ...core.concurrency import map_bounded
from ...core.errors import RunError, UserError
from ...core.records import Group, Origin, Reading, Rollout
from ...core.stateful import Slot
from ...data.ids import problem_ids
from ...data.problems import ProblemSet
from ...orchestrator.batches.queue import waiting_entries
from ...orchestrator.batches.run_log import rollout_row
from ...orchestrator.checkpoint.manifest import read_manifest
from ...orchestrator.checkpoint.problems import read_rows
from ...orchestrator.checkpoint.store import stage_folders
from ...orchestrator.environments.config import QAArgs, QAConfig
from ...orchestrator.environments.factory import environment_name
from ...orchestrator.environments.graders import fingerprint
from ...orchestrator.rewards.rubric import Rubric
from ...orchestrator.standalone import find_tokenizer
from ..logged import LoggedGroup, Logs, groups_in, read_logs
from ..settings.resolve import read_layers
from ..settings.saved_task import SavedTask
from .changes import Comparison
from .replay import Regraded, RegradedGroup, Regrader

_GROUPS_AT_ONCE = 32
_HOPELESS_ROLLOUTS = 64
"""If this many fail before any gets a reward, the rest are not worth the wait."""


def regrade_run(
    words: Sequence[str],
    rewards: Sequence[str],
    out: Path | None,
    changes: Path | None,
    *,
    examples: int,
    trust_code: bool,
) -> Comparison:
    if not words or words[0].startswith(("-", "@")):
        raise UserError("Name the run or the checkpoint first: rl regrade RUN --reward REWARD.")
    path, args = Path(words[0]).expanduser(), _reward_args(rewards)
    saved = SavedTask.open(path, read_layers(words[1:]), trust_code=trust_code)
    settings, logs = saved.config.orchestrator, Logs.of(path, saved.checkpoint, trust_code=trust_code)
    _check_outputs(out, changes, saved.checkpoint)
    waiting = _waiting_groups(saved.checkpoint)
    if not (logs.rollouts or waiting):
        raise UserError(f"{path} has no rollouts: they are in rollouts/, in the folder of the run.")
    if not (args or settings.has_reward):
        raise UserError("This run has no reward. Give --reward.")
    found = Comparison(examples)
    if saved.checkpoint and stage_folders(path):
        found.notes.append(f"These are the rollouts of one stage of the plan: {saved.checkpoint.parents[1]}.")
    with ExitStack() as stack:
        task = stack.enter_context(closing(saved.load(args.reward if args else None)))
        rubric = None
        if args and not all(isinstance(each, QAConfig) for each in settings.environments):
            rubric = Rubric(args.reward, workers=args.reward_workers, timeout=args.reward_timeout)
            stack.callback(rubric.close)
        tokenizer = find_tokenizer(saved.config.model.name, saved.config.model.chat_template_kwargs)
        regrader = Regrader(
            task, rubric, tokenizer, seed=saved.config.seed, timeout=settings.environment_timeout
        )
        runner = stack.enter_context(asyncio.Runner())
        file = stack.enter_context(_new_file(changes)) if changes else None

        def regraded() -> Iterator[Group]:
            logged = chain(_training_groups(logs, waiting), read_logs(logs.evals))
            while some := list(islice(logged, 8 * _GROUPS_AT_ONCE if found.groups else _GROUPS_AT_ONCE)):
                for group in runner.run(map_bounded(regrader.regrade, some, _GROUPS_AT_ONCE)):
                    changed = found.add(group)
                    if file is not None:
                        file.writelines(json.dumps(asdict(each), default=str) + "\n" for each in changed)
                    if group.problem and group.logged.draw is not None and not group.logged.help_tokens:
                        yield _as_group(group, group.problem.id)
                if not found.groups and found.failed >= _HOPELESS_ROLLOUTS:
                    break
            if not found.groups:
                causes = found.first_failure or "; ".join(f"{n:,} {why}" for why, n in found.skipped.items())
                raise RunError(f"No rollout could be scored again: {causes or 'the logs hold none'}")

        if out is None:
            for _ in regraded():
                pass
        else:
            write_history(_with_new_graders(task.train, saved, args), regraded(), out)
    found.notes += _unseen_history(saved.checkpoint, logs, waiting)
    return found


@contextmanager
def _new_file(path: Path) -> Iterator[TextIO]:
    """It stays only if it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        try:
            yield file
        except BaseException:
            path.unlink()
            raise


def _reward_args(rewards: Sequence[str]) -> QAArgs | None:
    try:
        return QAArgs.model_validate({"dataset_name": "unused", "reward": rewards}) if rewards else None
    except ValidationError as error:
        raise UserError(f"--reward: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None


def _check_outputs(out: Path | None, changes: Path | None, checkpoint: Path | None) -> None:
    if out is not None:
        check_destination(out)
    if changes is not None and (changes.exists() or changes == out):
        raise UserError(f"{changes} is taken. Give --changes a new file.")
    for path in filter(None, (out, changes)):
        if checkpoint and path.resolve().is_relative_to(checkpoint.resolve()):
            raise UserError(f"{path} lies inside {checkpoint}, which is never changed. Name another place.")


def _waiting_groups(checkpoint: Path | None) -> list[LoggedGroup]:
    """Scored before the checkpoint, for steps after it. A log has them only if the run went on."""
    buffer = read_rows(checkpoint / "buffer") if checkpoint else None
    if checkpoint is None or buffer is None:
        return []
    held = (group for _, group in read_groups(buffer, problem_ids(buffer).combine_chunks()) if group)
    step = read_manifest(checkpoint).step + 1
    entries = waiting_entries(Slot(checkpoint, "queue"), step, held)
    return [group for at, own in entries.items() for group in groups_in(map(rollout_row, own), at)]


def _training_groups(logs: Logs, waiting: Sequence[LoggedGroup]) -> Iterator[LoggedGroup]:
    unlogged = {(group.draw, group.problem_id): group for group in waiting}
    quiet = not sys.stderr.isatty()
    for step in track(
        logs.rollouts, "Regrading", console=Console(stderr=True), transient=True, disable=quiet
    ):
        for group in read_logs({step: logs.rollouts[step]}):
            unlogged.pop((group.draw, group.problem_id), None)
            yield group
    yield from unlogged.values()


def _as_group(group: RegradedGroup, problem_id: str) -> Group:
    """With all that a buffer's row keeps of it."""

    def rollout(regraded: Regraded) -> Rollout:
        old, version, turn = regraded.old, regraded.old.row.get("policy_version"), regraded.old.last_turn
        return Rollout(
            *(problem_id, "", old.completion, (), 1.0, "length" if old.is_cut_off else "stop"),
            origin=Origin(policy_version=version if isinstance(version, int) else 0),
            reward=regraded.reward,
            branches=tuple(old.branches),
            messages=tuple(old.messages),
            reading=Reading(turn.reasoning or "", turn.content) if old.row.get("reading") else None,
        )

    return Group(group.logged.draw or 0, problem_id, tuple(map(rollout, group.rollouts)))


def _with_new_graders(problems: ProblemSet, saved: SavedTask, args: QAArgs | None) -> ProblemSet:
    """No run grades a user's environment by `--reward`, so there the grader goes unnamed."""
    configs = (saved.with_rewards(args.reward) if args else saved).config.orchestrator.environments
    graders = {
        environment_name(each) if len(configs) > 1 else "": fingerprint(each)
        for each in configs
        if not args or isinstance(each, QAConfig)
    }
    return replace(problems, graders=graders)


def _unseen_history(checkpoint: Path | None, logs: Logs, waiting: Sequence[LoggedGroup]) -> list[str]:
    buffer = read_rows(checkpoint / "buffer") if checkpoint else None
    if checkpoint is None or buffer is None:
        return []
    step = read_manifest(checkpoint).step
    before = read_logs({at: file for at, file in logs.rollouts.items() if at <= step})
    seen = sum(group.mean_reward is not None and not group.help_tokens for group in chain(before, waiting))
    if (unseen := int(read_history(buffer)[0].attempts.sum()) - seen) <= 0:
        return []
    return [
        f"Left out: {unseen:,} groups of the buffer's history that this folder has no log of, such as "
        "those of an earlier stage, or of the run that this one branched from."
    ]
