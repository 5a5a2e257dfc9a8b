"""Headless Chromium, driven over its DevTools pipe."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--window-size=1280,1000",
]


def require_program(name):
    """Its path. A developer may lack it, but CI may not."""
    path = shutil.which(name)
    if path is None:
        assert not os.environ.get("CI"), f"{name} is not installed."
        pytest.skip(f"{name} is not installed.")
    return path


class Browser:
    def __init__(self, channel):
        self._channel, self._received, self._ids = channel, b"", itertools.count(1)
        self._events, self._session = [], {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._ids)
        request = {"id": number, "method": method, "params": params, **self._session}
        self._channel.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._next_message()).get("id") != number:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def open(self, path):
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for(f"location.href === {json.dumps(path.as_uri())} && document.readyState === 'complete'")

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, expression, seconds=60):
        deadline = time.monotonic() + seconds
        while not self.evaluate(f"Boolean({expression})"):
            assert time.monotonic() < deadline, (expression, self.complaints)
            time.sleep(0.05)

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(n => n.textContent)"
        )

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    @property
    def requests(self):
        return [event["request"]["url"] for event in self._named("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """Uncaught exceptions, and whatever the page's security policy blocked."""
        logged = [event for event in self._named("Log.entryAdded") if event["entry"]["level"] == "error"]
        return self._named("Runtime.exceptionThrown") + logged

    def _named(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _next_message(self):
        while b"\0" not in self._received:
            chunk = self._channel.recv(1 << 20)
            assert chunk, "Chromium has ended."
            self._received += chunk
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def running_browser(profile):
    flags = [*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", require_program("chromium"), *flags]
    with theirs:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, stdin=theirs, start_new_session=True, **quiet)
    try:
        with ours:
            yield Browser(ours)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(30)
