import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from rl.core.config import ModelConfig
from rl.core.errors import UserError
from rl.model.files.source import resolve_model
from tests.support.models import build_model


def resolve(name, revision=None):
    return resolve_model(ModelConfig(name=str(name), revision=revision))


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_a_folder_is_pinned_by_its_weights_not_its_place(tiny_model, tmp_path):
    pin = resolve(tiny_model).pin
    assert pin.startswith("sha256:")
    assert resolve(shutil.copytree(tiny_model, tmp_path / "copy")).pin == pin
    assert resolve(build_model(tmp_path / "other", seed=1)).pin != pin


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": None}, "no config.json"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"model.safetensors": None, "pytorch_model.bin": ""}, "Only safetensors"),
        (
            {"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "shard"}}'},
            "shard is missing",
        ),
    ],
)
def test_a_folder_that_is_not_a_model_is_refused(tiny_model, tmp_path, files, message):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    for name, text in files.items():
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text)
    with pytest.raises(UserError, match=message):
        resolve(folder)


def test_a_wrong_path_is_not_looked_up_on_the_hub(tiny_model, offline_cache):
    with pytest.raises(UserError, match="does not exist"):
        resolve(tiny_model / "typo")
    with pytest.raises(UserError, match="is a file"):
        resolve(tiny_model / "config.json")
    with pytest.raises(UserError, match="no revisions"):
        resolve(tiny_model, "main")


def test_a_cached_model_resolves_offline_to_its_commit(tiny_model, offline_cache):
    repository, commit = offline_cache / "models--team--tiny", "a" * 40
    snapshot = shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    source = resolve("team/tiny")
    assert (source.path, source.pin) == (snapshot, commit)
    with pytest.raises(UserError, match="team/other is not a folder, is not in the cache"):
        resolve("team/other")


@pytest.mark.parametrize(
    ("kind", "message"),
    [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "Unknown model team/tiny")],
)
def test_a_refusal_by_the_hub_is_explained(offline_cache, monkeypatch, kind, message):
    def refuse(*args, **options):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=message):
        resolve("team/tiny")


class Hub(BaseHTTPRequestHandler):
    """Has every model, with a config but no weights."""

    def do_GET(self):
        listing = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        model = {"id": "team/tiny", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(
            listing if "/tree/" in self.path else model if "/api/" in self.path else {}
        ).encode()
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": "a" * 40, "ETag": "b" * 40}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


def test_without_a_terminal_a_download_is_one_line_and_no_bar(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        variables["no_proxy"] = "127.0.0.1"
        command = [sys.executable, "-m", "rl", "--model-name", "team/tiny", "--output-dir", tmp_path / "run"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        hub.shutdown()
    assert done.stdout == "Fetching team/tiny from the hub.\n"
    (error,) = done.stderr.splitlines()
    assert "has no model.safetensors" in error
