import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from rl.cli.serve import serve
from rl.core.errors import UserError
from rl.server.config import InferenceConfig


def test_the_command_serves_takes_updates_and_stops_on_a_signal(tiny_model, tmp_path):
    (tmp_path / "infer.toml").write_text("max_model_len = 100")
    command = [sys.executable, "-m", "rl", "serve", "@infer.toml", "--model-name", tiny_model, "--port", "0"]
    # As a script's background job, which starts with SIGINT ignored.
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
    environment = {**os.environ, "RL_SERVER_TOKEN": "secret"}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            with open_url(f"{url}/models", timeout=60) as response:
                assert json.load(response)["data"][0]["max_model_len"] == 100
            update = urllib.request.Request(
                url.removesuffix("v1") + "update_weights",
                json.dumps({"path": str(tiny_model), "version": "1"}).encode(),
                {"Authorization": "Bearer secret"},
            )
            with open_url(update, timeout=60) as response:
                assert json.load(response)["weight_version"] == "1"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 128 + signal.SIGINT
        finally:
            process.kill()


def test_every_setting_is_a_flag():
    assert InferenceConfig.model_fields.keys() <= inspect.signature(serve).parameters.keys()


def test_a_taken_port_and_a_bad_setting_are_refused_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="already in use"):
        serve(str(tmp_path), port=taken.getsockname()[1])
    with pytest.raises(UserError, match="max-sequences"):
        serve(str(tmp_path), max_sequences=0)
