"""`rl problems`: see a data file as training will, and try a reward on it."""

from __future__ import annotations

import asyncio
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import RunError, UserError
from ..core.records import Problem
from .terminal import show

if TYPE_CHECKING:
    from ..orchestrator.environments.config import QAArgs
    from ..orchestrator.environments.trial import Doubt, Trial

_SHOWN, _GRADED, _WIDTH = 5, 200, 400
_PLAIN_KINDS = ("reference", "empty", "wrong")
_DOUBTS: dict[Doubt, str] = {
    "unmatchable": (
        "the reference looks like a worked solution, which no plausible reply is sure to match. Name a "
        "column of final answers with --answer-column, or mark each with #### and use number or math."
    ),
    "no_better": "the reference did not beat both other answers.",
    "too_lax": "the reward is too lax: a near miss scored as well as the right answer.",
    "too_strict": (
        "the reward may be too strict: the right answer, in some usual form, scored like a wrong one. "
        "That is fine if the prompt asks for a form that the reward accepts."
    ),
}


def problems(
    data: Annotated[str, typer.Argument(help="A data file, a dataset folder or a hub dataset.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each problem.")] = False,
    grade: Annotated[
        bool, typer.Option("--grade", help="Try the reward on right answers, wrong ones and near misses.")
    ] = False,
    reward: Annotated[
        list[str] | None, typer.Option(help="As in training, where exact is the default.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help=f"How many problems. By default {_SHOWN} are shown and {_GRADED} graded."),
    ] = None,
    dataset_split: Annotated[str | None, typer.Option(help="By default, train or the only split.")] = None,
    dataset_subset: Annotated[str | None, typer.Option(help="The subset of a hub dataset.")] = None,
    prompt_column: Annotated[str | None, typer.Option(help="The column of prompts.")] = None,
    prompt_template: Annotated[
        str | None, typer.Option(help="Builds the prompt from columns, each named as {column}.")
    ] = None,
    raw_prompt: Annotated[
        bool, typer.Option("--raw-prompt", help="The prompts need no chat template.")
    ] = False,
    answer_column: Annotated[str | None, typer.Option(help="The column of reference answers.")] = None,
    answer_index_base: Annotated[
        int | None, typer.Option(help="Answers are positions in the template's list, and this one means A.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, such as cp1250.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The character between CSV cells, or tab.")] = None,
    info_column: Annotated[str | None, typer.Option(help="The column that a reward gets as info.")] = None,
    reward_timeout: Annotated[float | None, typer.Option(help="Seconds for one call of a grader.")] = None,
    model_name: Annotated[
        str | None, typer.Option(help="With --grade, the model whose tokenizer gives completion_ids.")
    ] = None,
) -> None:
    """Show the problems in a dataset as training will read them."""
    args = _validate(
        dataset_name=data,
        dataset_split=dataset_split,
        dataset_subset=dataset_subset,
        prompt_column=prompt_column,
        prompt_template=prompt_template,
        raw_prompt=raw_prompt,
        answer_column=answer_column,
        answer_index_base=answer_index_base,
        encoding=encoding,
        delimiter=delimiter,
        info_column=info_column,
        reward=reward or None,
        reward_timeout=reward_timeout,
    )
    if model_name is not None and not grade:
        raise UserError("--model-name gives a reward its completion_ids, so it needs --grade.")
    with _with_local_flags():
        if grade:
            _grade(args, limit or _GRADED, as_json, model_name)
        else:
            _list(args, limit, as_json)


@contextmanager
def _with_local_flags() -> Iterator[None]:
    """The same settings have shorter flags here than in a run, in errors and in notices."""

    def shorten(record: logging.LogRecord) -> bool:
        record.msg, record.args = _local_flags(record.getMessage()), None
        return True

    handlers = list(logging.getLogger("rl").handlers)
    for handler in handlers:
        handler.addFilter(shorten)
    try:
        yield
    except UserError as error:
        raise UserError(_local_flags(str(error))) from error
    finally:
        for handler in handlers:
            handler.removeFilter(shorten)


def _local_flags(message: str) -> str:
    return message.replace("--orchestrator.environment.args.", "--")


def _validate(**given: Any) -> QAArgs:
    from pydantic import ValidationError

    from ..orchestrator.environments.config import QAArgs

    try:
        return QAArgs(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise UserError(f"{cause}.") from error
        key, *inside = first["loc"]
        place = " ".join([f"--{key}".replace("_", "-"), *map(str, inside[2:])])
        raise UserError(f"{place}: {cause}.") from error


def _list(args: QAArgs, limit: int | None, as_json: bool) -> None:
    from ..data.columns import check_problems, read_problem
    from ..data.mixing import labels_in, own_rows, rows_with_ids
    from ..data.notices import give_notices
    from ..orchestrator.environments.qa import QAEnvironment, columns_of, table_of

    columns = columns_of(args)
    if "reward" in args.model_fields_set:
        with closing(QAEnvironment(args)) as environment:
            parts = [dataset := environment.dataset()]
    else:
        dataset = table_of(args, args.dataset_name, args.dataset_split, args.dataset_subset)
        parts = [own_rows(dataset, name) for name in labels_in(dataset)] or [dataset]
        for part in parts:
            check_problems(part, args.dataset_name, columns)
            give_notices(part, args.dataset_name, columns)
    found = (read_problem(*pair, columns) for part in parts for pair in rows_with_ids(part))
    if as_json:
        _print_json(map(_as_record, islice(found, limit)))
        return
    show(f"{args.dataset_name}: {len(dataset):,} problems; columns {', '.join(dataset.column_names)}", "bold")
    for problem in islice(found, limit or _SHOWN):
        _show_problem(problem)
    if (more := len(dataset) - (limit or _SHOWN)) > 0:
        show(f"\n... and {more:,} more. See them with --limit N or --json.")


def _as_record(problem: Problem) -> dict[str, Any]:
    return {"problem_id": problem.id, "prompt": problem.prompt, "answer": problem.answer}


def _print_json(records: Iterable[Mapping[str, Any]]) -> None:
    # In ASCII, which every locale can print and no terminal obeys.
    for record in records:
        line = json.dumps(record, default=str)
        if "NaN" in line or "Infinity" in line:
            line = json.dumps(json.loads(line, parse_constant=str))
        sys.stdout.write(line + "\n")


def _show_problem(problem: Problem) -> None:
    show(f"\n{problem.id}", "cyan")
    if isinstance(problem.prompt, str):
        _show_field("prompt", problem.prompt)
    else:
        for message in problem.prompt:
            _show_field(message["role"], message["content"])
    _show_field("answer", "(none)" if problem.answer is None else problem.answer)
    if problem.info:
        _show_field("info", problem.info)


def _show_field(label: str, value: Any) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > _WIDTH:
        text = f"{text[: _WIDTH // 2]} [... {len(text) - _WIDTH:,} more ...] {text[-_WIDTH // 2 :]}"
    show(f"  {label:<9} " + text.replace("\n", "\n" + " " * 12))


def _grade(args: QAArgs, limit: int, as_json: bool, model_name: str | None) -> None:
    from ..data.mixing import rows_with_ids
    from ..orchestrator.environments.qa import QAEnvironment
    from ..orchestrator.environments.trial import FORMS, NEAR_MISSES, RewardTester

    with closing(QAEnvironment(args)) as environment:
        dataset = environment.dataset()
        chosen = [environment.problem(*pair) for pair in islice(rows_with_ids(dataset), limit)]
        types = {reward.type for reward in args.reward if reward.weight}
        trials = asyncio.run(RewardTester(environment, types, _encoder(model_name)).try_all(chosen))
    if as_json:
        groups = {"rewards": _PLAIN_KINDS, "forms": FORMS, "near_misses": NEAR_MISSES}
        _print_json(
            _as_record(each.problem)
            | {name: each.rewards_of(kinds) for name, kinds in groups.items()}
            | {"errors": each.errors, "doubts": each.doubts}
            for each in trials
        )
    else:
        show(f"Graded {len(trials):,} of the {len(dataset):,} problems in {args.dataset_name}.", "bold")
        for kind in _PLAIN_KINDS:
            _show_rewards(trials, kind)
        for title, kinds in (("The right answer, as models write it:", FORMS), ("Near misses:", NEAR_MISSES)):
            if tried := [kind for kind in kinds if any(kind in trial.replies for trial in trials)]:
                show(title, "bold")
                for kind in tried:
                    _show_rewards(trials, kind)
        _show_doubts(trials)
    if failures := [(each.problem.id, error) for each in trials for error in each.errors.values()]:
        problem_id, error = failures[0]
        raise RunError(
            _local_flags(f"{len(failures):,} gradings failed. The first, of problem {problem_id}: {error}")
        )


def _encoder(model_name: str | None) -> Callable[[str], list[int]]:
    if model_name is None:
        return lambda _: []
    from ..orchestrator.standalone import find_tokenizer

    tokenizer = find_tokenizer(model_name)
    # A sampled reply ends in an end token.
    return lambda text: [*tokenizer.encode(text), *sorted(tokenizer.end_token_ids)[:1]]


def _show_rewards(trials: Sequence[Trial], kind: str) -> None:
    rewards = [trial.rewards[kind] for trial in trials if kind in trial.rewards]
    counts = Counter(float(f"{reward:.3g}") for reward in rewards)
    notes = [f"mean {fmean(rewards):.3f}"] if rewards else []
    if len(counts) > 3:
        notes.append(f"from {min(rewards):.3g} to {max(rewards):.3g}")
    else:
        notes += [f"{count:,} scored {reward:.3g}" for reward, count in sorted(counts.items(), reverse=True)]
    if failed := sum(kind in trial.errors for trial in trials):
        notes.append(f"{failed:,} failed")
    show(f"  {kind:<9} {', '.join(notes) or 'not tried, since there are no answers'}")


def _show_doubts(trials: Sequence[Trial]) -> None:
    for doubt, meaning in _DOUBTS.items():
        if found := [trial for trial in trials if doubt in trial.doubts]:
            show(f"\nIn {len(found):,}, {meaning} The first:", "yellow")
            first, kind = found[0], found[0].doubts[doubt][0]
            _show_problem(first.problem)
            if kind != "reference":
                _show_field(kind, first.replies[kind])
                _show_field("rewards", first.rewards_of(["reference", kind]))
