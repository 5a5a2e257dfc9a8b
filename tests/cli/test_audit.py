import json
import random

import pyarrow as pa
import pytest
import tomli_w

from rl.core.stateful import Slot
from rl.data.breakdown import classify
from rl.data.rows import as_dataset
from rl.orchestrator.checkpoint.manifest import Summary
from rl.orchestrator.checkpoint.problems import HeldOutPart
from rl.orchestrator.checkpoint.store import CheckpointStore
from tests.support.buffers import buffer_of, group_of
from tests.support.runs import read_rows, rl
from tests.support.tables import table_cache, write_jsonl  # noqa: F401

QA = {"id": "qa", "args": {"dataset_name": "gone.jsonl", "prompt_column": "text"}}
ROWS = [
    {"id": "mislabelled", "text": "2 + 2?\x1b[2J", "answer": "5", "info": {"level": 1}},
    {"id": "hard", "text": "17 * 23?", "answer": "391", "info": {"level": 3}},
    {"id": "thinking", "text": "3 * 3?", "answer": "9", "info": {"level": 3}},
    {"id": "lost", "text": "What is 1 + 1?", "answer": "2", "info": {"level": 1}},
    {"id": "copy", "text": "what is  1 + 1? ", "answer": "2", "info": {}},
    {"id": "conflict", "text": "What is 1 + 1?", "answer": "3", "info": {}},
    {"id": "leak", "text": "6 / 2?", "answer": "3", "info": {"level": 10}},
]
MEANS = {"mislabelled": [0], "hard": [0], "lost": [1, 1, 0.25], "leak": [0.25, 1, 0.75], "copy": [0, 1]}


def rollouts(problem, *said, **more):
    rows = ({"problem_id": problem, "completion": text, "reward": reward} for text, reward in said)
    return [row | {"scores": {"number": row["reward"]}} | more for row in rows]


LOG = [
    *rollouts(
        "mislabelled", ("4", 0), ("It is 4.0.", 0), ("<think>5?</think>\\boxed{4}", 0), ("4", 0), ("5", 1)
    ),
    *rollouts("hard", ("381", 0), ("381", 0), ("401", 0), ("390", 0), ("I cannot say.", 0)),
    *rollouts("hard", *[("381", 0)] * 9, status="replayed"),
    *rollouts("thinking", *[("so 3", 0)] * 4, finish_reason="length"),
    *rollouts("thinking", *[("so 3", 0)] * 4, draw=1, reading={"reasoning": "so 3", "content": ""}),
    *rollouts("lost", *[("2", 1)] * 5),
    *rollouts("unknown", *[("2", 0)] * 5),
    {"problem_id": "leak", "completion": None, "reward": "high", "scores": 3, "messages": [7]},
]


def write_run(folder, rows=ROWS, log=LOG, environment=QA):
    folder.mkdir()
    buffer = buffer_of(as_dataset(rows, "rows"))
    if rows is ROWS:
        buffer.update([group_of(name, [mean]) for name, means in MEANS.items() for mean in means])

    def write(saved):
        buffer.save(saved)
        held_out = as_dataset(
            [{"id": "test-1", "text": "6 / 2?"}, {"id": "test-2", "text": "8 / 2?"}], "rows"
        )
        HeldOutPart({None: held_out}).snapshot()(Slot(saved, "held_out"))
        (saved / "config.toml").write_text(tomli_w.dumps({"orchestrator": {"environment": environment}}))

    CheckpointStore(folder / "checkpoints").commit(Summary(step=1), write)
    (folder / "rollouts").mkdir()
    write_jsonl(folder / "rollouts/step_1.jsonl", log)
    return folder


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


def audited(*args):
    lines = rl("buffer", "audit", *args, "--json").succeeded().output.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_each_kind_is_found_and_nothing_else(run):
    assert [tuple(each.values()) for each in audited(run)] == [
        ("mislabelled", "reference", "4 of 5 rollouts answer '4', which is marked wrong."),
        ("lost", "lost", "Its latest groups had the means 1.00 1.00 0.25."),
        ("conflict", "copy", "It has the prompt of lost, with another answer."),
        ("copy", "copy", "It is a copy of lost."),
        ("leak", "held-out", "The held-out problem test-1 has the same prompt."),
    ]
    text = rl("buffer", "audit", run).succeeded().output
    assert 'answer: "5"' in text and "(copy): 2" in text and "\x1b" not in text


def test_the_findings_go_to_filter_and_show(run, tmp_path):
    findings = write_jsonl(tmp_path / "found.jsonl", audited(run, "--only", "reference", "--only", "copy"))
    result = rl(
        "buffer", "filter", run / "checkpoints/step_1/buffer", tmp_path / "out.jsonl", "--drop", findings
    )
    assert "3 by --drop" in result.succeeded().output
    assert [row["id"] for row in read_rows(tmp_path / "out.jsonl")] == ["hard", "thinking", "lost", "leak"]
    assert "Showing 3 of 3" in rl("buffer", "show", run, "--keep", findings).output
    assert "3 of the 3 problems" in rl("buffer", "show", tmp_path / "out.jsonl", "--drop", findings).output
    assert "Showing 7 of 7" in rl("buffer", "show", run, "--drop", write_jsonl(tmp_path / "none", [])).output


def test_a_dataset_is_audited_with_samples_and_a_test_set(run, tmp_path):
    dataset = run / "checkpoints/step_1/buffer"
    assert rl("buffer", "audit", dataset).succeeded().output.count("not checked") == 3
    assert audited(dataset, "--samples", run / "rollouts/step_1.jsonl")[0]["problem_id"] == "mislabelled"
    test_set = write_jsonl(tmp_path / "test.jsonl", [{"question": "17 * 23?"}])
    assert [e["problem_id"] for e in audited(run, "--only", "held-out", "--held-out", test_set)] == [
        "leak",
        "hard",
    ]


def test_a_games_problems_may_share_their_prompt(tmp_path):
    rows = [
        {"id": name, "prompt": "Guess.", "secret": secret}
        for name, secret in zip("abc", (1, 2, 1), strict=True)
    ]
    run = write_run(tmp_path / "run", rows, [], {"id": "./never_loaded.py"})
    assert [each["why"] for each in audited(run)] == ["It is a copy of a."]


@pytest.mark.parametrize("bonus", [0, 0.001])
def test_length_counts_only_between_rollouts_that_answer_alike(bonus, tmp_path):
    """Right answers are the longer ones here, and the grader is noisy."""
    rng, log = random.Random(0), []
    for draw in range(40):
        for is_right in (0, 0, 1, 1):
            tokens = rng.randrange(100) + 100 * is_right
            reward = is_right + bonus * tokens + rng.random() / 100
            log += rollouts(f"p{draw}", (f"Answer: {is_right}", reward), tokens=tokens, draw=draw)
    run = write_run(tmp_path / "run", [{"id": f"p{n}", "text": str(n)} for n in range(40)], log)
    assert len(audited(run, "--only", "length")) > 30 if bonus else not audited(run, "--only", "length")


def test_statistics_break_down_by_a_key_of_a_column(run):
    found = json.loads(rl("buffer", "stats", run, "--by", "info.level", "--json").succeeded().output)
    assert [(name, e["problems"], e["reward_mean"]) for name, e in found["by"]["info.level"].items()] == [
        ("1", 2, 0.375),
        ("3", 2, 0),
        ("10", 1, pytest.approx(2 / 3)),
        ("(empty)", 2, 0.5),
    ]
    assert "level: 10" in rl("buffer", "stats", run, "--by", "Info").succeeded().output
    assert (
        "Showing 3 of 3" in rl("buffer", "show", run, "--where=info.level=1", "--where=info.level=10").output
    )


def test_many_numbers_fall_into_ranges_and_rare_texts_are_joined():
    numbers = classify(pa.array([*map(str, range(100, 0, -1)), None]))
    assert numbers.names == ["1 to 20", "21 to 40", "41 to 60", "61 to 80", "81 to 100", "(empty)"]
    assert numbers.codes.tolist() == [*(4 - at // 20 for at in range(100)), 5]
    texts = classify(pa.array([*(f"rare {number}" for number in range(30)), "usual", "usual"]))
    assert texts.names[-2:] == ["usual", "(12 others)"] and texts.codes[-3:].tolist() == [19, 18, 18]
    assert classify(pa.array([None], pa.string())).names == ["(empty)"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stats --by levl", "There is no column 'levl'"),
        ("show --where answer", "takes COLUMN=VALUE"),
        ("show --where answer=77", "No problem has the answer '77'"),
        ("show --problem lots", "Did you mean"),
        (
            "show --keep {run}/checkpoints/step_1/config.toml",
            "line 1, is not a JSON object with a problem_id",
        ),
        ("audit --samples absent", "There is no file absent"),
        ("audit --only copy --held-out x", "which --only leaves out"),
    ],
)
def test_bad_input_is_refused(run, words, message):
    command, *flags = words.format(run=run).split()
    result = rl("buffer", command, run, *flags)
    assert result.status == 2 and message in result.output
