"""The example notebook, in a real kernel."""

import json
import signal
import threading
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.support.runs import is_gone, read_rows, rl, wait_for

NOTEBOOK = Path(__file__).parents[1] / "examples" / "notebook.ipynb"
CHANGED = """
settings |= {"reward": near(2), "data": problems.to_pandas()[1:]}
settings["trainer"]["workers"] = 2
rl.train(**settings, max_steps=100_000, ckpt={"resume_step": "auto"})
"""


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_the_notebook_trains_as_files_would_resumes_and_stops_when_interrupted(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook, folder = nbformat.read(NOTEBOOK, as_version=4), tmp_path / "run"
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += f"""
import tomli
small = tomli.loads({run.config.read_text()!r})
del small["orchestrator"]["environment"]
settings, steps = small | {{"output_dir": "run"}}, 2"""
    notebook.cells += [changed := nbformat.v4.new_code_cell(CHANGED), after := nbformat.v4.new_code_cell()]
    after.source = "print(len(problems))"

    client, processes = NotebookClient(notebook, timeout=200), []
    client.km = client.create_kernel_manager()

    def interrupt():
        wait_for((folder / "rollouts/step_6.jsonl").exists, 200)
        (launch,) = psutil.Process(client.km.provisioner.pid).children()
        processes.extend([launch, *launch.children(recursive=True)])
        client.km.provisioner.process.send_signal(signal.SIGINT)

    with client.setup_kernel(cleanup_kc=True):
        for index, cell in enumerate(notebook.cells[:-2]):
            client.execute_cell(cell, index)
        weights, rows = (folder / "model/model.safetensors").read_bytes(), read_rows(folder / "metrics.jsonl")
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
            client.execute_cell(changed, len(notebook.cells) - 2)
        client.execute_cell(after, len(notebook.cells) - 1)
        wait_for(lambda: all(map(is_gone, processes)), 10)

    # Two launches with objects give the bits of one launch with files.
    Path("mine.py").write_text(f"{cells['functions'].source}\nlength = near(40)\n{cells['callback'].source}")
    scope = {}
    exec(cells["problems"].source, scope)
    Path("problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in scope["problems"]))
    flags = ["--data", "problems.jsonl", "--reward", "mine.py:length", "--max-steps", 4]
    flags += ["--orchestrator.callbacks", '[{"type": "mine.py:BestSoFar"}]']
    flags += ["--trainer.loss.type", "mine.py:capped", "--orchestrator.advantage-type", "mine.py:rank"]
    twin = run("twin", *flags).succeeded()
    assert weights == (twin.folder / "model/model.safetensors").read_bytes()
    for name in ("loss", "score/length", "custom/best", "custom/ratio"):
        assert [row.get(name) for row in rows] == [row.get(name) for row in twin.metrics]
        assert any(row.get(name) for row in rows)
    assert "Resuming from step 2 " in printed(cells["resume"])
    assert [text for text in ("content of", "--ckpt.resume-step") if text in printed(cells["resume"])] == []

    output, step = printed(changed), read_rows(folder / "metrics.jsonl")[-1]["step"]
    assert [line.split()[2] for line in output.splitlines() if "content of" in line] == [
        "<python>:data",
        "<python>:length",
    ]
    assert "The dataset may have changed" in output and "The grader changed" in output
    assert f"To resume from step {step}, call rl.train as before" in output
    assert (folder / f"checkpoints/step_{step}/manifest.json").exists()
    assert printed(after) == "8\n"

    assert [
        path for path in folder.rglob("*") if path.is_file() and b"cloudpickle" in path.read_bytes()
    ] == []
    refused = rl("--output-dir", folder, "--ckpt.resume-step", "latest")
    assert refused.status == 2
    assert "reward.0.function = <python>:length\n" in refused.output and "Call rl.train" in refused.output
    assert "Give it to rl.train again" in rl("eval", folder).output
