import os

import pytest

# Before torch loads, and for child processes too: tiny models are fastest on one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
for name in [name for name in os.environ if name.startswith("RL_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama. Shared by all tests, so leave it as it is."""
    from tests.support.models import build_model

    return build_model(tmp_path_factory.mktemp("tiny-llama"))
