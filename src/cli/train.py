"""`rl` itself: train."""

import logging
import shutil
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from ..core.errors import RunError, UserError
from ..core.text import command_name
from ..run.config import RunConfig
from .settings.resolve import Layers, read_layers
from .terminal import show
from .view.logs import Logs, capture_logs

_SWITCHES = ("--dry-run", "--no-dry-run", "--trust-code", "--no-trust-code")
_USAGE = """\
Improve a language model with reinforcement learning.

Usage:
  {rl} --trainer @train.toml --orchestrator @orch.toml [--inference @infer.toml] [FLAGS]
  {rl} @run.toml [FLAGS]
  {rl} --model-name MODEL --data problems.jsonl --reward grade.py:fn [FLAGS]
  {rl} COMMAND --help

Every key below is also a key of the TOML files, with _ for -, and a variable:
--trainer.optim.lr is RL_TRAINER__OPTIM__LR. Flags win over variables, and those
over files. A table takes @file or JSON, and "none" unsets a key."""

_SHORTHANDS = {
    "--data FILE": "Train the qa environment on this file, folder or hub dataset.",
    "--reward REWARD": "Grade it with this reward. Repeat the flag to add rewards up.",
    "--agent AGENT": "Have this function (my_agent.py:run) or command answer each problem.",
    "--buffer.KEY, --eval.KEY": "Short for --orchestrator.buffer.KEY and --orchestrator.eval.KEY.",
    "--dry-run": "Check the settings without loading a model, and print them as TOML.",
    "--trust-code": "Allow the code, hosts and outside files that a saved run asks for.",
    "--completion bash|zsh|fish": "Print the script that gives the shell tab completion.",
    "--version": "Print the version.",
    "--help": "Print this.",
}


def train(
    context: typer.Context,
    dry_run: Annotated[bool, typer.Option("--dry-run")] = False,
    trust_code: Annotated[bool, typer.Option("--trust-code")] = False,
) -> None:
    raise typer.Exit(start(context.args, context.obj, dry_run=dry_run, trust_code=trust_code))


def start(args: Sequence[str], logs: Logs, *, dry_run: bool, trust_code: bool) -> int:
    return start_from(read_layers(args), logs, dry_run=dry_run, trust_code=trust_code)


def start_from(layers: Layers, logs: Logs, *, dry_run: bool, trust_code: bool) -> int:
    from .stages.progress import find_plan

    plan = find_plan(layers, trust_code=trust_code)
    if dry_run:
        from .settings.dry_run import check_and_print
        from .stages.checks import print_plan

        (print_plan if plan else check_and_print)(plan or layers, trust_code=trust_code)
        return 0
    if plan:
        from .stages.run import run_plan

        return run_plan(plan, logs, trust_code=trust_code)
    from .launching import launch_run

    return launch_run(layers, logs, trust_code=trust_code)


def train_for_caller(args: list[str], import_path: list[str]) -> tuple[int, str]:
    """In the child of `rl.train`. Returns the exit status and the run's folder."""
    from . import prepare_process, survive_closed_pipes
    from .settings.resume import RunLocation

    # So that a plug-in named as a module is found where the caller would find it.
    sys.path += [entry for entry in import_path if entry not in sys.path]
    prepare_process()
    words = [word for word in args if word not in _SWITCHES]
    try:
        # The run reads the settings again, and gives their notices then.
        logging.disable()
        folder = RunLocation.of(read_layers(words)).folder.absolute()
        logging.disable(logging.NOTSET)
        with capture_logs() as logs:
            status = start(words, logs, dry_run="--dry-run" in args, trust_code="--trust-code" in args)
        return status, str(folder)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, ""
    except (UserError, RunError):
        raise
    except OSError as error:
        raise RunError(str(error)) from error
    except Exception as error:
        raise RunError(f"rl failed unexpectedly.\n{traceback.format_exc()}") from error
    finally:
        survive_closed_pipes()


def print_help(commands: dict[str, str]) -> None:
    from .settings.help import entry, key_groups

    width = min(shutil.get_terminal_size().columns, 110)
    show(_USAGE.format(rl=command_name()))
    groups = [
        ("Commands", "\n".join(f"  {name:<10}{summary}" for name, summary in commands.items())),
        ("Options", "\n".join(entry(name, text, width) for name, text in _SHORTHANDS.items())),
        *key_groups(RunConfig, width),
    ]
    for heading, lines in groups:
        show(f"\n{heading or 'Shared settings: at the top, or in either file'}", "bold")
        show(lines)
