"""Resumes and stages after the data or the grader has changed."""

import json
from pathlib import Path

import pytest
from datasets import load_from_disk

from rl.cli.settings.resolve import resolve_settings
from rl.orchestrator.environments.config import CustomEnvironmentConfig, QAConfig
from rl.orchestrator.environments.graders import run_fingerprint
from tests.support.runs import assert_twins, read_rows, rl
from tests.support.tables import table_cache, write_jsonl  # noqa: F401

RESUME = ["--ckpt.resume-step", "latest"]
EVAL = ["--eval.holdout", 0.3, "--eval.interval", 1]
OWN = ["--data", "mine.jsonl", "--reward", "reward.py:grade"]
ROWS = [{"prompt": f"say {index}", "answer": str(index)} for index in range(16)]
BUGGY = "def grade(completion):\n    return 5 + len(completion) / 100\n"
FIXED = "def grade(completion):\n    return len(completion) / 100\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "mine.jsonl", ROWS)
    Path("reward.py").write_text(BUGGY)


def environments(*names):
    tables = [
        {"id": "qa", "name": name, "args": {"dataset_name": "mine.jsonl", "reward": "reward.py:grade"}}
        for name in names
    ]
    return ["--orchestrator.environment", json.dumps(tables)]


def evaluated(result, step):
    return [row["problem_id"] for row in read_rows(result.folder / f"evals/step_{step}.jsonl")]


def buffer_of(result, step):
    return load_from_disk(result.folder / f"checkpoints/step_{step}/buffer", keep_in_memory=True)


@pytest.mark.parametrize(
    "flags",
    [
        [*OWN, *EVAL],
        OWN,
        [*environments("a", "b"), *EVAL],
        [*OWN, "--algorithm", "sft"],
        [*OWN, *EVAL, "--algorithm", "sft"],
    ],
    ids=["held out", "no evaluation", "two environments", "sft", "sft with evaluation"],
)
def test_the_checkpoint_suffices_when_the_data_is_deleted_or_edited(run, runner_for, flags):
    if "sft" in flags and "--eval.interval" not in flags:
        run = runner_for(None)
        flags = [*flags, "--orchestrator.rollouts-per-example", 8, "--no-orchestrator.sampling.max-tokens"]
    elif "sft" in flags:
        flags = [*flags, "--orchestrator.rollouts-per-example", 8]
    flags = [*flags, "--max-steps", 3, "--ckpt.interval", 1]
    twin = run("twin", *flags).succeeded()
    write_jsonl(Path("mine.jsonl"), [row | {"prompt": f"{row['prompt']}!"} for row in ROWS])
    edited = run.resume("edited", twin, 1, *flags)
    Path("mine.jsonl").unlink()
    deleted = run.resume("deleted", twin, 1, *flags)
    for result in (edited, deleted):
        assert_twins(result.folder, twin.folder, 3)
    if "--eval.interval" in flags:
        assert evaluated(edited, 3) == evaluated(deleted, 3) == evaluated(twin, 0)
        assert "The run keeps those that it had" in edited.output
        assert "goes on with the problems in its checkpoint" in deleted.output


def test_naming_other_problems_to_evaluate_on_takes_effect_at_a_resume(run):
    flag = "--orchestrator.environment.args.eval-dataset-name"
    for name in ("first", "second"):
        write_jsonl(Path(f"{name}.jsonl"), [{"id": name, "prompt": name, "answer": "1"}])
    run("run", *OWN, "--eval", flag, "first.jsonl", "--max-steps", 1, "--ckpt").succeeded()
    resumed = run("run", *OWN, "--eval", flag, "second.jsonl", "--max-steps", 2, *RESUME).succeeded()
    assert (evaluated(resumed, 1), evaluated(resumed, 2)) == (["first"], ["second"])


def test_scores_are_never_compared_or_trusted_across_a_change_of_grader(run):
    stopping = ["--orchestrator.callbacks", '[{"type": "early-stopping", "patience": 3, "min_delta": 1}]']
    flags = [*OWN, *EVAL, *stopping, "--ckpt.keep-best", 1, "--async-level", 0]
    buggy = run("run", *flags, "--max-steps", 2).succeeded()
    (old,) = {row["grader"] for row in buggy.metrics}
    tried = sum(map(bool, buffer_of(buggy, 2)["attempts"]))
    Path("reward.py").write_text(FIXED)
    fixed = run("run", *flags, "--max-steps", 5, *RESUME).succeeded()
    later = [row for row in fixed.metrics if row["step"] > 2]
    (new,) = {row[key] for row in later for key in ("grader", "grader/batch")}
    # Early stopping would have ended it at step 4, since nothing beats the old grader's 5.
    assert new != old and [row["step"] for row in later] == [3, 4, 5]
    assert f"Another grader scored {tried} of the problems" in fixed.output
    best = max(later, key=lambda row: (row["eval/reward/mean"], row["step"]))["step"]
    assert best in fixed.saved_steps and fixed.saved(best, "manifest.json")["grader"] == new
    rows = [row for row in buffer_of(fixed, 5) if row["attempts"]]
    assert sum(row["attempts"] for row in rows) == 6
    assert all(row["reward_grader"] == new and max(row["reward_recent"]) < 1 for row in rows)
    (copy,) = fixed.folder.glob("previous/*/buffer")
    assert set(load_from_disk(copy)["reward_grader"]) == {old, None}


@pytest.mark.parametrize("keeps", [False, True])
def test_a_stage_drops_as_solved_only_what_its_own_grader_scored(run, keeps):
    first = run("one", *OWN, "--max-steps", 1, "--async-level", 0, "--ckpt").succeeded()
    Path("reward.py").write_text(FIXED)
    flags = ["--orchestrator.keep-scores"] * keeps
    stage = rl("stage", first.folder, "--drop-solved", "--output-dir", "two", *flags).succeeded()
    assert f"Kept {14 if keeps else 16} of 16" in stage.output
    assert ("count as never tried" in stage.output) != keeps


def test_keep_scores_carries_the_history_across_a_change_of_grader(run):
    flags = [*OWN, "--async-level", 0, "--ckpt", "--orchestrator.keep-scores"]
    run("run", *flags, "--max-steps", 1).succeeded()
    Path("reward.py").write_text(FIXED)
    assert sum(buffer_of(run("run", *flags, "--max-steps", 2, *RESUME).succeeded(), 2)["attempts"]) == 4


def test_a_fingerprint_follows_what_decides_the_scores_and_nothing_else():
    def fingerprint(*flags, data="mine.jsonl"):
        config = resolve_settings(["--model-name", "m", "--data", data, *flags]).config
        return run_fingerprint(config.orchestrator.environments)

    same = {fingerprint("--reward", "reward.py:grade"), fingerprint("--reward", "reward.py:grade", data="x")}
    Path("moved.py").write_text(f"# A comment.\n\n{BUGGY}")
    logged = '{"type": "number", "weight": 0}'
    same |= {fingerprint("--reward", f"{Path.cwd()}/moved.py:grade", "--reward", logged)}
    Path("reward.py").write_text(FIXED)
    others = ["reward.py:grade", "exact", "number", "regex:a", "regex:b", '{"type": "number", "weight": 2}']
    assert len(same) == 1 and len(same | {fingerprint("--reward", each) for each in others}) == 7


def test_an_environments_files_may_move_or_go_and_leave_its_fingerprint():
    def fingerprint(folder, name="reward.py"):
        args = {
            "one": f"{folder}/{name}",
            "code": f"{folder}/{name}:grade",
            "in": [{"x": f"{folder}/{name}"}],
        }
        return run_fingerprint([CustomEnvironmentConfig(id="reward.py", args=args)])

    assert len({fingerprint(folder) for folder in (".", Path.cwd(), "gone/now", "/gone for good", "~")}) == 1
    assert fingerprint(".") != fingerprint(".", "other.py")


def test_the_numbering_of_the_answers_is_part_of_the_fingerprint():
    args = {"dataset_name": "mine.jsonl", "prompt_template": "{choices}"}
    configs = [QAConfig(args={**args, "answer_index_base": base}) for base in (None, 0, 1)]
    assert len({run_fingerprint([config]) for config in configs}) == 3


def test_a_stage_by_hand_is_evaluated_on_what_the_first_one_held_out(run):
    first = run("one", *OWN, *EVAL, "--max-steps", 1, "--ckpt").succeeded()
    buffer_of(first, 1).filter(lambda row: row["attempts"] == 0).save_to_disk("harder")
    stage = ["--data", "harder", "--no-buffer.from-scratch", "--max-steps", 1]
    rl("@one/config.toml", *stage, "--output-dir", "two").succeeded()
    assert [row["problem_id"] for row in read_rows(Path("two/evals/step_1.jsonl"))] == evaluated(first, 1)

    # With flags alone, nothing names the first stage's data.
    refused = run("three", *OWN[2:], *EVAL, *stage)
    assert refused.status == 2 and "step_N/held_out" in refused.output
    held_out = ["--orchestrator.environment.args.eval-dataset-name", "one/checkpoints/step_1/held_out"]
    third = run("three", *OWN[2:], *EVAL, *stage, *held_out).succeeded()
    assert evaluated(third, 1) == evaluated(first, 1)
