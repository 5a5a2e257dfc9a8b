"""`rl` itself: train."""

import shutil
from collections.abc import Sequence
from typing import Annotated

import typer

from rl.config import RunConfig
from rl.logs import Logs
from rl.settings.resolve import read_layers
from rl.terminal import command_name, show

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
    "--buffer.KEY, --eval.KEY": "Short for --orchestrator.buffer.KEY and --orchestrator.eval.KEY.",
    "--dry-run": "Check the settings without loading a model, and print them as TOML.",
    "--trust-code": "Let a resume run code that only the checkpoint's config names.",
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
    layers = read_layers(args)
    if dry_run:
        from rl.run.dry_run import check_and_print

        check_and_print(layers, trust_code=trust_code)
        return 0
    from rl.run.launch import launch

    return launch(layers, logs, trust_code=trust_code)


def print_help(commands: dict[str, str]) -> None:
    from rl.settings.help import entry, key_groups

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
