import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """With --gpu a real one, and otherwise the CPU in its place."""
    if request.config.getoption("--gpu"):
        return "cuda"
    from tests.support.interpreter import emulate_gpu

    emulate_gpu(monkeypatch)
    return "cpu"
