"""Somebody else's run, through every command. It is the release's checkpoint, with its config rewritten."""

import json
import shlex
import shutil
import socket
import time
from pathlib import Path

import pytest
import tomli
import tomli_w

import rl as api
from rl.orchestrator.checkpoint.manifest import Summary, read_manifest, write_manifest
from tests.support.runs import rl

FIXTURES = Path(__file__).parents[2] / "fixtures/format_1"
SAVED = Path("theirs/checkpoints/step_2")
CODE = "open('ran', 'w')\n\ndef grade(completion):\n    return len(completion) % 3\n"
ENVIRONMENT = {"id": "qa", "args": {"dataset_name": "problems.jsonl"}}

RESUME = "--output-dir theirs --ckpt.resume-step latest --max-steps 3"
BRANCH = "--output-dir mine --ckpt.resume-from theirs --max-steps 3"
STAGE = "stage theirs --output-dir mine --max-steps 1"
READ_THE_CONFIG = [RESUME, BRANCH, STAGE, "eval theirs", f"eval {SAVED}", "regrade theirs"]
READ_THE_FILES = [
    *READ_THE_CONFIG,
    "ckpt export theirs out --keep-adapter",
    f"ckpt export {SAVED} out",
    "buffer stats theirs",
    "buffer show theirs",
    "buffer filter theirs out",
    "buffer audit theirs",
    "report theirs",
]


@pytest.fixture(autouse=True)
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    shutil.copytree(FIXTURES / "lora_replay", "theirs")
    shutil.copytree(FIXTURES / "tiny", "tiny")
    shutil.copy(FIXTURES / "problems.jsonl", "problems.jsonl")
    change_json(SAVED / "model/adapter_config.json", base_model_name_or_path=str(tmp_path / "tiny"))
    Path("code.py").write_text(CODE)
    Path("private.jsonl").write_text('{"prompt": "a secret", "answer": "1"}\n')


@pytest.fixture
def judge():
    """A judge's table. Nobody may connect to its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        yield {"type": "judge", "base_url": url, "model": "m", "api_key_var": "RL_SERVER_TOKEN"}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def seal(folder=SAVED):
    step = read_manifest(folder).step
    (folder / "manifest.json").unlink()
    write_manifest(folder, Summary(step=step))


def change_json(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    seal()


def change_config(key, value, folder=SAVED):
    table = inner = tomli.loads((folder / "config.toml").read_text())
    *tables, name = key.split(".")
    for each in tables:
        inner = inner.setdefault(each, {})
    inner[name] = value
    (folder / "config.toml").write_text(tomli_w.dumps(table))
    seal(folder)


def command(line):
    return rl(*shlex.split(line))


def assert_refused(line, words):
    result = command(line)
    assert (result.status, words in result.output, "--trust-code" in result.output) == (2, True, True), result
    assert not any(map(Path.exists, map(Path, ["ran", "mine", "out", "report.html"])))


@pytest.mark.parametrize("line", READ_THE_CONFIG)
def test_their_code_judge_and_choice_of_data_are_refused_by_every_command(line, judge):
    for args, words in [
        ({"reward": "code.py:grade"}, "code.py:grade"),
        ({"reward": judge}, judge["base_url"]),
        ({"eval_dataset_name": "private.jsonl"}, "private.jsonl"),
        ({"eval_dataset_name": "their/dataset"}, "their/dataset"),
    ]:
        change_config("orchestrator.environment.args", ENVIRONMENT["args"] | args)
        assert_refused(line, words)


@pytest.mark.parametrize("line", [RESUME, BRANCH, STAGE])
@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("orchestrator.client.api_key_var", "HOME", "api_key_var"),
        ("orchestrator.callbacks", [{"type": "code.py:grade"}], "code.py:grade"),
        ("trainer.log", {"wandb": {}}, "log.wandb"),
    ],
)
def test_their_variables_callbacks_and_trackers_are_refused(line, key, value, words):
    change_config(key, value)
    assert_refused(line, words)


def test_their_server_is_refused_unless_the_user_names_one(judge):
    change_config("orchestrator.client.base_url", judge["base_url"])
    assert_refused(BRANCH, judge["base_url"])
    command(
        f"{BRANCH} --dry-run --orchestrator.client.base-url {judge['base_url']} --log.level info"
    ).succeeded()
    command(f"{BRANCH} --dry-run --trust-code").succeeded()


def test_the_python_api_has_the_same_gate():
    change_config("orchestrator.environment.args.reward", "code.py:grade")
    with pytest.raises(api.UserError, match="--trust-code"):
        api.train(output_dir="mine", max_steps=3, ckpt={"resume_from": "theirs"})
    assert not Path("ran").exists()


def test_a_stage_with_the_users_file_takes_none_of_their_list_of_environments():
    listed = [{"id": "qa", "args": {"dataset_name": "problems.jsonl", "reward": "code.py:grade"}}]
    change_config("orchestrator.environment", listed)
    Path("mine.toml").write_text("max_steps = 1")
    assert_refused(f"{STAGE} @mine.toml", "code.py:grade")
    for own in (ENVIRONMENT, [ENVIRONMENT]):
        Path("mine.toml").write_text(tomli_w.dumps({"orchestrator": {"environment": own}}))
        assert "code.py" not in command(f"{STAGE} @mine.toml --dry-run").succeeded().output
    assert not Path("ran").exists()


def test_the_users_missing_file_is_not_replaced_by_one_that_the_checkpoint_points_to():
    shutil.move("code.py", "theirs/code.py")
    source = {"text": "code.py:grade", "path": "code.py", "digest": ""}
    record = SAVED / "state/launch/state.json"
    change_json(record, sources={"orchestrator.environment.args.reward.0.function": source})
    assert_refused(f"{BRANCH} --data problems.jsonl --reward code.py:grade", "theirs/code.py")


def test_filter_prints_no_command_that_would_run_their_code():
    change_config("orchestrator.environment.args.reward", "code.py:grade")
    *notice, printed = command("buffer filter theirs kept.jsonl").succeeded().output.splitlines()
    assert "config.toml" not in printed and "code.py:grade" in "".join(notice)
    assert "config.toml" in command("buffer filter theirs all.jsonl --trust-code").output.splitlines()[-1]


def test_data_is_read_if_it_came_with_the_run_or_is_what_the_run_recorded():
    command(f"{BRANCH} --dry-run").succeeded()
    shutil.copy("private.jsonl", "problems.jsonl")
    assert_refused(BRANCH, "problems.jsonl")
    change_config("orchestrator.environment.args.dataset_name", "theirs/rows.jsonl")
    Path("theirs/rows.jsonl").symlink_to("../private.jsonl")
    assert_refused(BRANCH, "rows.jsonl")
    Path("theirs/rows.jsonl").unlink()
    shutil.copy("private.jsonl", "theirs/rows.jsonl")
    command(f"{BRANCH} --dry-run").succeeded()


@pytest.mark.parametrize("line", READ_THE_FILES)
def test_an_unlisted_link_to_a_private_file_is_refused_by_every_command(line):
    (SAVED / "model/notes.txt").symlink_to(Path("private.jsonl").resolve())
    assert_refused(line, "notes.txt")


@pytest.mark.parametrize("target", ["private.jsonl", "tiny"])
def test_a_link_in_a_final_model_is_not_copied_into_an_export(target):
    shutil.move(SAVED / "model", "theirs/model")
    shutil.rmtree("theirs/checkpoints")
    Path("theirs/model/notes").symlink_to(Path(target).resolve())
    assert_refused("ckpt export theirs out --keep-adapter", "notes")
    Path("theirs/model/notes").unlink()
    command("ckpt export theirs out --keep-adapter").succeeded()
    assert Path("out/adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "logs/rl.log", ".config.toml.partial", "rollouts/step_1.jsonl"]
)
def test_a_link_among_the_runs_own_files_is_neither_read_nor_written(name):
    Path("theirs", name).parent.mkdir(exist_ok=True)
    Path("theirs", name).symlink_to(Path("private.jsonl").resolve())
    for line in (RESUME, "report theirs"):
        assert_refused(line, name)


def test_a_link_is_found_behind_one_that_stays_inside():
    Path("theirs/hidden").mkdir()
    Path("theirs/hidden/notes.txt").symlink_to(Path("private.jsonl").resolve())
    (SAVED / "model/more").symlink_to(Path("theirs/hidden").resolve())
    assert_refused("ckpt export theirs out --keep-adapter", "notes.txt")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("model/model.safetensors.index.json", {"weight_map": {"a": "../../../../tiny/model.safetensors"}}),
        ("model/tokenizer_config.json", {"vocab_file": "private.jsonl"}),
        ("buffer/state.json", {"_data_files": [{"filename": "../../../../private.jsonl"}]}),
        ("model/adapter_base.json", {"pin": "main"}),
    ],
)
def test_a_name_inside_a_file_leads_no_further_than_a_link(name, keys):
    change_json(SAVED / name, **keys)
    assert_refused("ckpt export theirs out", "leads to")


def test_a_download_in_the_hubs_cache_is_no_escape():
    snapshot = shutil.copytree(SAVED, Path("models--a--b/snapshots/0123"))
    Path("models--a--b/blobs").mkdir()
    (snapshot / "config.toml").rename("models--a--b/blobs/ab")
    (snapshot / "config.toml").symlink_to("../../blobs/ab")
    command(f"buffer stats {snapshot}").succeeded()


def as_if_launched_here(seconds_ago):
    shutil.copy(SAVED / "config.toml", "theirs/config.toml")
    moment = time.localtime(Path("theirs/config.toml").stat().st_ctime - seconds_ago)
    Path("theirs/history.jsonl").write_text(
        json.dumps({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z", moment)})
    )


def test_a_run_without_a_note_resumes_where_it_was_written_as_in_the_release(judge):
    change_config("orchestrator.environment.args.reward", [judge])
    shutil.move("theirs/checkpoints", "disk")
    Path("theirs/checkpoints").symlink_to("../disk")
    as_if_launched_here(0)
    command(f"{RESUME} --dry-run").succeeded()
    assert_refused("eval theirs", judge["base_url"])
    as_if_launched_here(60)  # A copy is stamped later than its launch.
    assert_refused(RESUME, "disk")
    change_config("orchestrator.environment.args.reward", [{"type": "function", "function": "code.py:grade"}])
    as_if_launched_here(0)
    assert_refused(RESUME, "code.py:grade")


def test_a_run_without_a_note_does_not_choose_the_program_that_its_agent_is():
    args = ENVIRONMENT["args"] | {"command": ["touch", "ran"]}
    change_config("orchestrator.environment", {"id": "agent", "args": args})
    as_if_launched_here(0)
    assert_refused(f"{RESUME} --data problems.jsonl --dry-run", "args.command")


def test_ones_own_run_needs_no_flag_and_its_id_gives_a_stranger_nothing(run, judge, monkeypatch):
    task = ["--data", "problems.jsonl", "--reward", "code.py:grade", "--eval.holdout", 0.5]
    run("own", *task, "--max-steps", 1, "--ckpt").succeeded()
    Path("code.py").write_text(CODE + "# Edited since.\n")
    with Path("problems.jsonl").open("a") as file:
        file.write("\n")
    shutil.copytree("own", "copy")
    for line in ["--output-dir copy --ckpt.resume-step 1 --max-steps 2", "stage own --output-dir two"]:
        command(f"{line} --dry-run").succeeded()
    assert not any(b"test-token" in path.read_bytes() for path in Path("own").rglob("*") if path.is_file())

    # The same config, in a folder where `code.py` is somebody else's.
    shutil.copytree("own", "project/own")
    for name in ("code.py", "problems.jsonl"):
        shutil.copy(name, "project")
    with monkeypatch.context() as patch:
        patch.chdir("project")
        assert_refused("eval own", "code.py:grade")

    Path("ran").unlink()
    change_config("orchestrator.environment.args.reward", [judge], Path("copy/checkpoints/step_1"))
    assert_refused("eval copy", judge["base_url"])
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another-user").resolve()))
    assert_refused("eval own", "code.py:grade")
