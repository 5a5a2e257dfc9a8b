"""A trained model as a folder to share."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import tomli
import torch
from huggingface_hub import try_to_load_from_cache

from ..core.config import ModelConfig
from ..core.errors import UserError
from ..core.text import read_text
from ..model.files.dequantise import plain_tensors
from ..model.files.side_files import for_weights, read_side_files, write_side_files
from ..model.files.source import ADAPTER_WEIGHTS, WEIGHTS_FILE, adapter_base, is_adapter, resolve_model
from ..model.files.stored_names import StoredNames
from ..model.files.tensor_files import FileLayout, LazyTensor, MappedWeights, size_of, write_index, write_lazy
from ..model.heads import HEADS_FOLDER
from ..model.loading import empty_model
from ..model.original import stored_tensors
from ..model.tokenizer import ChatTokenizer
from .lineage import read_lineage, write_model_card

logger = logging.getLogger(__name__)

_NEARLY_ALL = 0.95
_SHARD_BYTES = 5 * 10**9

Tensors = Mapping[str, LazyTensor]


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


def write_plain(source: Path, folder: Path, dtype: str) -> None:
    """A model's folder again, a tensor at a time, with any adapter merged and any quantisation undone."""
    shards = list(_shards(_rounded(source, stored_tensors(source), dtype)))
    if len(shards) == 1:
        write_lazy(folder / WEIGHTS_FILE, shards[0])
    else:
        files = {f"model-{at:05}-of-{len(shards):05}.safetensors": each for at, each in enumerate(shards, 1)}
        write_index(folder, {file: write_lazy(folder / file, shard) for file, shard in files.items()})
    files_beside = read_side_files(source, ChatTokenizer.load(source).end_token_ids)
    write_side_files(for_weights(files_beside, dtype), folder)


def _write_whole(source: Path, folder: Path, dtype: str) -> None:
    write_plain(source, folder, dtype)
    # A run that trained whole weights in bfloat16 has only ever seen them rounded.
    was_rounded = not is_adapter(source) and [each.dtype for each in read_lineage(source)[-1:]] == [
        "bfloat16"
    ]
    if dtype != "float32" and not was_rounded:
        _warn_of_rounding(source, plain_tensors(folder), dtype)
    if (source / HEADS_FOLDER).is_dir():
        shutil.copytree(source / HEADS_FOLDER, folder / HEADS_FOLDER)


def _write_adapter(source: Path, folder: Path, dtype: str) -> None:
    stored = MappedWeights([source / ADAPTER_WEIGHTS])
    tensors = {name: _cast(tensor, getattr(torch, dtype)) for name, tensor in stored.items()}
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(ADAPTER_WEIGHTS))
    FileLayout(tensors).write(folder / ADAPTER_WEIGHTS, tensors.items())


def _rounded(source: Path, tensors: Tensors, dtype: str) -> Tensors:
    """What did not train is never widened, and what a model always holds in float32 is not rounded."""
    model, wanted = empty_model(source), getattr(torch, dtype)
    names, strict = StoredNames(model, tensors), getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    unused, buffers = set(names.unused), dict(model.named_buffers())
    exact = {
        name
        for own, stored in names.renamed.items()
        if own in buffers or any(part in own for part in strict)
        for name in stored
    }

    def rounded(name: str, tensor: LazyTensor) -> LazyTensor:
        kind = torch.float32 if name in exact else wanted
        if not tensor.dtype.is_floating_point or (name in unused and tensor.dtype.itemsize <= kind.itemsize):
            return tensor
        return LazyTensor(tensor.shape, kind, lambda: _cast(tensor.read(), kind))

    return {name: rounded(name, tensor) for name, tensor in tensors.items()}


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not (rounded := tensor.to(dtype)).isfinite().all() and tensor.isfinite().all():
        name = str(dtype).removeprefix("torch.")
        raise UserError(f"Some weights are too large for {name}. Use --dtype bfloat16 or float32.")
    return rounded


def _shards(tensors: Tensors) -> Iterator[Tensors]:
    shard: dict[str, LazyTensor] = {}
    size = 0
    for name, tensor in sorted(tensors.items()):
        if shard and size + size_of(tensor) > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + size_of(tensor)
    yield shard


def _warn_of_rounding(source: Path, rounded: Tensors, dtype: str) -> None:
    """A weight that has moved by less than half a step of the coarser type is rounded back to its start."""
    left = _share_left(stored_tensors(source), rounded, _starting_weights(source))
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


def _share_left(weights: Tensors, rounded: Tensors, start: Tensors) -> float | None:
    """The rounded model's update, projected on the true one."""
    names = [name for name, weight in weights.items() if name in start and start[name].shape == weight.shape]
    left = whole = 0.0
    for name in names:
        before, kept = start[name].read(), rounded[name].read()
        update = weights[name].read().float() - before.float()
        left += float((update * (kept.float() - before.to(kept.dtype).float())).sum())
        whole += float(update.square().sum())
    return None if not names else left / whole if whole else 1.0


def _starting_weights(source: Path) -> Tensors:
    """Those that the run pinned, if they are on this machine. Nothing is downloaded for a figure."""
    with suppress(UserError, OSError, LookupError, ValueError):
        if is_adapter(source):
            return plain_tensors(adapter_base(source).path)
        name = tomli.loads(read_text(source.parent / "config.toml"))["model"]["name"]
        pin = read_lineage(source)[-1].pin
        if not pin.startswith("sha256:"):
            if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=pin), str):
                return plain_tensors(Path(cached).parent)
        elif Path(name).expanduser().is_dir() and (start := resolve_model(ModelConfig(name=name))).pin == pin:
            return plain_tensors(start.path)
    return {}
