"""A trained model as a folder to share."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import tomli
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

from ..core.config import ModelConfig
from ..core.errors import UserError
from ..core.text import read_text
from ..model.heads import HEADS_FOLDER
from ..model.loading import load_model
from ..model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapter_base,
    is_adapter,
    resolve_model,
    weight_files,
)
from ..model.tokenizer import ChatTokenizer
from ..model.weights import MappedWeights, named_weights
from .lineage import read_lineage, write_model_card

logger = logging.getLogger(__name__)

_NEARLY_ALL = 0.95


def export_model(source: Path, out: Path, dtype: str, *, keep_adapter: bool = False) -> None:
    """`source` is the `model/` of a checkpoint or of a run."""
    if keep_adapter and not is_adapter(source):
        raise UserError(f"{source} holds whole weights, not an adapter. Leave out --keep-adapter.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        staging = Path(scratch) / "model"
        (_write_adapter if keep_adapter else _write_whole)(source, staging, dtype)
        write_model_card(staging, read_lineage(source))
        staging.rename(out)


def _write_whole(source: Path, folder: Path, dtype: str) -> None:
    model = load_model(source, torch.device("cpu"))
    if dtype != "float32":
        _warn_of_rounding(source, named_weights(model), dtype)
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


def _warn_of_rounding(source: Path, weights: Mapping[str, torch.Tensor], dtype: str) -> None:
    """A weight that has moved by less than half a step of the coarser type is rounded back to its start."""
    left = _share_left(weights, _starting_weights(source), getattr(torch, dtype))
    way_out = "--keep-adapter or --dtype float32" if is_adapter(source) else "--dtype float32"
    if left is None:
        logger.warning(
            "Rounding to %s can undo most of a short run's update, and without the starting model that "
            "cannot be measured. Compare the two with `rl eval`, or use %s.",
            *(dtype, way_out),
        )
    elif left < _NEARLY_ALL:
        logger.warning(
            "Rounding to %s leaves %.0f%% of this run's update, because most weights moved by less than it "
            "can show. To keep all of it, use %s, and load the model in float32.",
            *(dtype, 100 * left, way_out),
        )


def _share_left(
    weights: Mapping[str, torch.Tensor], start: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> float | None:
    """The rounded model's update, projected on the true one."""
    names = [name for name, weight in weights.items() if name in start and start[name].shape == weight.shape]
    left = whole = 0.0
    for name in names:
        before, after = start[name], weights[name]
        update = after - before
        left += float((update * (after.to(dtype).float() - before.to(dtype).float())).sum())
        whole += float(update.square().sum())
    return None if not names else left / whole if whole else 1.0


def _starting_weights(source: Path) -> Mapping[str, torch.Tensor]:
    """Those that the run pinned, if they are on this machine. Nothing is downloaded for a figure."""
    with suppress(UserError, OSError, LookupError, ValueError):
        if is_adapter(source):
            return MappedWeights(weight_files(adapter_base(source).path))
        name = tomli.loads(read_text(source.parent / "config.toml"))["model"]["name"]
        pin = read_lineage(source)[-1].pin
        if not pin.startswith("sha256:"):
            if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=pin), str):
                return MappedWeights(weight_files(Path(cached).parent))
        elif Path(name).expanduser().is_dir() and (start := resolve_model(ModelConfig(name=name))).pin == pin:
            return MappedWeights(weight_files(start.path))
    return {}


def _require_finite(tensors: Iterable[torch.Tensor], dtype: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UserError(f"Some weights are too large for {dtype}. Use --dtype bfloat16 or float32.")
