import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import rl


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["re"], ["regrade", "report"]),
        (["ckpt", "v"], ["verify"]),
        (["report", "outputs", "--o"], ["--out"]),
        (["ckpt", "export", "--dtype", "b"], ["bfloat16"]),
        (["@run.toml", "--trainer.optim.l"], ["--trainer.optim.lr"]),
        (["eval", "--eval.hol"], ["--eval.holdout"]),
        (["sweep", "--max-st"], ["--max-steps"]),
        (["--no-buffer.from"], ["--no-buffer.from-scratch"]),
        (["--buffer.type", "d"], ["difficulty-pool"]),
        (["--dry"], ["--dry-run"]),
        (["--output-dir", ""], []),
    ],
)
def test_commands_dotted_keys_and_choices_are_offered(words, offered):
    assert rl("--complete", *words).succeeded().output.split() == offered


@pytest.mark.parametrize(
    ("line", "offered"), [("rl --ckpt.resume-s", "--ckpt.resume-step"), ("rl --trainer @tr", "@train.toml")]
)
def test_the_bash_script_completes_flags_and_files(tmp_path, line, offered):
    (tmp_path / "train.toml").touch()
    script = rl("--completion", "bash").succeeded().output
    script += 'COMP_LINE=$1 COMP_POINT=${#1} _rl_complete rl "${1##* }"; echo "${COMPREPLY[@]}"'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True, "timeout": 60}
    assert subprocess.check_output(["bash", "-c", script, "bash", line], **options).strip() == offered


def test_an_unknown_shell_is_refused():
    result = rl("--completion", "tcsh")
    assert (result.status, "bash, zsh, fish" in result.output) == (2, True)
