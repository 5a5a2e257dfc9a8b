"""scripts/slurm.sh, with stand-ins for Slurm's commands."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from torch.distributed.run import parse_args

from tests.support.runs import wait_for

SCRIPT = Path(__file__).parents[1] / "scripts" / "slurm.sh"
COMMANDS = {
    "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$@" > requeued; fi',
    "scancel": "echo 1 > status.new; mv status.new status",
    "srun": 'printf "%s\\n" "$@" > words.new; mv words.new words\n'
    'for _ in $(seq 600); do [ -e status ] && exit "$(cat status)"; sleep 0.05; done',
}


@pytest.mark.parametrize(("ending", "status"), [("finished", 0), ("failed", 1), ("out of time", 1)])
def test_the_job_starts_torchrun_and_is_requeued_only_when_its_time_runs_out(tmp_path, ending, status):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    if ending != "out of time":
        (tmp_path / "status").write_text(str(status))
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "x", "SLURM_JOB_NUM_NODES": "2"}
    environment = {**os.environ, **job, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    process = subprocess.Popen([SCRIPT, "@my run.toml", "--max-steps", "9"], cwd=tmp_path, env=environment)
    wait_for((tmp_path / "words").exists, 30)
    if ending == "out of time":
        process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == status
    assert (tmp_path / "requeued").exists() == (ending == "out of time")

    words = (tmp_path / "words").read_text().splitlines()
    options = parse_args(words[words.index("torchrun") + 1 :])
    assert (options.nnodes, options.rdzv_endpoint, options.training_script) == ("2", "first:20007", "rl")
    assert options.training_script_args == ["@my run.toml", "--max-steps", "9", "--ckpt.resume-step", "auto"]
