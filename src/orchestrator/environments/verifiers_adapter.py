"""Environments of the `verifiers` package, of the `load_environment` kind.

Their own loop plays each episode, against a client that hands every turn to our sampler. So turns extend
token ids as they do everywhere else, and verifiers is never given an address or a key.
"""

import functools
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from datasets import Dataset

from ...core.concurrency import call_user_code
from ...core.errors import UserError
from ...core.plugins import split_spec
from ...core.records import Problem, Score
from ...data.columns import ChatProblem, Columns, read_problem
from ...data.ids import problem_ids
from .base import Environment, Episode
from .config import VerifiersArgs
from .players import TakeTurn

logger = logging.getLogger(__name__)

_STATE = "verifiers_state"
_reward_errors: ContextVar[list[Exception]] = ContextVar("reward_errors")


def load_verifiers(args: VerifiersArgs, load: Callable[[str, Mapping[str, Any]], Any]) -> Environment:
    try:
        from verifiers import Environment as TheirEnvironment
    except ImportError as error:
        raise UserError(
            "The verifiers environment needs verifiers 0.3: pip install 'rl-orchestrator[verifiers]'."
        ) from error
    is_file = split_spec(args.env_id)[0].endswith(".py")
    spec = args.env_id if is_file else args.env_id.rpartition("/")[2].replace("-", "_")
    with _keeping_signal_handlers():
        theirs = load(spec, args.env_args)
    if not isinstance(theirs, TheirEnvironment):
        raise UserError(f"{args.env_id} gave a {type(theirs).__name__}, not a verifiers environment.")
    return VerifiersEnvironment(theirs)


class VerifiersEnvironment(Environment):
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._has_group_rewards = False
        for environment in _with_members(theirs, "envs"):
            for name, tool in getattr(environment, "tool_map", {}).items():
                environment.tool_map[name] = _off_the_loop(tool)
            for rubric in _with_members(environment.rubric, "rubrics"):
                self._has_group_rewards |= rubric.has_group_rewards
                rubric.funcs = [_noting_errors(_off_the_loop(function)) for function in rubric.funcs]

    def dataset(self) -> Dataset:
        if self._theirs.build_dataset() is None:
            logger.warning(
                "This verifiers environment has only an evaluation dataset, so nothing is held out."
            )
            return _with_ids(self._theirs.get_eval_dataset())
        return _with_ids(self._theirs.get_dataset())

    def eval_dataset(self) -> Dataset | None:
        # Their get_eval_dataset would fall back to the training rows.
        has_training_rows = self._theirs.build_dataset() is not None
        held_out = self._theirs.build_eval_dataset()
        return _with_ids(held_out) if has_training_rows and held_out is not None else None

    def problem(self, problem_id: str, row: Mapping[str, Any]) -> Problem:
        """`info` is the whole row, which is what their loop takes."""
        info = {name: value for name, value in row.items() if name != "problem_id"}
        problem = read_problem(problem_id, row, Columns(prompt="prompt"))
        if isinstance(problem, ChatProblem):
            raise UserError(
                f"Problem {problem_id} ends with the assistant's message, which gives the answer away."
            )
        return replace(problem, info=info)

    async def play_episode(self, episode: Episode, take_turn: TakeTurn) -> None:
        from .verifiers_client import EpisodeClient

        row = {name: value for name, value in episode.problem.info.items() if value is not None}
        state = await self._theirs.rollout(row, EpisodeClient(episode, take_turn), "policy", {})
        episode.state[_STATE] = state
        # They would go on to score these, and call the failure a reward of 0.
        failure = (
            TimeoutError("The episode ran past its timeout_seconds.") if state.get("timed_out") else None
        )
        if failure := failure or state.get("error"):
            await self._theirs.rubric.cleanup(state)
            raise failure

    @property
    def scores_groups(self) -> bool:
        return self._has_group_rewards

    async def score(self, episode: Episode) -> Score:
        state = episode.state[_STATE]
        return (await self._scores([state], lambda: self._theirs.rubric.score_rollout(state)))[0]

    async def score_group(self, episodes: Sequence[Episode]) -> list[Score]:
        states = [episode.state[_STATE] for episode in episodes]
        return await self._scores(states, lambda: self._theirs.rubric.score_group(states))

    async def _scores(self, states: Sequence[Any], run_rubric: Callable[[], Any]) -> list[Score]:
        errors: list[Exception] = []
        _reward_errors.set(errors)
        try:
            await run_rubric()
        finally:
            for state in states:
                await self._theirs.rubric.cleanup(state)
        if errors:
            raise errors[0]
        return [Score(state["reward"], state["metrics"] or {}) for state in states]

    async def close(self) -> None:
        await self._theirs._teardown()


def _with_members(item: Any, attribute: str) -> Iterator[Any]:
    """An environment or a rubric, and all that it groups."""
    yield item
    for member in getattr(item, attribute, ()):
        yield from _with_members(member, attribute)


def _off_the_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await call_user_code(function, *args, **kwargs)

    return call


def _noting_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Their rubric turns an exception, or a result that is no number, into a reward of 0."""

    @functools.wraps(function)
    async def call(**kwargs: Any) -> Any:
        try:
            result = await function(**kwargs)
            return result if isinstance(result, list) else float(result)
        except Exception as error:
            _reward_errors.get([]).append(error)
            raise

    return call


def _with_ids(dataset: Dataset) -> Dataset:
    """Their `example_id` is the row number, so it must stay out of a problem's id."""
    if "problem_id" in dataset.column_names:
        return dataset
    ids = problem_ids(dataset.remove_columns([name for name in dataset.column_names if name == "example_id"]))
    return dataset.add_column("problem_id", ids.combine_chunks())


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Their constructor installs handlers that would exit without the final checkpoint."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
