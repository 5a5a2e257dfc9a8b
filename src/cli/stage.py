"""`rl stage`: filter a run's buffer, and start a new run from it and from that run's weights."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ..buffers.config import Filter
from ..core.errors import UserError
from . import buffer
from .options import TrustCode
from .stages.next_stage import filter_buffer, graders_of, next_stage_args
from .terminal import show


def stage(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    output_dir: Annotated[Path, typer.Option(help="The new run's folder.")],
    drop_solved: buffer.DropSolved = False,
    solved_at: buffer.SolvedAt = None,
    last: buffer.Last = None,
    min_reward: buffer.MinReward = None,
    max_reward: buffer.MaxReward = None,
    min_attempts: buffer.MinAttempts = None,
    max_attempts: buffer.MaxAttempts = None,
    difficulty: buffer.Difficulties = None,
    task: buffer.Tasks = None,
    trust_code: TrustCode = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the counts and settings only.")] = False,
) -> None:
    """Start a new run from RUN's weights and filtered problems.

    Its settings are RUN's, unless @files are given. Any flag of `rl --help` may follow.
    """
    from ..orchestrator.checkpoint.store import Checkpoint, find_checkpoint
    from ..run.checks import ignored_keys
    from ..run.resume.sources import digest
    from ..run.trust.gate import Gate
    from .launching import launch_run
    from .settings.dry_run import check_and_print
    from .settings.resolve import Layers, merge_layers, read_layers, resolve_layers
    from .settings.resume import inherit_config

    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    gate = Gate.open(Path(run).expanduser(), trust_code=trust_code)
    path = find_checkpoint(gate.root)
    if path is None:
        raise UserError(
            f"{run} is not a checkpoint, nor a run that has one. A stage starts from a run with --ckpt."
        )
    earlier = Checkpoint.open(path)
    given = read_layers([*context.args, "--output-dir", str(output_dir)])
    own = merge_layers(given)
    has_buffer = (path / "buffer").is_dir()
    if not has_buffer and conditions != Filter():
        raise UserError(f"{run} trained on stored examples, so it has no buffer to filter.")
    inherited = None if given.files else inherit_config(earlier)

    def layers_for(problems: Path) -> Layers:
        args = next_stage_args(path, problems if has_buffer else None, own.get("orchestrator", {}))
        hand_over = read_layers(args).overrides
        # Both hold the RL_* variables, which must not win over the hand-over's flags.
        flags = [layer for layer in given.overrides if layer not in hand_over]
        files = [inherited] if inherited else given.files
        # What the user has not asked for goes, if the new algorithm has no use for it.
        ignored = ignored_keys(resolve_layers(Layers(files, [*hand_over, *flags])).config)
        hand_over = [each.without(ignored) if each.source.startswith("--") else each for each in hand_over]
        return Layers([inherited.without(ignored)] if inherited else files, [*hand_over, *flags])

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "problems"
        layers = layers_for(out)
        config = resolve_layers(layers).config
        gate.admit(path, config, own, data=[str(out)])
        if config.ckpt and config.ckpt.resumes and path.resolve().is_relative_to(output_dir.resolve()):
            raise UserError(
                f"That would resume {run} instead of starting a stage. Name another --output-dir."
            )
        summary = f"{run} trained on stored examples, so it has no buffer to hand over."
        if has_buffer:
            graders = graders_of(config)
            filtered = filter_buffer(str(path), out, conditions, trust_code=trust_code, graders=graders)
            kept = output_dir.expanduser() / "inputs" / digest(out)[:12] / "problems"
            layers, summary = layers_for(kept), filtered.summary()
            if not (dry_run or kept.exists()):
                _move_whole(filtered.out, kept)

    carried = [
        "the weights",
        has_buffer and "the kept problems with their history",
        inherited and "the settings",
    ]
    show(
        f"{summary}\n"
        f"Carried over from step {earlier.step} ({path}): {', '.join(map(str, filter(None, carried)))}.\n"
        f"Starting anew: the step count (1 to {config.max_steps}), the optimizer, the warm-up and decay, "
        "and the KL reference, which is now those weights.",
        stream=sys.stderr if dry_run else sys.stdout,
    )
    if dry_run:
        return check_and_print(layers, trust_code=trust_code)
    raise typer.Exit(launch_run(layers, context.obj, trust_code=trust_code))


def _move_whole(source: Path, target: Path) -> None:
    """In two moves, since the first may cross file systems and be killed half-way."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as near:
        Path(shutil.move(source, near)).rename(target)
