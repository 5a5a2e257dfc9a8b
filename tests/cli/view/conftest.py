from contextlib import contextmanager

import pytest

from rl.cli.settings.resolve import resolve_settings
from rl.cli.view.logs import capture_logs
from rl.cli.view.watch import watch_run


@pytest.fixture
def watching(tmp_path):
    """`with watching(*flags, step=0) as watch`, for a run in `tmp_path` that prints to `capsys`."""

    @contextmanager
    def enter(*flags, step=0):
        words = ["--model-name", tmp_path / "gone", "--output-dir", tmp_path, *flags]
        config = resolve_settings([str(word) for word in words]).config
        with capture_logs() as logs:
            logs.show_run(config.log.level)
            with watch_run(config, logs, run_id="0123456789", step=step) as watch:
                yield watch

    return enter
