"""`engine = "vllm"`, with a script in the place of the `vllm` command."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from rl.core.errors import UserError
from rl.run.serving import Serving
from rl.trainer.trainer import Trainer
from tests.support.runs import is_gone, rl, wait_for
from tests.support.sources import quantise_fp8, tensors_in
from tests.support.stand_ins import Vllm, serving

ENGINE = ["--inference.engine", "vllm", "--trainer.device", "cpu"]
SHARED = [*ENGINE[:2], "--async-level", 0]
"""The trainer's device is "auto", which counts as GPU 0 until it is found to be the CPU."""

# Like vLLM, it has a worker that outlives it.
SCRIPT = """#!{python}
import json, os, subprocess, sys, time
worker = subprocess.Popen(["sleep", "300"])
with open({log!r}, "a") as log:
    print(json.dumps(dict(args=sys.argv[1:], env=dict(os.environ), pids=[os.getpid(), worker.pid])), file=log)
time.sleep(300)
"""


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Puts the script on PATH, and returns a function that lists its starts so far."""
    log, script = tmp_path / "starts.jsonl", tmp_path / "bin/vllm"
    log.touch()
    script.parent.mkdir()
    script.write_text(SCRIPT.format(python=sys.executable, log=str(log)))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    return lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def all_gone(starts):
    pids = {pid for start in starts for pid in start["pids"]}
    return all(is_gone(process) for process in psutil.process_iter() if process.pid in pids)


def value(start, flag):
    return start["args"][start["args"].index(flag) + 1]


def test_a_run_starts_vllm_on_its_own_gpus_restarts_it_and_ends_it(
    runner_for, tiny_model, starts, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,3,4,5,6")
    monkeypatch.setenv("MASTER_PORT", "29500")

    client = Serving.client

    def kill_one_and_answer_for_both(self):
        first = wait_for(lambda: len(starts()) == 2 and starts())[0]
        psutil.Process(first["pids"][0]).kill()
        wait_for(lambda: len(starts()) == 3 and all_gone([first]))
        for start in starts()[1:]:
            stand_in = Vllm(tiny_model, key=start["env"]["VLLM_API_KEY"])
            stack.enter_context(serving(stand_in, int(value(start, "--port"))))
        return client(self)

    monkeypatch.setattr(Serving, "client", kill_one_and_answer_for_both)
    flags = ["--inference.gpus", "[1, 2, 3, 4]", "--inference.tensor-parallel", 2, "--max-steps", 1]
    with ExitStack() as stack:
        result = runner_for(None)("run", *ENGINE, *flags).succeeded()
    assert "Restart 1 of 3" in result.output
    assert wait_for(lambda: all_gone(starts()), 30)
    assert {start["env"]["CUDA_VISIBLE_DEVICES"] for start in starts()} == {"3,4", "5,6"}
    written = "".join(
        path.read_text() for path in [*result.folder.glob("logs/*"), result.folder / "config.toml"]
    )
    for start in starts():
        environment = start["env"]
        wanted = ("--host", "--logprobs-mode", "--tensor-parallel-size", "--max-model-len")
        assert [value(start, flag) for flag in wanted] == ["127.0.0.1", "processed_logprobs", "2", "128"]
        assert environment["VLLM_NO_USAGE_STATS"] == environment["VLLM_SERVER_DEV_MODE"] == "1"
        assert "MASTER_PORT" not in environment
        assert not {"--enable-sleep-mode", "--kv-cache-memory-bytes"} & set(start["args"])
        assert environment["VLLM_API_KEY"] not in " ".join(start["args"]) + written


@pytest.fixture
def on_the_trainers_gpu(runner_for, tiny_model, starts, monkeypatch):
    """`run(stand_in, *flags)` trains with the stand-in at the port of the vLLM that the run starts."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-none")
    client = Serving.client

    def run(stand_in, *flags):
        def answer(self):
            stack.enter_context(serving(stand_in, int(value(wait_for(starts)[-1], "--port"))))
            return client(self)

        monkeypatch.setattr(Serving, "client", answer)
        with ExitStack() as stack:
            return runner_for(None)("run", *SHARED, *flags)

    return run


@pytest.mark.parametrize("flags", [[], ["--trainer.lora.rank", 8]], ids=["full", "lora"])
def test_on_one_gpu_vllm_sleeps_while_the_trainer_works_and_wakes_to_its_weights(
    on_the_trainers_gpu, tiny_model, starts, monkeypatch, flags
):
    async def note(route, body):
        if route == "/wake_up":
            has_gradients.append(any(each.grad is not None for each in trainers[0].model.parameters()))

    def noted_step(self, *arguments):
        trainers.append(self)
        asleep.append(server.asleep)
        return step(self, *arguments)

    server, step = Vllm(tiny_model, lora=bool(flags), hook=note), Trainer.step
    trainers, asleep, has_gradients = [], [], []
    monkeypatch.setattr(Trainer, "step", noted_step)
    flags = [*flags, "--max-steps", 3, "--inference.cache-gb", 0.5, "--orchestrator.eval.interval", 2]
    trained = [row for row in on_the_trainers_gpu(server, *flags).succeeded().metrics if row.get("grad_norm")]
    assert (asleep, set(has_gradients)) == ([{"weights", "kv_cache"}] * 3, {False})
    assert len(trained) > 1 and max(row["mismatch_kl"] for row in trained) < 1e-8
    (start,) = starts()
    assert ("--enable-sleep-mode" in start["args"], start["env"]["CUDA_VISIBLE_DEVICES"]) == (
        True,
        "GPU-none",
    )
    assert value(start, "--kv-cache-memory-bytes") == str(2**29)


def test_an_evaluation_hands_vllm_a_quantised_model_as_it_is(tiny_model, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_model, tmp_path / "awq")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a", "answer": "b"}')

    def programs(model, *_, **__):
        raise UserError(f"vLLM is given {model.path}")

    monkeypatch.setattr("rl.run.serving.find_vllm", lambda: "vllm")
    monkeypatch.setattr("rl.run.serving.vllm_programs", programs)
    flags = ["eval", source, "--data", data, "--reward", "exact", "--inference.device", "cpu"]
    assert "cannot undo" in " ".join(rl(*flags).output.split())
    assert str(source) in "".join(rl(*flags, *ENGINE[:2]).output.partition("vLLM is given")[2].split())


def test_vllm_starts_from_a_plain_copy_of_a_quantised_model(
    on_the_trainers_gpu, tiny_model, starts, tmp_path
):
    meant, served = quantise_fp8(source := shutil.copytree(tiny_model, tmp_path / "fp8")), {}

    async def look(route, body):
        folder = Path(starts()[0]["args"][1])
        assert "quantization_config" not in (folder / "config.json").read_text()
        served.update(tensors_in(folder))

    flags = ["--model-name", source, "--max-steps", 1, "--trainer.loss.kl-coef", 0.1]
    (step,) = on_the_trainers_gpu(Vllm(source, hook=look), *flags).succeeded().metrics
    assert step["kl"] == 0 < step["grad_norm"]
    assert served.keys() == meant.keys()
    assert all(served[name].equal(tensor.bfloat16()) for name, tensor in meant.items())
    assert not Path(starts()[0]["args"][1]).exists()


@pytest.mark.parametrize(
    ("route", "message"), [("/sleep", "did not make room"), ("/wake_up", "--inference.cache-gb")]
)
def test_a_vllm_that_cannot_sleep_or_wake_ends_the_run_resumably(
    on_the_trainers_gpu, tiny_model, route, message
):
    async def fail(called, body):
        if called == route and "/wake_up" in server.calls:
            return 500, {"error": {"message": "CUDA out of memory."}}

    server = Vllm(tiny_model, hook=fail)
    failed = on_the_trainers_gpu(server, "--max-steps", 3)
    assert (failed.status, message in failed.output, failed.saved_steps) == (1, True, [1]), failed.output


def test_vllm_and_its_workers_end_when_the_launcher_is_gone(starts):
    script = "from rl.core.processes import Child; import sys\n"
    script += "child = Child('rl.server.vllm:become', {'command': ['vllm']}); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as launcher:
        assert not all_gone(wait_for(starts))
        launcher.kill()
    assert wait_for(lambda: all_gone(starts()), 30)


def test_a_cpu_build_is_refused_for_weights_that_it_would_not_reload(runner_for, starts):
    refused = runner_for(None)("run", *ENGINE, "--inference.device", "cpu")
    assert (refused.status, "tied output layer" in refused.output, starts()) == (2, True, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (ENGINE, "no GPU to share"),
        (ENGINE[:2], "--async-level 0"),
        ([*SHARED, "--inference.tensor-parallel", 2], "no multiple"),
        ([*ENGINE, "--inference.device", "cuda:1"], "not in device"),
        (["--inference.gpus", "[1]"], "are for engine"),
        ([*ENGINE, "--inference.gpus", "[1, 1]"], "distinct"),
        ([*ENGINE, "--inference.gpus", "[1]", "--inference.tensor-parallel", 2], "multiple"),
        ([*ENGINE, "--inference.gpus", "[1]", "--inference.threads", 9], "no threads"),
        ([*ENGINE[:2], "--inference.gpus", "[1]", "--trainer.workers", 2], "--async-level 0"),
        ([*ENGINE, "--inference.gpus", "[2]"], "CUDA_VISIBLE_DEVICES lists 2"),
        ([*ENGINE, "--inference.gpus", "[1]"], "no vllm command"),
        (["--orchestrator.client.server-type", "vllm"], "base_url"),
    ],
)
def test_a_setup_that_cannot_work_is_refused_before_anything_starts(runner_for, monkeypatch, flags, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    refused = runner_for(None)("run", *flags)
    assert (refused.status, message in refused.output) == (2, True), refused.output
