"""The replay buffer through whole runs."""

from statistics import fmean

import pytest

from tests.support.runs import assert_twins

REPLAY = ["--buffer.type", "replay", "--buffer.share", 0.3, "--max-steps", 6, "--ckpt.interval", 3]


@pytest.mark.parametrize("async_level", [0, 2])
def test_replays_resume_exactly_and_count_neither_as_draws_nor_in_the_reward(run, async_level):
    flags = [*REPLAY, "--async-level", async_level]
    twin = run("twin", *flags).succeeded()
    assert_twins(run.resume("resumed", twin, 3, *flags).folder, twin.folder, 6)

    draws = []
    for metrics in twin.metrics:
        rows = twin.rollouts(metrics["step"])
        fresh = [row for row in rows if row["status"] == "trained"]
        again = [row for row in rows if row["status"] == "replayed"]
        assert (len(fresh) + len(again), len(again)) == (8, 4 * metrics["buffer/replayed"])
        assert all(row["draw"] in draws for row in again)
        assert metrics["reward/mean"] == pytest.approx(fmean(row["reward"] for row in fresh))
        if async_level == 0:
            assert (metrics["mismatch_kl"] > 1e-6) == bool(again)
        draws += sorted({row["draw"] for row in fresh})
    assert draws == list(range(9))
