"""A run's environments together with their problems."""

import logging
from collections.abc import Iterable, Mapping

from buffers.problems import ProblemSet
from orchestrator.environments.base import Environment
from orchestrator.environments.calls import call_and_wait
from orchestrator.environments.players import Player, player_for
from rlcore.plugins import describe_error
from rlcore.records import Problem

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 10.0


class Cast:
    """Who answers for each problem. The only environment of a run goes by None."""

    def __init__(self, environments: Mapping[str | None, Environment]) -> None:
        self._environments = dict(environments)
        self._players = {name: player_for(environment) for name, environment in environments.items()}

    def environment(self, problem: Problem) -> Environment:
        return self._environments[self._name(problem)]

    def player(self, problem: Problem) -> Player:
        return self._players[self._name(problem)]

    def _name(self, problem: Problem) -> str | None:
        return None if None in self._environments else problem.environment


class Task(Cast):
    def __init__(
        self, environments: Mapping[str | None, Environment], train: ProblemSet, held_out: ProblemSet | None
    ) -> None:
        super().__init__(environments)
        self.train = train
        self.held_out = held_out

    def close(self) -> None:
        close_all(self._environments.values())


def close_all(environments: Iterable[Environment]) -> None:
    """A `close` that fails or hangs costs a warning, never the run's result."""
    for environment in environments:
        name = type(environment).__name__
        try:
            call_and_wait(environment.close, _CLOSE_SECONDS)
        except TimeoutError:
            logger.warning("%s did not close within %g s.", name, _CLOSE_SECONDS)
        except Exception as error:
            logger.warning("%s did not close cleanly: %s", name, describe_error(error))
