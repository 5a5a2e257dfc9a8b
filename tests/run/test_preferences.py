"""DPO through the command. Its twins and its learning are in test_algorithms.py."""

import math

import pytest

from tests.support.runs import LETTERS, Result, rl

DPO = ("--algorithm", "dpo")


def sides(rows):
    by_draw = {}
    for row in rows:
        by_draw.setdefault(row["draw"], {})[row["advantage"]] = row
    return [(pair[1], pair[-1]) for pair in by_draw.values() if 1 in pair]


def test_a_file_of_pairs_needs_no_server_and_no_reward(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delattr("rl.run.launch.start_serving")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\na,yes,no\nb,up,down\nc,in,out\n")
    flags = ["--model-name", tiny_model, *DPO, "--data", "pairs.csv", "--orchestrator.batch-size", 3]
    result = rl(*flags, "--trainer.optim.lr", 0.01, "--max-steps", 3).succeeded()
    rows = Result(0, "", tmp_path / "outputs").metrics
    assert "3 pairs, so an epoch is 1 steps" in result.output
    assert rows[0]["loss"] == pytest.approx(math.log(2))
    assert (rows[2]["pairs/accuracy"], rows[2]["epoch"]) == (1, 3)


def test_a_groups_best_and_worst_make_a_pair_as_it_is_sampled_and_from_the_log(run, tiny_model, tmp_path):
    online = run("online", *DPO, "--max-steps", 1).succeeded()
    rows = online.rollouts(1)
    pairs = [(chosen["completion"], rejected["completion"]) for chosen, rejected in sides(rows)]
    assert pairs
    for chosen, rejected in sides(rows):
        rewards = [row["reward"] for row in rows if row["draw"] == chosen["draw"]]
        assert (chosen["reward"], rejected["reward"]) == (max(rewards), min(rewards))

    flags = ["--model-name", tiny_model, "--orchestrator.environment.id", LETTERS, "--max-steps", 1]
    flags += ["--orchestrator.offline.data", online.folder, "--orchestrator.batch-size", len(pairs)]
    rl(*DPO, *flags, "--output-dir", tmp_path / "logged").succeeded()
    logged = sides(Result(0, "", tmp_path / "logged").rollouts(1))
    assert sorted((chosen["completion"], rejected["completion"]) for chosen, rejected in logged) == sorted(
        pairs
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trainer.dpo.beta", 1], "it is for --algorithm dpo"),
        ([*DPO, "--trainer.loss.kl-coef", 1], "it has a loss of its own"),
        ([*DPO, "--orchestrator.rollouts-per-example", 1], "compares the rollouts of one problem"),
        ([*DPO, "--data", "d", "--orchestrator.rollouts-per-example", 2], "it samples no rollouts"),
        ([*DPO, "--data", "d", "--eval.holdout", 0.1], "An evaluation needs a reward"),
    ],
)
def test_what_cannot_work_is_refused_without_a_model(flags, message):
    result = rl("--model-name", "any", "--dry-run", *flags)
    assert (result.status, message in result.output) == (2, True), result.output
