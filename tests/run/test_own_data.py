"""A user's file, all the way: training, a resume, filtering, a stage, and an evaluation's buffer."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.runs import assert_twins, read_rows, rl
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401

ANSWERS = ["007", "1e5", "2020-01-01", "0.30", "null", "True"]
RECORDER = """
import json

def grade(completion, prompt, answer, info, id, problem_id, metadata, environment, attempts):
    with open("seen.jsonl", "a") as file:
        print(json.dumps([problem_id, id, prompt, answer, info, metadata, environment, attempts]), file=file)
    return len(completion) / 10
"""


def rows_for(suffix):
    rows = []
    for index in range(18):
        chat = [{"role": "user", "content": f"say {index}"}]
        row = {"id": f"{index:03}", "Question": chat, "answer": ANSWERS[index % 6], "info": {"x": 0.3}}
        row |= {"metadata": f"mine {index}", "environment": "lab", "attempts": "2"}
        if suffix == "jsonl":
            row |= {"info": {f"k{index % 3}": [0.3, 1.0, 2**70, {"on": "2020-01-01"}]}, "attempts": index}
            row |= {"answer": [*ANSWERS, 7, 0.1 + 0.2, {"a": None}][index % 9], "metadata": {"n": index}}
        rows.append(row)
    return rows


def write_file(path, rows):
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=";")
            writer.writerow(rows[0])
            writer.writerows(
                [v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows
            )


@pytest.fixture
def train(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_reward_sees_each_value_as_written_in_every_stage(train, tmp_path, shared_server, suffix):
    rows = rows_for(suffix)
    write_file(tmp_path / f"mine.{suffix}", rows)
    written = {row["id"]: json.dumps([row["id"], *row.values()]) for row in rows}

    def graded():
        lines = (tmp_path / "seen.jsonl").read_text().splitlines()
        (tmp_path / "seen.jsonl").unlink()
        assert set(lines) <= set(written.values())
        return {json.loads(line)[0] for line in lines}

    task = ["--data", f"mine.{suffix}", "--reward", write_grader(tmp_path, RECORDER), "--eval.holdout", 0.2]
    task += ["--orchestrator.environment.args.reward-workers", 1]
    train("one", *task, "--ckpt", "--max-steps", 1).succeeded()
    train("one", *task, "--ckpt.resume-step", 1, "--max-steps", 3).succeeded()
    in_first = graded()
    rl("stage", "one", "--min-attempts", 1, "--output-dir", "two").succeeded()
    assert graded() == in_first

    listed = rl("problems", f"mine.{suffix}", "--json").succeeded().output.splitlines()
    for out in ("kept", "kept.jsonl", "kept.parquet"):
        rl("buffer", "filter", "two", out).succeeded()
        kept = rl("problems", out, "--json").succeeded().output.splitlines()
        assert len(kept) == 8 and set(kept) < set(listed)
        rl("problems", out, "--grade", *task[2:4], "--limit", 1).succeeded()
        assert graded()

    endpoint = ["--base-url", shared_server, "--orchestrator.sampling.max-tokens", 2]
    rl("eval", *endpoint, *task, "--out", "rated.jsonl").succeeded()
    assert graded() == {row["problem_id"] for row in read_rows(tmp_path / "rated.jsonl")}
    assert set(rl("problems", "rated.jsonl", "--json").succeeded().output.splitlines()) < set(listed)


def test_how_a_file_is_read_holds_through_a_resume_a_stage_and_an_evaluation(train, tmp_path, shared_server):
    lines = ["verb^thing^answer", *(f"Say^café {n}^{n}" for n in range(6))]
    (tmp_path / "a.csv").write_bytes("\n".join(lines).encode("cp850"))
    args = {"prompt-template": "{verb} {thing}:", "raw-prompt": "true", "encoding": "cp850", "delimiter": "^"}
    task = [
        "--data",
        "a.csv",
        "--reward",
        write_grader(tmp_path, "def grade(completion): return len(completion)"),
    ]
    task += [f"--orchestrator.environment.args.{name}={value}" for name, value in args.items()]
    flags = [*task, "--max-steps", 2, "--ckpt.interval", 1]
    whole = train("one", *flags).succeeded()
    assert_twins(train.resume("resumed", whole, 1, *flags).folder, whole.folder, 2)

    staged = rl("stage", "one", "--output-dir", "two", "--max-steps", 1).succeeded()
    rl("eval", "one", "--eval.max-tokens", 2, "--samples", "samples.jsonl").succeeded()
    for log in ("one/rollouts/step_1.jsonl", "two/rollouts/step_1.jsonl", "samples.jsonl"):
        prompts = {row["prompt"] for row in read_rows(tmp_path / log)}
        assert prompts and prompts <= {f"Say café {n}:" for n in range(6)}
    assert "encoding" not in staged.output

    refused = rl("eval", "--base-url", shared_server, *task)
    assert refused.status and "raw_prompt cannot be used with --base-url" in refused.output


SPINNER = """
import rl

def grade(completion, answer):
    while answer == "spin":
        pass
    return len(completion) / 10

class Spinner(rl.Environment):
    def dataset(self):
        return [{"prompt": f"say {n}", "answer": "spin" if n == 0 else "go"} for n in range(6)]

    def score(self, episode):
        return grade(episode.completion, episode.problem.answer)

def load_environment():
    return Spinner()
"""


@pytest.mark.parametrize("kind", ["reward", "environment"])
def test_a_grader_that_spins_on_one_problem_costs_only_that_problem(train, tmp_path, kind):
    if kind == "reward":
        write_jsonl(
            tmp_path / "a.jsonl", [{"prompt": f"say {n}", "answer": "go" if n else "spin"} for n in range(6)]
        )
        function = write_grader(tmp_path, SPINNER.partition("class ")[0].replace("import rl", ""))
        flags = [
            "--data",
            "a.jsonl",
            "--reward",
            function,
            "--orchestrator.environment.args.reward-timeout",
            1,
        ]
    else:
        (tmp_path / "spinner.py").write_text(SPINNER)
        flags = ["--orchestrator.environment.id", "spinner.py", "--orchestrator.environment-timeout", 3]
    result = train("run", *flags, "--max-steps", 4).succeeded()
    rows = [row for step in range(1, 5) for row in result.rollouts(step)]
    assert {row["prompt"] for row in rows if row["reward"] is None} == {"say 0"}
    assert [row["step"] for row in result.metrics] == [1, 2, 3, 4]
    assert re.search("stopped after 1 s|took more than 3 s", result.output)
