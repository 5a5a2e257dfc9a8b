import random
from concurrent.futures import Future

from rl.server.engine.scheduler import Command, Job, Scheduler


def job(client, sequences=1):
    return Job([None] * sequences, print, client=client)


def scheduler_of(*works, capacity=4, may_pause=True):
    scheduler = Scheduler(capacity, may_pause=may_pause)
    for work in works:
        scheduler.add(work)
        scheduler.fill()
    return scheduler


def drain(scheduler):
    """The jobs of the sequences, and the commands, as they end if the first that runs always ends next."""
    ended = []
    while scheduler:
        while command := scheduler.take_command():
            ended.append(command)
        scheduler.fill()
        if scheduler.running:
            ended.append(scheduler.running[0].job)
            scheduler.finish(scheduler.running[0])
    return ended


def test_a_command_in_flight_overtakes_requests_but_no_other_command():
    first, second, third = job("run"), job("run"), job("run")
    early, waiting, late = (Command(print, Future(), in_flight) for in_flight in (True, False, True))
    scheduler = scheduler_of(first, early, second, waiting, late, third)
    assert set(scheduler.unfinished()) == {first, early, second, waiting, late, third}
    assert drain(scheduler) == [early, first, second, waiting, late, third]


def test_a_lone_clients_requests_run_in_the_order_of_arrival_and_none_is_paused():
    scheduler, dice, started, jobs = Scheduler(4, may_pause=True), random.Random(0), {}, []
    for _ in range(300):
        for _ in range(dice.randrange(3)):
            jobs.append(job("run"))
            scheduler.add(jobs[-1])
        assert scheduler.fill() == []
        started |= dict.fromkeys(choice.job for choice in scheduler.running)
        if scheduler.running:
            scheduler.finish(dice.choice(scheduler.running))
    assert len(started) > 200 and list(started) == jobs[: len(started)]


def test_a_newcomer_runs_at_once_beside_a_huge_n_or_a_backlog_of_requests():
    for backlog, client in [([job("a", 1000)], "a"), ([job("a") for _ in range(1000)], "b")]:
        newcomer = job(client)
        scheduler = scheduler_of(*backlog, newcomer)
        assert len(scheduler.running) == 4
        assert newcomer in [choice.job for choice in scheduler.running]
        assert len(drain(scheduler)) == 1001


def test_two_backlogs_take_turns_also_where_no_sequence_can_be_paused():
    scheduler = scheduler_of(job("a", 50), *(job("b") for _ in range(50)), capacity=1, may_pause=False)
    assert [each.client for each in drain(scheduler)] == ["a", "b"] * 50


def test_no_turn_crosses_a_command():
    before, command, after = job("a", 9), Command(print, Future()), job("b")
    assert drain(scheduler_of(before, command, after)) == [*[before] * 9, command, after]


def test_a_cancelled_job_leaves_nothing_behind():
    gone, kept = job("a", 9), job("b", 2)
    scheduler = scheduler_of(gone, kept)
    gone.cancelled.set()
    assert {choice.job for choice in scheduler.drop_cancelled()} == {gone}
    assert (drain(scheduler), scheduler.unfinished()) == ([kept, kept], [])
