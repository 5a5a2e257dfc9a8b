import itertools
import os

import pytest

# Before torch loads, and for child processes too: tiny models are fastest on one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
for name in [name for name in os.environ if name.startswith("RL_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the tests marked gpu or any_device, on a GPU.")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        # So that the device "auto" is the CPU on every host, in child processes too.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, as it is imported.
    elif not config.option.markexpr:
        config.option.markexpr = "gpu or any_device"


def pytest_runtest_setup(item):
    if item.config.getoption("--gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("torch sees no GPU")
    elif item.get_closest_marker("gpu"):
        pytest.skip("needs --gpu")


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Launches note themselves there, and not in the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama. Shared by all tests, so leave it as it is."""
    from tests.support.models import build_model

    return build_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def shared_server(tiny_model):
    """The base URL of a real server in a thread. Every run begins by sending it that run's weights."""
    from tests.support.server import running_server

    with running_server(tiny_model) as base_url:
        yield base_url


@pytest.fixture
def runner_for(tiny_model, tmp_path, monkeypatch):
    """Makes a `Runner` that samples from the server at a base URL, or with None from an embedded one."""
    from tests.support.runs import Runner, write_config

    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    names = (f"run{number}.toml" for number in itertools.count())
    return lambda base_url: Runner(write_config(tmp_path / next(names), tiny_model, base_url), tmp_path)


@pytest.fixture
def run(runner_for, shared_server):
    return runner_for(shared_server)


@pytest.fixture
def one_process():
    """The stages of a plan and the runs of a sweep share this process, which saves each its imports."""
    from tests.support.runs import jobs_in_this_process

    with jobs_in_this_process():
        yield


@pytest.fixture(scope="session")
def rounded_model(tiny_model, tmp_path_factory):
    """`tiny_model` stored in bfloat16, as most published models are. Only such weights are dithered."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("rounded-llama")
    AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16").save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return folder
