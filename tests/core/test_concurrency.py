import asyncio
import threading

import pytest

from rl.core.concurrency import JobThread, call_user_code


def test_jobs_run_in_order_and_a_failure_is_only_its_own():
    thread, done = JobThread("test"), []
    jobs = [thread.submit(job) for job in (lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2))]
    thread.close(30)
    assert (done, type(jobs[1].exception(0))) == ([1, 2], ZeroDivisionError)


def test_abort_ends_a_spinning_job_and_starts_no_other():
    thread, started = JobThread("test"), threading.Event()

    def spin():
        while True:
            started.set()

    spinning, later = thread.submit(spin), thread.submit(lambda: None)
    assert started.wait(30)
    thread.abort()
    thread.close(30)
    assert (spinning.done(), later.done()) == (True, False)


def test_stop_iteration_from_the_users_code_is_an_error_and_no_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(call_user_code(lambda: next(iter(()))), 30))
