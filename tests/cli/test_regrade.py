"""`rl regrade` on real runs of the tiny model. The run's own reward must give back every score."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import load_from_disk
from transformers import AutoTokenizer

from rl.cli.logged import LoggedRollout
from tests.support.browser import running_browser
from tests.support.buffers import files_of
from tests.support.runs import PLUGINS, Runner, read_rows, rl, write_config
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401
from tests.support.templates import OPENS_THINK

GRADERS = """
def first(completion, answer, messages):
    assert [message["role"] for message in messages] == ["system", "user", "assistant"]
    if sum(completion.encode()) % 9 == 0:
        raise ValueError("a bug")
    return {"reward": (sum(completion.encode()) + answer) % 4 / 3, "reason": f"It has {len(completion)}."}

def opposite(completion, answer):
    return 1 - (sum(completion.encode()) + answer) % 4 / 3

def broken(completion):
    raise ValueError("still a bug")

def parts(content, reasoning, truncated):
    return len(content) + 10 * len(reasoning) + 100 * truncated

def whole(completion, messages):
    return (len(completion) + sum(len(message["content"]) for message in messages)) % 5
"""
GAME = """
import rl

class Dice(rl.Environment):
    max_turns = 3

    def dataset(self):
        return [{"prompt": str(number)} for number in range(6)]

    def respond(self, episode):
        episode.state["total"] = episode.state.get("total", 0) + sum(episode.completion.encode()) % 7
        return f"{episode.rng.randrange(100)}\\n[assistant] a trap"

    def score(self, episode):
        return episode.state["total"]

def load_environment():
    return Dice()
"""
TOOLS = """
import rl

def note(number: int, episode: rl.Episode) -> str:
    "Notes a number."
    episode.state["number"] = number
    return "noted"

class Notes(rl.Environment):
    tools = [note]

    def dataset(self):
        return [{"prompt": "a"}, {"prompt": "b"}]

    def score(self, episode):
        return episode.state.get("number", 0)

def load_environment():
    return Notes()
"""
ROWS = [{"prompt": f"say {number}", "answer": number, "level": number % 2} for number in range(8)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regrade")
    (folder / "graders.py").write_text(GRADERS)
    write_jsonl(folder / "rows.jsonl", ROWS)
    return folder


@pytest.fixture(scope="module")
def train(root, tiny_model, shared_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RL_SERVER_TOKEN", "test-token")
        yield Runner(write_config(root / "run.toml", tiny_model, shared_server), root)


def task(root):
    return ["--data", root / "rows.jsonl", "--orchestrator.environment.args.system-prompt", "Go."]


@pytest.fixture(scope="module")
def first(root, train):
    """Resumed from an earlier step, with batches queued and groups replayed at each checkpoint."""
    flags = [*task(root), "--reward", f"{root}/graders.py:first", "--ckpt.interval", 2, "--async-level", 1]
    flags += ["--buffer.type", "replay", "--buffer.share", 0.5, "--eval.holdout", 0.3, "--eval.interval", 4]
    train("first", *flags, "--max-steps", 3).succeeded()
    return train("first", *flags, "--max-steps", 6, "--ckpt.resume-step", 2).succeeded()


def regraded(*args, status=0):
    result = rl("regrade", *args, "--json")
    assert result.status == status, result.output
    return json.loads(next(line for line in result.output.splitlines() if line.startswith("{")))


def logged(run, steps):
    return [row for step in range(1, steps + 1) for row in run.rollouts(step) if row["status"] != "replayed"]


def imitate(model, buffer, folder, *flags):
    offline = ["--algorithm", "sft", "--orchestrator.offline.data", buffer, "--orchestrator.batch-size", 8]
    rl("--model-name", model, *flags, *offline, "--max-steps", 1, "--output-dir", folder).succeeded()
    return read_rows(folder / "rollouts/step_1.jsonl")


def history(folder):
    columns = ["problem_id", "attempts", "reward_mean", "reward_recent", "reward_grader", "best_rollout"]
    return load_from_disk(folder).select_columns(columns).to_list()


def test_the_same_reward_gives_the_checkpoints_own_buffer_with_what_was_not_logged_yet(first, tmp_path):
    checkpoint = first.folder / "checkpoints/step_4"
    before = files_of(first.folder)
    found = regraded(checkpoint, "--out", tmp_path / "out", status=1)  # The grader's bug is still there.
    assert history(tmp_path / "out") == history(checkpoint / "buffer")
    assert found["reward"]["count"] > sum(row["reward"] is not None for row in logged(first, 4))
    assert (found["rose"], found["fell"], found["notes"], found["skipped"]) == (0, 0, [], {})
    assert all(each["before"] == each["after"] for each in found["held_out"].values()) and found["held_out"]
    assert files_of(first.folder) == before


def test_another_reward_shows_what_changes_and_its_buffer_starts_a_run(first, root, train, tmp_path):
    reward = ["--reward", f"{root}/graders.py:opposite"]
    found = regraded(first.folder, *reward, "--out", tmp_path / "out", "--changes", tmp_path / "changes")
    assert found["reward"]["after"] == pytest.approx(1 - found["reward"]["before"])
    assert found["rankings"]["reversed"] and not found["rankings"]["ties"] + found["rankings"]["lost"]
    changes = [row for row in read_rows(tmp_path / "changes") if not row["held_out"] and row["step"] <= 6]
    assert [(row["completion"], row["before"]) for row in changes] == [
        (row["completion"], row["reward"]) for row in logged(first, 6)
    ]
    assert found["first_reward"] >= sum(row["status"] == "reward_error" for row in logged(first, 6)) > 0
    assert "now prefer a rollout to one that was better" in rl("regrade", first.folder, *reward).output

    flags = [*task(root), *reward, "--data", tmp_path / "out", "--no-buffer.from-scratch", "--ckpt"]
    second = train("second", *flags, "--max-steps", 1, "--async-level", 0).succeeded()
    assert "Another grader" not in second.output
    (note,) = regraded(second.folder)["notes"]
    assert f"{found['groups']} groups of the buffer's history" in note


def test_corrected_references_are_found_by_their_prompts_and_lost_problems_are_counted(first, root, tmp_path):
    rows = logged(first, 6)
    gone, fixed = list(dict.fromkeys(row["prompt"] for row in rows))[:2]
    edited = [
        row | {"answer": row["answer"] + (row["prompt"] == fixed)} for row in ROWS if row["prompt"] != gone
    ]
    data = ["--data", write_jsonl(tmp_path / "fixed.jsonl", edited)]
    found = regraded(first.folder, *data, "--changes", tmp_path / "changes", status=1)
    assert {row["prompt"] for row in read_rows(tmp_path / "changes")} == {fixed}
    assert found["skipped"]["whose problem is no longer in the data"] >= sum(
        r["prompt"] == gone for r in rows
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-steps", 3], "--max-steps would have no effect"),
        (["--reward", "judge"], "judge needs an endpoint"),
        (
            ["--reward", "{root}/graders.py:broken", "--changes", "{tmp}/changes"],
            "No rollout could be scored again: The reward broken failed",
        ),
        (["--changes", "{root}/rows.jsonl"], "is taken"),
    ],
)
def test_what_cannot_be_done_is_refused_and_no_buffer_is_written(first, root, flags, message, tmp_path):
    result = rl(
        "regrade",
        first.folder,
        *(str(each).format(root=root, tmp=tmp_path) for each in flags),
        "--out",
        tmp_path / "o",
    )
    assert result.status and message in result.output
    assert not list(tmp_path.iterdir())


def test_a_thought_that_the_prompt_opened_is_no_answer(root, train, tiny_model, tmp_path):
    thinker = shutil.copytree(tiny_model, tmp_path / "thinker")
    tokenizer = AutoTokenizer.from_pretrained(thinker)
    tokenizer.chat_template = OPENS_THINK
    tokenizer.save_pretrained(thinker)
    flags = [*task(root), "--model-name", thinker, "--reward", f"{root}/graders.py:parts", "--max-steps", 1]
    run = train("thinks", *flags).succeeded()
    assert any(LoggedRollout(row).last_turn.reasoning for row in run.rollouts(1))
    found = regraded(run.folder)
    assert (found["reward"]["count"], found["rose"], found["fell"]) == (8, 0, 0)

    row = run.rollouts(1)[0]
    text = f"Perhaps {row['prompt'][-1]}"
    thought = row | {"completion": text, "reading": {"reasoning": text, "content": ""}}
    said = {key: value for key, value in thought.items() if key != "reading"}
    write_jsonl(run.folder / "rollouts/step_1.jsonl", [thought, said])
    regraded(run.folder, "--reward", "number", "--changes", tmp_path / "changes")
    assert [(row["after"], row["reason"]) for row in read_rows(tmp_path / "changes")] == [
        (0, "No answer follows the reasoning."),
        (1, ""),
    ]


def test_an_environment_plays_its_turns_again_and_a_reward_sees_them_without_it(train, tiny_model, tmp_path):
    game = tmp_path / "dice.py"
    game.write_text(GAME)
    flags = ["--orchestrator.environment.id", game]
    run = train("game", *flags, "--max-steps", 1, "--ckpt", "--async-level", 0).succeeded()
    game.write_text(GAME.replace('return episode.state["total"]', 'return 2 * episode.state["total"]'))
    reward = regraded(run.folder)["reward"]
    assert (
        reward["count"] == 8 and reward["after"] == pytest.approx(2 * reward["before"]) and reward["before"]
    )

    game.write_text(GAME.replace("randrange(100)", "randrange(100) + 1"))
    assert "8 to which the environment now replies differently" in rl("regrade", run.folder).output
    counts = write_grader(tmp_path, "def grade(messages): return len(messages)")
    assert regraded(run.folder, "--reward", counts)["reward"]["after"] == 6

    buffer = run.folder / "checkpoints/step_1/buffer"
    imitated = imitate(tiny_model, buffer, tmp_path / "sft", *flags)
    best = [json.loads(row["best_rollout"]) for row in history(buffer) if row["best_rollout"]]
    assert [len(each["messages"]) for each in best] == [5, 5]
    assert {row["completion"] for row in imitated} == {e["completion"] for e in best}


def test_a_tool_runs_again_for_a_score_that_reads_its_notes(train, tiny_model, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    flags = ["--orchestrator.environment.id", tmp_path / "tools.py", "--orchestrator.seq-len", 1024]
    run = train("tools", *flags, "--max-steps", 1).succeeded()
    call = '<tool_call>{"name": "note", "arguments": {"number": 7}}</tool_call>'
    said = [("assistant", call), ("tool", "noted"), ("assistant", "")]
    row = run.rollouts(1)[0] | {"finish_reason": "stop", "completion": f"{call}\n[tool] noted\n[assistant] "}
    # The second is as an earlier release logged it.
    rows = [row | {"messages": [{"role": role, "content": text} for role, text in said]}, row]
    write_jsonl(run.folder / "rollouts/step_1.jsonl", rows)
    assert regraded(run.folder, "--out", tmp_path / "out")["reward"] == {"count": 2, "before": 0, "after": 7}
    write_jsonl(run.folder / "rollouts/step_1.jsonl", rows[:1])
    assert imitate(tiny_model, run.folder, tmp_path / "sft", *flags)[0]["completion"] == row["completion"]


def test_a_checkpoint_of_the_first_format_is_regraded_and_audited(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PLUGINS.parents[1] / "fixtures/format_1", tmp_path / "copy"))
    assert regraded("run", "--reward", "similarity", "--out", "out")["groups"]
    assert any(row["best_rollout"] for row in history("out"))
    assert "(copy): 0" in rl("buffer", "audit", "run").succeeded().output


def test_an_agents_answers_are_graded_without_the_agent(root, train, tmp_path):
    agent = Path(shutil.copy(PLUGINS / "agents_under_test.py", tmp_path))
    flags = ["--agent", f"{agent}:five_turns", "--data", root / "rows.jsonl", "--orchestrator.seq-len", 256]
    run = train("agent", *flags, "--reward", f"{root}/graders.py:whole", "--max-steps", 1).succeeded()
    agent.unlink()
    found = regraded(run.folder)
    assert (found["reward"]["count"], found["rose"], found["fell"]) == (8, 0, 0)


def test_show_follows_a_problem_through_the_run_with_the_graders_reasons(first):
    rows = logged(first, 6)
    problem = max({row["problem_id"] for row in rows}, key=[row["problem_id"] for row in rows].count)
    own = [row for row in rows if row["problem_id"] == problem]
    shown = json.loads(rl("buffer", "show", first.folder, "--problem", problem, "--json").succeeded().output)
    assert len(shown["groups"]) > 1
    assert [each["completion"] for group in shown["groups"] for each in group["rollouts"]] == [
        row["completion"] for row in own
    ]
    text = rl("buffer", "show", first.folder, "--problem", problem, "--groups", 1).succeeded().output
    assert f"Step {shown['groups'][-1]['step']}, mean reward" in text and text.count("  Step ") == 1
    assert "| grader: It has " in text
    text = rl("buffer", "show", first.folder / "checkpoints/step_6/buffer", "--problem", problem).output
    assert "  Its best rollout" in text and "  Step " not in text


def test_a_filtered_buffer_is_data_for_sft(first, root, tiny_model, tmp_path):
    rl("buffer", "filter", first.folder, tmp_path / "kept.jsonl", "--where", "level=1").succeeded()
    imitated = imitate(tiny_model, tmp_path / "kept.jsonl", tmp_path / "sft", *task(root))
    kept = read_rows(tmp_path / "kept.jsonl")
    best = {row["problem_id"]: json.loads(row["best_rollout"]) for row in kept if row["best_rollout"]}
    assert best and {row["level"] for row in kept} == {1}
    assert {row["problem_id"]: row["completion"] for row in imitated} == {
        name: each["completion"] for name, each in best.items()
    }


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_the_report_breaks_rewards_down_by_a_column(first, has_checkpoints, tmp_path):
    ignore = None if has_checkpoints else shutil.ignore_patterns("checkpoints")
    folder = shutil.copytree(first.folder, tmp_path / "run", ignore=ignore)
    rl("report", folder, "--by", "level", "--out", tmp_path / "page.html").succeeded()
    text = (tmp_path / "page.html").read_text().partition('type="application/json">')[2]
    (found,) = json.loads(text.partition("</script>")[0])["breakdowns"]
    assert [each["name"] for each in found["classes"]] == ["0", "1"]
    for each in found["classes"]:
        step = each["trained"]["x"][0]
        own = [
            r
            for r in first.rollouts(step)
            if r["status"] == "trained" and int(r["prompt"][-1]) % 2 == int(each["name"])
        ]
        assert each["trained"]["y"][0] == pytest.approx(
            sum(row["reward"] for row in own) / len(own), abs=1e-5
        )
    assert any(each["change"] and each["heldOut"]["x"] == [0, 4, 6] for each in found["classes"])
    assert "Did you mean" in rl("report", folder, "--by", "levl", "--out", tmp_path / "page.html").output


def test_a_browser_draws_a_line_and_a_row_for_each_value(first, tmp_path):
    rl("report", first.folder, "--by", "level", "--out", tmp_path / "page.html").succeeded()
    with running_browser(tmp_path / "profile") as browser:
        browser.open(tmp_path / "page.html")
        browser.evaluate("document.querySelector('.breakdown').scrollIntoView()")
        browser.wait_for("document.querySelector('.breakdown .plot').querySelectorAll('.trace').length === 2")
        cells = "[...document.querySelectorAll('.breakdown td:first-child')].map((cell) => cell.textContent)"
        assert browser.evaluate(cells) == ["0", "1"]


def test_an_evaluation_breaks_down_by_a_column(root, tiny_model, shared_server, train, tmp_path):
    flags = [*task(root), "--reward", f"{root}/graders.py:opposite", "--eval.max-tokens", 2, "--by", "level"]
    result = rl("eval", "--base-url", shared_server, *flags, "--json", "--samples", tmp_path / "samples")
    figures = json.loads(result.succeeded().output.splitlines()[-1])
    odd = [row["reward"] for row in read_rows(tmp_path / "samples") if row["answer"] % 2]
    assert figures["eval/by/level/1/reward/mean"] == pytest.approx(sum(odd) / 4)
    assert figures["eval/by/level/0/problems"] == 4
