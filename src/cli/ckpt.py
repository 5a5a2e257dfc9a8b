"""`rl ckpt`: list, verify and export checkpoints."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import RunError, UserError
from ..orchestrator.checkpoint.manifest import verify as verify_files
from ..orchestrator.checkpoint.store import Checkpoint, is_checkpoint, store_at
from ..run.lineage import read_lineage
from .options import TrustCode
from .terminal import show

app = typer.Typer(
    help="Work with checkpoints.", no_args_is_help=True, add_completion=False, rich_markup_mode=None
)

Run = Annotated[Path, typer.Argument(metavar="PATH", help="A run's folder, or one checkpoint.")]


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@app.command("list")
def list_checkpoints(
    path: Run = Path("outputs"),
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a checkpoint.")] = False,
) -> None:
    """List a run's checkpoints. This checks sizes, not checksums."""
    folders = _folders(path)
    if not as_json:
        show(f"{'Step':>7}  {'Size':>10}  {'Held-out':>8}  {'Resume':<7}  Path", "bold")
    for folder in folders:
        try:
            manifest = verify_files(folder, checksums=False)
        except UserError as error:
            show(json.dumps({"path": str(folder), "error": str(error)}) if as_json else str(error))
            continue
        if as_json:
            summary = manifest.model_dump(exclude={"files"})
            show(json.dumps({"path": str(folder), **summary, "bytes": manifest.size}))
        else:
            reward = "-" if manifest.eval_reward is None else f"{manifest.eval_reward:.3f}"
            kind = "exact" if manifest.exact else "inexact"
            show(f"{manifest.step:>7}  {manifest.size / 1e6:>7.1f} MB  {reward:>8}  {kind:<7}  {folder}")
            if manifest.inexact_reason:
                show(f"{'':>7}  It is inexact: {manifest.inexact_reason}.", "dim")


@app.command()
def verify(path: Run = Path("outputs")) -> None:
    """Check every file against its checksum. Exits 1 if any checkpoint is damaged."""
    folders = _folders(path)
    damaged = 0
    for folder in folders:
        try:
            show(f"{folder}: ok, {len(verify_files(folder).files)} files")
        except UserError as error:
            damaged += 1
            show(str(error))
    if damaged:
        raise RunError(f"{damaged} of {len(folders)} checkpoints cannot be used.")


@app.command()
def export(
    path: Run,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write. It must be new or empty.")],
    step: Annotated[
        str | None, typer.Option(help="A step, latest (the default), or best by held-out reward.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="The weights' precision.")] = Dtype.float32,
    keep_adapter: Annotated[
        bool,
        typer.Option("--keep-adapter", help="Write a LoRA run's adapter alone, not merged into its base."),
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a checkpoint's model, or a run's final one, as a Hugging Face folder with a model card."""
    from ..run.trust.gate import Gate

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Name a new folder.")
    Gate.open(path, trust_code=trust_code)
    if step in (None, "latest") and _has_final_model_only(path):
        model, what = path / "model", "the final model"
    else:
        checkpoint = _choose(path, step)
        model, what = checkpoint.path / "model", f"step {checkpoint.step}"

    from ..run.export import export_model

    export_model(model, out, dtype.value, keep_adapter=keep_adapter)
    show(f"Wrote {what} to {out}, in {dtype.value}.")


def _has_final_model_only(path: Path) -> bool:
    """Whether a finished run has no checkpoint of its last step, as when it was run without --ckpt."""
    stages = [] if is_checkpoint(path) else read_lineage(path / "model")
    return bool(stages) and stages[-1].step > max(store_at(path).steps(), default=-1)


def _folders(path: Path) -> list[Path]:
    if is_checkpoint(path):
        return [path]
    store = store_at(path)
    if not store.steps():
        raise UserError(f"{path} holds no checkpoint." if path.exists() else f"There is no folder {path}.")
    return [store.path(step) for step in store.steps()]


def _choose(path: Path, step: str | None) -> Checkpoint:
    _folders(path)
    if is_checkpoint(path):
        if step is not None:
            raise UserError(
                f"{path} is one checkpoint already. --step chooses among those of a run's folder."
            )
        return Checkpoint.open(path)
    store = store_at(path)
    if step == "best":
        return store.best()
    if step is not None and step.isdecimal():
        return store.open(int(step))
    if step in (None, "latest") and (latest := store.latest()):
        return latest
    raise UserError(f"--step takes a number, latest or best, not {step!r}.")
