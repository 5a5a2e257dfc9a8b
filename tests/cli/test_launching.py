import signal

import pytest

from rl.cli.launching import Stopped, Supervisor
from rl.core.errors import RunError, UserError
from tests.support import jobs


def test_a_signal_reaches_the_job_and_no_job_starts_after_it():
    with Supervisor() as supervisor:
        # As a stage that is signalled in its last step, and finishes all the same.
        supervisor.run(jobs.signal_the_supervisor, number=signal.SIGUSR1, status=0)
        with pytest.raises(Stopped) as stopped:
            supervisor.run(jobs.refuse)
    assert stopped.value.status == 128 + signal.SIGUSR1


def test_how_a_job_ends_reaches_the_supervisor():
    with Supervisor() as supervisor:
        with pytest.raises(UserError, match="a mistake"):
            supervisor.run(jobs.refuse)
        with pytest.raises(RunError, match="killed by signal 9"):
            supervisor.run(jobs.die)
        with pytest.raises(Stopped):
            supervisor.run(jobs.signal_the_supervisor, number=signal.SIGINT, status=130)
