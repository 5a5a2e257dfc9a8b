import json
import shutil

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.runs import rl


def test_list_verify_and_export(run):
    result = run("run", "--max-steps", 3, "--ckpt.interval", 1, "--eval.interval", 1).succeeded()
    folder, out = result.folder, run.root / "best"
    listed = [
        json.loads(line) for line in rl("ckpt", "list", folder, "--json").succeeded().output.splitlines()
    ]
    assert [(row["step"], row["eval_reward"]) for row in listed] == [
        (row["step"], row["eval/reward/mean"]) for row in result.metrics[1:]
    ]
    best = max(listed, key=lambda row: (row["eval_reward"], row["step"]))["step"]

    rl("ckpt", "export", folder, out, "--step", "best", "--dtype", "bfloat16").succeeded()
    saved = load_file(folder / f"checkpoints/step_{best}/model/model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(out)
    assert all(torch.equal(value, saved[name].bfloat16()) for name, value in model.named_parameters())
    assert AutoTokenizer.from_pretrained(out).chat_template
    card = (out / "README.md").read_text()
    assert f"| `letters.py` | {best} |" in card
    assert str(run.root.parent) not in card
    for refused in (
        ["export", folder, out],
        ["export", folder, run.root / "new", "--step", "9"],
        ["list", out],
    ):
        assert rl("ckpt", *refused).status == 2

    rl("ckpt", "verify", folder).succeeded()
    (folder / "checkpoints/step_2/progress.json").write_text("{}")
    damaged = rl("ckpt", "verify", folder)
    assert (damaged.status, "step_2 is damaged: progress.json" in damaged.output) == (1, True)


def test_a_run_without_checkpoints_exports_its_final_model_and_is_told_what_rounding_undoes(
    run, rounded_model
):
    start = shutil.copytree(rounded_model, run.root / "start")
    flags = ["--model-name", start, "--max-steps", 2, "--trainer.optim.lr", 1e-5]
    folder = run("run", *flags).succeeded().folder

    def export(name, *flags):
        output = rl("ckpt", "export", folder, run.root / name, *flags).succeeded().output
        return output, flat(run.root / name)

    def flat(model):
        tensors = load_file(model / "model.safetensors")
        return torch.cat([tensors[name].double().flatten() for name in sorted(tensors)])

    output, whole = export("whole")
    assert "Rounding" not in output and whole.equal(flat(folder / "model"))
    output, rounded = export("rounded", "--dtype", "bfloat16")
    update = whole - flat(start)
    left = (rounded - flat(start)).dot(update) / update.dot(update)
    assert left < 0.9 and f"leaves {left:.0%} of this run's update" in output
    shutil.rmtree(start)
    assert "cannot be measured" in export("blind", "--dtype", "bfloat16")[0]


def test_a_run_in_bfloat16_dithers_alike_on_any_number_of_workers_and_exports_with_no_warning(
    run, rounded_model
):
    start = rounded_model
    flags = ["--model-name", start, "--max-steps", 1, "--trainer.optim.lr", 0, "--trainer.dtype", "bfloat16"]
    one, two = (run(f"run{n}", *flags, "--trainer.workers", n).succeeded().folder for n in (1, 2))
    exported = rl("ckpt", "export", one, run.root / "out", "--dtype", "bfloat16").succeeded()
    assert "Rounding" not in exported.output
    started, alone, shared, rounded = (
        torch.nn.utils.parameters_to_vector(AutoModelForCausalLM.from_pretrained(folder).parameters()).float()
        for folder in (start, one / "model", two / "model", run.root / "out")
    )
    assert (alone != started).float().mean() > 0.9 and alone.equal(shared) and rounded.equal(started)
