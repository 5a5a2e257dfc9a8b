"""The `rl` command: picks a subcommand, and turns failures into a message and an exit status."""

import atexit
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..core.errors import RunError, UserError, suggest
from ..core.memory import own_process
from ..core.text import command_name
from .terminal import show
from .view.logs import Logs, capture_logs

logger = logging.getLogger(__name__)

COMMANDS = {
    "init": "Write a small project that trains on a CPU, to start from.",
    "problems": "Show the problems that a data file holds.",
    "check": "Say what a run would do: its prompt, fast paths, precision and memory.",
    "eval": "Measure a model, a checkpoint or an endpoint on held-out problems.",
    "buffer": "Inspect and filter a saved buffer: stats, show, audit, filter.",
    "regrade": "Score a run's saved rollouts with another reward, without the model.",
    "stage": "Start a new run from an earlier one's weights and filtered buffer.",
    "sweep": "Run a grid of settings and seeds, and compare them on held-out problems.",
    "ckpt": "Work with checkpoints: list, verify, export.",
    "report": "Write one HTML page of curves, evaluations and rollouts.",
    "serve": "Run the OpenAI-compatible server on its own.",
}
# These read the flags of a config table themselves, from the words that typer leaves.
_TAKE_CONFIG_FLAGS = ("train", "check", "eval", "regrade", "stage", "sweep", "serve")
_ANSWER_AT_ONCE = frozenset({"--help", "--dry-run", "--complete"})


def main(args: Sequence[str] | None = None) -> int:
    prepare_process()
    if args is None:
        own_process()
    if args is None and not _ANSWER_AT_ONCE.isdisjoint(sys.argv):
        _prepare_short_life()
    with capture_logs() as logs:
        try:
            return _dispatch(list(sys.argv[1:] if args is None else args), logs)
        except (UserError, RunError) as error:
            logger.error("%s", error)
            return 2 if isinstance(error, UserError) else 1
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except KeyboardInterrupt:
            return 130
        except OSError as error:
            logger.debug("The failure's traceback:", exc_info=True)
            logger.error("%s", error)
            return 1
        except Exception:
            logger.exception("rl failed unexpectedly.")
            return 1
        finally:
            survive_closed_pipes()


def prepare_process() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not (sys.stderr and sys.stderr.isatty()):
        # A bar redraws itself hundreds of times, and a log would keep each. Child processes inherit these.
        for library in ("HUB", "DATASETS"):
            os.environ.setdefault(f"HF_{library}_DISABLE_PROGRESS_BARS", "1")


def _prepare_short_life() -> None:
    """Collecting garbage, and pydantic's search for plug-ins, would be much of the wait."""
    gc.disable()
    atexit.register(gc.freeze)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")


def _dispatch(args: list[str], logs: Logs) -> int:
    if args and args[0].partition("=")[0] in ("--completion", "--complete"):
        return _complete(args)
    if args[:1] == ["stage"] and _ANSWER_AT_ONCE.isdisjoint(args):
        from ..run.ranks import follow_under_torchrun

        # Only rank 0 may prepare the stage's folder.
        if follow_under_torchrun():
            return 0
    if args and args[0] in COMMANDS:
        return _invoke(args[0], args[1:], logs)
    if not args or "--help" in args or args == ["-h"]:
        from .train import print_help

        print_help(COMMANDS)
        return 0 if args else 2
    if args == ["--version"]:
        from importlib.metadata import version

        show(f"rl {version('rl-orchestrator')}")
        return 0
    if args[0].isidentifier():
        hint = " To train, give just the flags." if args[0] == "train" else suggest(args[0], COMMANDS)
        raise UserError(f"There is no command {args[0]!r}.{hint or ' See --help.'}")
    return _invoke("train", args, logs)


def _complete(args: list[str]) -> int:
    from . import completion

    flag, _, shell = args[0].partition("=")
    if flag == "--completion":
        show(completion.script(" ".join([shell, *args[1:]]).strip()))
    elif found := completion.complete(args[1:], COMMANDS, _load):
        show("\n".join(found))
    return 0


def _invoke(name: str, args: list[str], logs: Logs) -> int:
    program = command_name() if name == "train" else f"{command_name()} {name}"
    _load(name).main(args, prog_name=program, obj=logs)
    return 0


def _load(name: str) -> Any:
    """Only the chosen command is imported, so that none pays for the others."""
    import typer

    module = importlib.import_module(f".{name}", __name__)
    app = getattr(module, "app", None)
    if app is None:
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        leaves_words = name in _TAKE_CONFIG_FLAGS
        settings = {"allow_extra_args": leaves_words, "ignore_unknown_options": leaves_words}
        app.command(context_settings=settings)(getattr(module, name))
    return typer.main.get_command(app)


def survive_closed_pipes() -> None:
    """Python flushes again at exit, and a failure there would replace our exit status with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
