"""Whole runs on two workers. Each launch of a rank costs seconds, so one run meets several faults."""

import asyncio
import contextlib
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rl.core.errors import RunError, UserError
from rl.core.stateful import Slot
from rl.model.files.source import ModelSource
from rl.run import cores
from rl.run.config import RunConfig
from rl.run.ranks import Ranks, check_workers
from rl.run.serving import vllm_shares_gpus
from tests.support.runs import Result, assert_twins, callbacks, is_gone, launched, wait_for

FLAGS = ["--max-steps", 5, "--ckpt.interval", 2, "--trainer.loss.kl-coef", 0.1, "--trainer.threads", 1]
TWO = ["--trainer.workers", 2]
RESUME = ["--ckpt.resume-step", "auto"]


def pausing(*steps):
    return callbacks(("PauseAt", {"steps": steps}))


def ranks_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "follow_as_child" in " ".join(child.cmdline()) else []
    return found


def config_with(**tables):
    return RunConfig.model_validate({"model": {"name": "tiny"}, **tables})


def stop_under_torchrun(run, name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(port), "--local-addr", "127.0.0.1"]
    command += ["-m", "rl", *run.args(name, *FLAGS, *RESUME, *pausing(1))]
    log, paused = run.root / "log", run.root / name / "paused"
    with log.open("w") as output:
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        agent = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        wait_for(lambda: paused.exists() or agent.poll() is not None)
        assert paused.exists(), log.read_text()
        ranks = psutil.Process(agent.pid).children()
        agent.terminate()
        wait_for(lambda: log.read_text().count("closing signal SIGTERM") == 2)
        paused.unlink()
        agent.wait(60)
    finally:
        agent.kill()
    assert [is_gone(rank) for rank in ranks] == [True, True]
    return Result(agent.returncode, log.read_text(), run.root / name)


def kill_rank_when_paused(folder):
    """Returns the addresses that the two ranks listened on."""
    wait_for((folder / "paused").exists)
    try:
        wait_for((folder / "checkpoints/step_2").exists)
        [rank] = ranks_of(os.getpid())
        sockets = [*rank.net_connections(), *psutil.Process().net_connections()]
        rank.kill()
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    finally:
        (folder / "paused").unlink()


def test_a_run_that_is_stopped_under_torchrun_and_then_loses_a_rank_equals_its_twin(run):
    twin = run("twin", *FLAGS, *TWO, *pausing()).succeeded()
    assert twin.metrics[-1]["kl"] > 0

    stopped = stop_under_torchrun(run, "broken")
    assert stopped.saved_steps == [1], stopped.output
    assert stopped.output.count("Stopped at step 1") == 1

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_rank_when_paused, run.root / "broken")
        lost = run("broken", *FLAGS, *TWO, *RESUME, *pausing(3))
    assert killing.result()
    assert all(ipaddress.ip_address(address).is_loopback for address in killing.result())
    assert (lost.status, lost.saved_steps) == (1, [1, 2])
    assert "A trainer rank has died" in lost.output
    assert "To resume from step 2" in lost.output

    shutil.copytree(lost.folder, run.root / "alone")
    resumed = run("broken", *FLAGS, *TWO, *RESUME, *pausing()).succeeded()
    assert_twins(resumed.folder, twin.folder, 5)
    assert ranks_of(os.getpid()) == []

    alone = run("alone", *FLAGS, *RESUME, *pausing()).succeeded()
    assert "trainer workers: 2 -> 1" in alone.output
    for key in ("loss", "grad_norm", "kl"):
        assert alone.metrics[2][key] == pytest.approx(twin.metrics[2][key], rel=1e-4, abs=1e-6)


def test_a_failure_on_another_rank_is_named_and_interrupts_whatever_rank_0_waits_for(tiny_model, tmp_path):
    async def sample_for_ever(trainer):
        write = trainer.parts()["optimizer"].snapshot()
        (tmp_path / "state/optimizer/optimizer-00002-of-00002.safetensors").mkdir(parents=True)
        writing = asyncio.create_task(asyncio.to_thread(write, Slot(tmp_path, "optimizer")))
        writing.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.sleep(60)

    with Ranks() as ranks:
        ranks.start(2)
        trainer = ranks.trainer(config_with(), ModelSource("tiny", tiny_model, "pin"), 1, tmp_path)
        with pytest.raises(RunError, match=r"Trainer rank 1: .*Cannot write .*optimizer-00002"):
            asyncio.run(ranks.guard(sample_for_ever(trainer)))
        with pytest.raises(RunError, match="Trainer rank 1"):
            trainer.parts()["trainer"].snapshot()
    assert ranks_of(os.getpid()) == []


def test_no_rank_outlives_a_launcher_that_is_killed(run):
    with launched(run.args("run", *TWO), run.root / "log") as process:
        [rank] = wait_for(lambda: ranks_of(process.pid))
        wait_for(lambda: rank.num_threads() > 1)
        process.kill()
    wait_for(lambda: is_gone(rank), 30)
    assert process.returncode == -signal.SIGKILL


def test_workers_must_agree_with_torchrun(monkeypatch):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "x",
        "WORLD_SIZE": "4",
        "RANK": "0",
        "LOCAL_RANK": "0",
    }.items():
        monkeypatch.setenv(name, value)
    check_workers(config_with())
    with pytest.raises(UserError, match="torchrun started 4"):
        check_workers(config_with(trainer={"workers": 2}))


def test_vllm_takes_turns_with_the_trainer_if_it_shares_a_gpu_with_any_worker():
    inference = {"engine": "vllm", "gpus": [2, 3]}
    configs = [config_with(trainer={"workers": count}, inference=inference) for count in (2, 3)]
    assert [vllm_shares_gpus(config) for config in configs] == [False, True]


def test_the_workers_and_the_server_share_the_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    assert cores.share_cores(config_with(trainer={"workers": 4})) == cores.Threads(2, 8)
    assert cores.share_cores(config_with(trainer={"workers": 4, "threads": 3})) == cores.Threads(3, 4)
    assert cores.share_cores(config_with(trainer={"workers": 4}, async_level=0)) == cores.Threads(4, 16)
