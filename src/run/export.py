"""A checkpoint's model as a folder to share."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..core.errors import UserError
from ..model.heads import HEADS_FOLDER
from ..model.loading import load_model
from ..model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter
from ..model.tokenizer import ChatTokenizer
from ..orchestrator.checkpoint.store import Checkpoint
from .lineage import read_lineage, write_model_card


def export_model(checkpoint: Checkpoint, out: Path, dtype: str, *, keep_adapter: bool = False) -> None:
    source = checkpoint.path / "model"
    if keep_adapter and not is_adapter(source):
        raise UserError(f"{checkpoint.path} holds whole weights, not an adapter. Leave out --keep-adapter.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        staging = Path(scratch) / "model"
        (_write_adapter if keep_adapter else _write_whole)(source, staging, dtype)
        write_model_card(staging, read_lineage(source))
        staging.rename(out)


def _write_whole(source: Path, folder: Path, dtype: str) -> None:
    model = load_model(source, torch.device("cpu"))
    torch.nn.Module.to(model, getattr(torch, dtype))
    _require_finite(model.parameters(), dtype)
    model.save_pretrained(folder)
    ChatTokenizer.load(source).save(folder)
    if (source / HEADS_FOLDER).is_dir():
        shutil.copytree(source / HEADS_FOLDER, folder / HEADS_FOLDER)


def _write_adapter(source: Path, folder: Path, dtype: str) -> None:
    stored = load_file(source / ADAPTER_WEIGHTS)
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in stored.items()}
    _require_finite(tensors.values(), dtype)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(ADAPTER_WEIGHTS))
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS)


def _require_finite(tensors: Iterable[torch.Tensor], dtype: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UserError(f"Some weights are too large for {dtype}. Use --dtype bfloat16 or float32.")
