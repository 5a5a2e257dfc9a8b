import shlex

import pytest

from rl.core.errors import UserError
from rl.run.memory.check import fit, settle
from rl.run.memory.machine import GIB, Machine
from rl.run.resume.plan import LaunchPlan
from tests.support.published import h100s, in_bfloat16, write_config


@pytest.mark.parametrize(
    ("name", "gpus", "flags", "advice"),
    [
        ("Qwen3-8B", 1, "", "--trainer.lora.rank 16"),
        ("Qwen3-8B", 8, "", "--trainer.workers 3"),
        ("Qwen3-8B", 1, "--trainer.lora --inference.cache-gb 64", "--inference.cache-gb 32"),
        (
            "Qwen3-8B",
            1,
            "--trainer.lora --no-trainer.activation-checkpointing --orchestrator.seq-len 16384",
            "--trainer.activation-checkpointing",
        ),
        ("Qwen3-30B-A3B", 2, "", "--inference.device cuda:1 --trainer.lora.rank 16"),
    ],
)
def test_every_line_of_a_refusal_fits(shape_of, monkeypatch, name, gpus, flags, advice):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))

    def launch(*more):
        return settle(LaunchPlan(in_bfloat16(*shlex.split(flags), *more), None), shape_of(name), h100s(gpus))

    with pytest.raises(
        UserError, match=r"needs about [0-9.]+ GiB on cuda:0 \(.*\), where there are 79"
    ) as refusal:
        launch()
    lines = [line.strip() for line in str(refusal.value).splitlines() if line.startswith("  --")]
    assert advice in lines
    for line in lines:
        launch(*line.split())


def test_a_local_teacher_counts_in_the_runs_precision_and_one_at_a_server_does_not(shape_of, tmp_path):
    (write_config("Qwen3-8B", tmp_path) / "model.safetensors").touch()

    def parts(*flags):
        plan = LaunchPlan(in_bfloat16("--algorithm", "distill", *flags), None)
        return fit(plan, shape_of("Qwen3-1.7B"), h100s()).peaks.parts["cuda:0"]

    assert parts("--trainer.teacher.name", tmp_path)["teacher"] == 2 * shape_of("Qwen3-8B").parameters
    assert "teacher" not in parts("--trainer.teacher.base-url", "http://127.0.0.1:1")


def test_a_new_run_that_cannot_fit_is_refused_unless_overruled_and_a_resume_is_warned(run, monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda: Machine(GIB // 4))
    refused = run("run", "--max-steps", 1)
    assert refused.status == 2
    assert "in the host's memory" in refused.output and "--no-check-memory" in refused.output
    assert not refused.folder.exists()

    assert "needs about" not in run("run", "--max-steps", 1, "--ckpt", "--no-check-memory").succeeded().output
    assert "needs about" in run("run", "--max-steps", 2, "--ckpt.resume-step", 1).succeeded().output
