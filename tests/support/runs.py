"""Whole runs of `rl` on the tiny model, and comparing a resumed one with its uninterrupted twin."""

import contextlib
import io
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import tomli_w

from rl.cli import main
from rl.cli.launching import Stopped, Supervisor
from rl.cli.view.logs import Logs

PLUGINS = Path(__file__).parent / "plugins"
LETTERS = str(PLUGINS / "letters.py")


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    folder: Path | None = None

    def succeeded(self):
        assert self.status == 0, self.output
        return self

    @property
    def metrics(self):
        return read_rows(self.folder / "metrics.jsonl")

    @property
    def saved_steps(self):
        return sorted(int(path.name.removeprefix("step_")) for path in self.folder.glob("checkpoints/step_*"))

    def rollouts(self, step):
        return read_rows(self.folder / "rollouts" / f"step_{step}.jsonl")

    def saved(self, step, name):
        return json.loads((self.folder / "checkpoints" / f"step_{step}" / name).read_text())


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rl(*args):
    """The command, in this process."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main([str(arg) for arg in args])
    return Result(status, output.getvalue())


def jobs_in_this_process():
    def run(self, job, **arguments):
        logs = Logs()
        with contextlib.closing(logs), mock.patch.object(logging.getLogger("rl"), "handlers", [logs]):
            if status := job(logs, **json.loads(json.dumps(arguments))):
                raise Stopped(status)

    return mock.patch.object(Supervisor, "run", run)


def write_config(path, model, base_url=None):
    """Two groups of four a step from five problems, so that an epoch ends inside batch 3."""
    orchestrator = {
        "batch_size": 8,
        "rollouts_per_example": 4,
        "seq_len": 128,
        "environment": {"id": LETTERS},
        "sampling": {"max_tokens": 4},
        "client": {"base_url": base_url} if base_url else {},
    }
    table = {"model": {"name": str(model)}, "trainer": {"optim": {"lr": 0.003}}, "orchestrator": orchestrator}
    path.write_text(tomli_w.dumps(table))
    return path


@dataclass(frozen=True)
class Runner:
    """`runner("name", "--max-steps", 3)` trains into the folder `name`."""

    config: Path
    root: Path

    def __call__(self, name, *flags):
        result = rl(*self.args(name, *flags))
        return Result(result.status, result.output, self.root / name)

    def resume(self, name, finished, step, *flags):
        """Go on from a folder that holds nothing of `finished` past `step`, so all of that is done anew."""
        folder = self.root / name
        shutil.copytree(finished.folder / f"checkpoints/step_{step}", folder / f"checkpoints/step_{step}")
        (folder / "rollouts").mkdir()
        for earlier in range(1, step + 1):
            shutil.copy(finished.folder / f"rollouts/step_{earlier}.jsonl", folder / "rollouts")
        for path in finished.folder.glob("evals/*.jsonl"):
            if int(path.stem.removeprefix("step_")) <= step:
                (folder / "evals").mkdir(exist_ok=True)
                shutil.copy(path, folder / "evals")
        rows = [json.dumps(row) + "\n" for row in finished.metrics if row["step"] <= step]
        (folder / "metrics.jsonl").write_text("".join(rows))
        resumed = self(name, *flags, "--ckpt.resume-step", step).succeeded()
        assert read_rows(folder / "history.jsonl")[-1]["step"] == step
        return resumed

    def args(self, name, *flags):
        return [f"@{self.config}", "--output-dir", str(self.root / name), *map(str, flags)]


def callbacks(*tables):
    """The flag for callbacks of plugins/hooks.py, given as (class name, options)."""
    configs = [{"type": f"{PLUGINS / 'hooks.py'}:{name}", **options} for name, options in tables]
    return "--orchestrator.callbacks", json.dumps(configs)


def fingerprint(folder, step):
    """All that must be equal between twins at `step`, by name."""
    checkpoint = folder / "checkpoints" / f"step_{step}"
    run_id = json.loads((checkpoint / "state/launch/state.json").read_text())["run_id"].encode()
    # These name the run's folder, or hold checksums of files that name the run.
    left_out = ("config.toml", "manifest.json", "state/launch/state.json")
    files = {
        path.relative_to(checkpoint).as_posix(): path for path in checkpoint.rglob("*") if path.is_file()
    }
    found = {
        name: path.read_bytes().replace(run_id, b"") for name, path in files.items() if name not in left_out
    }
    if "model/lineage.json" in found:
        found["model/lineage.json"] = [
            each | {"run_id": ""} for each in json.loads(found["model/lineage.json"])
        ]
    # This checksum is of the buffer's Arrow file, in which a held group names the run.
    if "buffer/state.json" in found:
        found["buffer/state.json"] = json.loads(found["buffer/state.json"]) | {"_fingerprint": None}
    found |= {f"rollouts/{path.name}": path.read_bytes() for path in folder.glob("rollouts/*.jsonl")}
    found |= {f"evals/{path.name}": path.read_bytes() for path in folder.glob("evals/*.jsonl")}
    found["final model"] = [path.read_bytes() for path in sorted(folder.glob("model/*.safetensors"))]
    found["metrics"] = [
        {key: value for key, value in row.items() if not key.startswith("time/")}
        for row in read_rows(folder / "metrics.jsonl")
    ]
    return found


def assert_twins(resumed, twin, step):
    ours, theirs = fingerprint(resumed, step), fingerprint(twin, step)
    assert ours["metrics"] == theirs["metrics"]
    assert [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)] == []
    assert any(row.get("grad_norm") for row in ours["metrics"]), "Twins that never trained prove nothing."


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "The deadline passed."
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def launched(args, log, **options):
    """`rl` as a real process, leading a process group of its own."""
    with log.open("w") as output:
        command = [str(Path(sys.executable).with_name("rl")), *args]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.kill(process.pid, signal.SIGKILL)
        process.wait(30)


def server_of(process):
    """The launcher's embedded server, if it has a live one."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children():
            if not is_gone(child) and "serve_embedded" in " ".join(child.cmdline()):
                return child
    return None


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
