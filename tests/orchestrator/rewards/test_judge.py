import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import ValidationError

from rl.core.errors import UserError
from tests.support.tables import grade, open_rubric, reasons


class Parrot(BaseHTTPRequestHandler):
    """A judge whose reply is the response that it is asked to grade."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case, key = json.loads(request["messages"][1]["content"]), self.headers["Authorization"]
        self.server.seen.append((key, request["messages"][0]["content"], case))
        if refusal := self.server.refuse(request):
            self.send_response(refusal[0])
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()
            self.wfile.write(json.dumps({"error": refusal[1]}).encode())
            return
        refused = case["response"] == "refuse"
        choice = {"message": {"content": case["response"]}, "finish_reason": "stop"}
        self.send_response(401 if refused else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"error": f"Bad key {key}"} if refused else {"choices": [choice]}).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        server.seen, server.refuse, server.retry_after = [], lambda request: None, "1"
        server.reward = {
            "type": "judge",
            "base_url": f"http://127.0.0.1:{server.server_port}/v1",
            "model": "parrot",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_judges_last_line_is_the_score_and_anything_else_a_failure(server, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_KEY", "hush-hush")
    with open_rubric({**server.reward, "api_key_var": "JUDGE_KEY", "criteria": "It {rhymes}."}) as rubric:
        (refused,) = grade(rubric, "refuse")
        fair, bold, quoted, too_high = grade(
            rubric,
            "Fair.\nSCORE: 7",
            "**Score:** 10/10\n",
            'It says "SCORE: 10". No.',
            "SCORE: 11",
            answer="4",
        )
    assert (fair, bold) == (0.7, 1)
    assert "does not end in a score" in quoted and "does not end in a score" in too_high
    assert "401" in refused and "401" in caplog.text and "hush-hush" not in refused + caplog.text
    key, instructions, case = server.seen[-1]
    assert key == "Bearer hush-hush" and "It {rhymes}." in instructions
    assert (case["prompt"], case["reference_answer"]) == ("Why?", "4")


def test_no_key_is_sent_but_the_one_that_is_named(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush-hush")
    with open_rubric(server.reward) as rubric:
        assert grade(rubric, "SCORE: 0") == [0]
    assert server.seen[0][0] == "Bearer none"
    with pytest.raises(UserError, match="is not set"):
        open_rubric({**server.reward, "api_key_var": "NO_SUCH_VARIABLE"})


def test_a_model_that_refuses_temperature_is_asked_without_it(server):
    server.refuse = lambda request: (
        "temperature" in request and (400, {"message": "Unsupported: 'temperature'"})
    )
    with open_rubric(server.reward) as rubric:
        assert grade(rubric, "SCORE: 5") + grade(rubric, "SCORE: 6") == [0.5, 0.6]
    assert len(server.seen) == 3


def test_a_rate_limit_that_outlasts_the_timeout_is_waited_out(server, caplog):
    with open_rubric(server.reward, timeout=2) as rubric:
        until, server.retry_after = time.monotonic() + 2.5, "3"
        server.refuse = lambda request: time.monotonic() < until and (429, {"message": "Slow down"})
        assert grade(rubric, "SCORE: 5", "SCORE: 6") == [0.5, 0.6]
        assert len(server.seen) == 4 and caplog.text.count("at its rate limit") == 1

        server.refuse = lambda request: (429, {"message": "Pay first", "code": "insufficient_quota"})
        assert "Pay first" in grade(rubric, "SCORE: 5")[0]
        server.refuse, server.retry_after = lambda request: (429, {"message": "Tomorrow"}), "86400"
        assert "Tomorrow" in grade(rubric, "SCORE: 5")[0]


def test_a_judge_on_loopback_is_reached_without_the_proxy(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with open_rubric(server.reward) as rubric:
            assert grade(rubric, "SCORE: 5") == [0.5]


@pytest.mark.parametrize("reward", ["judge", {"type": "judge", "model": "parrot"}])
def test_there_is_no_default_endpoint(reward):
    with pytest.raises(ValidationError, match="base_url"):
        open_rubric(reward)


def test_what_the_judge_says_before_its_score_is_its_reason(server):
    with open_rubric(server.reward) as rubric:
        assert reasons(rubric, "It limps.\nSCORE: 3", "Fine.\n**Score:** 9") == ["It limps.", "Fine."]
