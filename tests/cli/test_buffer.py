import base64
import io
import json
import shlex
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rl.cli.buffer import app
from rl.cli.settings.resolve import resolve_settings
from rl.core.errors import RunError, UserError
from rl.data.tables import read_table
from rl.orchestrator.checkpoint.manifest import Summary
from rl.orchestrator.checkpoint.store import CheckpointStore
from tests.support.buffers import buffer_of, files_of, group_of

ROWS = [
    {"id": "solved", "prompt": "[red]\x1b[2J", "answer": "007", "task": "math", "info": {"a": 0.3}},
    {"id": "lately", "prompt": "b", "answer": "1e5", "task": "math", "info": {"b": {"c": [1, "x"]}}},
    {"id": "lost", "prompt": "c", "answer": "2020-01-01", "task": "code", "info": {}},
    {"id": "hard", "prompt": "é", "answer": 7, "task": "code", "info": {"n": 2**70}},
    {"id": "new", "prompt": "e", "answer": "7", "task": None, "info": None},
]
MEANS = {"solved": [1.0, 1.0], "lately": [0.0, 0.5, 1.0], "lost": [1.0, 0.75], "hard": [0.0]}
ONE_ENVIRONMENT = """
[orchestrator.environment]
id = "qa"
args = {dataset_name = "old", dataset_split = "dev", eval_split = "test"}
"""
TWO_ENVIRONMENTS = """
[[orchestrator.environment]]
id = "reverse-text"
[[orchestrator.environment]]
id = "qa"
args = {dataset_name = "old", system_prompt = "Be brief."}
"""


def make_run(tmp_path, config=ONE_ENVIRONMENT):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    buffer = buffer_of(read_table(str(tmp_path / "rows.jsonl")))

    def write(folder):
        buffer.save(folder)
        (folder / "config.toml").write_text(config)

    store = CheckpointStore(tmp_path / "my run" / "checkpoints")
    buffer.load(store.commit(Summary(step=9), write))
    buffer.update([group_of(name, [mean]) for name, means in MEANS.items() for mean in means])
    buffer.sample_rollouts(7)
    store.commit(Summary(step=10), write)
    return tmp_path / "my run"


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path)


def rl_buffer(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("inside", ["", "checkpoints/step_10", "checkpoints/step_10/buffer"])
def test_stats_reads_a_run_a_checkpoint_or_a_dataset(run, inside):
    stats = json.loads(rl_buffer("stats", run / inside, "--json"))
    assert [each["problems"] for each in stats.pop("histogram")] == [1, 0, 0, 0, 0, 1, 0, 0, 1, 1]
    assert stats == {
        **{"problems": 5, "never_tried": 1, "solved": 2, "attempts": 8, "held_groups": 1},
        **{"reward_mean": 0.59375, "pools": {"easy": 2, "normal": 2, "hard": 1}},
    }
    assert "2 easy, 2 normal, 1 hard" in rl_buffer("stats", run / inside)


def test_stats_of_a_buffer_with_nothing_tried(run):
    assert "never tried    5" in rl_buffer("stats", run / "checkpoints/step_9")


def test_show_lists_histories_and_keeps_text_as_text(run):
    shown = rl_buffer("show", run, "--limit", 2)
    assert "lately  easy  attempts 3  mean 0.50  recent 0.00 0.50 1.00" in shown
    assert "[red]" in shown and "\x1b" not in shown and "2 of 5" in shown
    assert json.loads(rl_buffer("show", run, "--json", "--difficulty", "hard"))["row"] == ROWS[3]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--drop-solved", "lost hard new"),
        ("--drop-solved --last 2", "lately lost hard new"),
        ("--drop-solved --last 3", "solved lately lost hard new"),
        ("--drop-solved --solved-at 0.75", "hard new"),
        ("--min-reward 0.5 --max-reward 0.9", "lately lost new"),
        ("--min-attempts 1 --max-attempts 2", "solved lost hard"),
        ("--difficulty hard --difficulty easy", "solved lately hard"),
        ("--task code --task default", "lost hard new"),
    ],
)
def test_filter_keeps_what_passes_every_condition(run, tmp_path, flags, kept):
    printed = rl_buffer("filter", run, tmp_path / "out", *flags.split())
    assert list(read_table(str(tmp_path / "out"))["problem_id"]) == kept.split()
    assert f"Kept {len(kept.split())} of 5 problems and dropped {5 - len(kept.split())}" in printed


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.jsonl"])
def test_values_and_history_survive_in_every_format_and_the_source_is_untouched(run, tmp_path, name):
    before = files_of(run)
    rl_buffer("filter", run, tmp_path / name)
    written = read_table(str(tmp_path / name))
    assert list(written.select_columns(list(ROWS[0]))) == ROWS
    assert list(written) == list(read_table(str(run / "checkpoints/step_10/buffer")))
    assert rl_buffer("stats", tmp_path / name, "--json") == rl_buffer("stats", run, "--json")
    assert files_of(run) == before


def next_stage(run, out):
    command = shlex.split(rl_buffer("filter", run, out, "--drop-solved").splitlines()[-1])
    return resolve_settings(command[1:]).config


def test_the_printed_command_configures_the_next_stage(run, tmp_path):
    config = next_stage(run, tmp_path / "it's out")
    args = config.orchestrator.environment.args
    assert (args.dataset_name, args.dataset_split) == (str(tmp_path / "it's out"), None)
    assert (args.eval_dataset_name, args.eval_split) == ("old", "test")
    assert not config.orchestrator.buffer.from_scratch
    assert config.model.name == str(run / "checkpoints/step_10/model")


@pytest.mark.parametrize(("holdout", "split"), [("eval.holdout = 0.2", "train"), ("", "test")])
def test_the_next_stage_evaluates_on_the_same_subset_and_split(tmp_path, holdout, split):
    saved = f"""
    model.name = "org/model"
    [orchestrator]
    {holdout}
    [orchestrator.environment]
    id = "qa"
    args = {{dataset_name = "old", dataset_subset = "main", dataset_split = "train", eval_split = "test"}}
    """
    args = next_stage(make_run(tmp_path, saved), tmp_path / "out").orchestrator.environment.args
    assert (args.eval_dataset_name, args.eval_subset, args.eval_split) == ("old", "main", split)


@pytest.mark.parametrize(("holdout", "evaluated"), [("eval.holdout = 0.2", "old"), ("", None)])
def test_the_next_stage_drops_the_revision_and_keeps_what_reverse_text_held_out(tmp_path, holdout, evaluated):
    saved = f"""
    model = {{name = "org/model", revision = "v1"}}
    [orchestrator]
    environment = {{id = "reverse-text", args = {{dataset_name = "old"}}}}
    {holdout}
    """
    config = next_stage(make_run(tmp_path, saved), tmp_path / "out")
    assert (config.model.revision, config.orchestrator.environment.args.eval_dataset_name) == (
        None,
        evaluated,
    )


def test_the_printed_command_points_every_environment_at_the_new_dataset(tmp_path):
    config = next_stage(make_run(tmp_path, TWO_ENVIRONMENTS), tmp_path / "out")
    assert [each.args.dataset_name for each in config.orchestrator.environment] == [str(tmp_path / "out")] * 2
    assert config.orchestrator.environment[1].args.system_prompt == "Be brief."


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("rows.jsonl", "already exists"),
        ("'my run/checkpoints/step_10/new'", "never changed"),
        ("out.csv", "name a folder"),
        ("out --min-attempts 9", r"No problem is left \(5 by --min-attempts\)"),
        ("out --last 2", "needs --drop-solved"),
        ("out --drop-solved --last 9", "from 1 to 8"),
        ("out --min-reward nan", "finite"),
        ("out --min-reward 1 --max-reward 0", "is above"),
        ("out --difficulty medium", "none of easy"),
        ("out --task maths", "Did you mean math"),
    ],
)
def test_a_filter_that_cannot_be_meant_writes_nothing(run, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=message):
        rl_buffer("filter", run, *shlex.split(args))
    assert files_of(tmp_path) == before


def test_a_source_without_history_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="no buffer history"):
        rl_buffer("stats", tmp_path / "rows.jsonl")
    (tmp_path / "config.toml").touch()
    with pytest.raises(UserError, match="Train with --ckpt"):
        rl_buffer("stats", tmp_path)


class Hub(BaseHTTPRequestHandler):
    """The few routes of the hub that an upload uses."""

    def do_GET(self):
        self.reply([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.server.files])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}/datasets/me/stage"
        if self.path.endswith("/repos/create"):
            self.server.created = json.loads(body)
            self.reply({"url": url})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [file | plain for file in json.loads(body)["files"]]})
        else:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply({"commitUrl": f"{url}/commit/0", "commitOid": "0"})

    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@pytest.fixture
def hub(monkeypatch):
    def loopback_only(host, *args, resolve=socket.getaddrinfo, **kwargs):
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "test-token")
        monkeypatch.setenv("no_proxy", "*")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def test_push_to_hub_uploads_privately_and_never_replaces_data(run, tmp_path, hub):
    assert "Pushed to me/stage" in rl_buffer(
        "filter", run, tmp_path / "a.parquet", "--push-to-hub", "me/stage"
    )
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    pushed = dict(hub.files)
    table = pq.read_table(io.BytesIO(pushed["data/train-00000-of-00001.parquet"]))
    assert table == pq.read_table(tmp_path / "a.parquet")
    with pytest.raises(RunError, match="already holds data"):
        rl_buffer("filter", run, tmp_path / "b", "--drop-solved", "--push-to-hub", "me/stage")
    assert hub.files == pushed
    assert len(read_table(str(tmp_path / "b"))) == 3
