"""The real embedded server, in a thread of the test's process."""

import contextlib
import socket
import threading
import time
from pathlib import Path

from rl.core.config import ModelConfig
from rl.model.files.source import resolve_model
from rl.protocol.http import HttpServer
from rl.server.app import create_app
from rl.server.config import InferenceConfig


@contextlib.contextmanager
def running_server(model_path: Path, token="test-token", wrap=None, **config):
    """Yield the base URL, which ends in /v1. The model's name is `str(model_path)`.

    `wrap(app)` returns the ASGI app to serve instead, to inject faults. The engine is `app.state.engine`.
    """
    source = resolve_model(ModelConfig(name=str(model_path)))
    app = create_app(source, InferenceConfig(**config), token=token)
    server = HttpServer(wrap(app) if wrap else app, handle_signals=False)
    with socket.create_server(("127.0.0.1", 0)) as sock:
        base_url = f"http://127.0.0.1:{sock.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.serve_on, args=(sock,), daemon=True)
        thread.start()
        try:
            deadline = time.monotonic() + 60
            while not server.started:
                assert thread.is_alive() and time.monotonic() < deadline, "The server did not start."
                time.sleep(0.005)
            yield base_url
        finally:
            server.should_exit = True
            thread.join(60)
            app.state.engine.close()
