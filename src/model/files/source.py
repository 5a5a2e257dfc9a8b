"""Finding a model's files, on the hub or on disk, without loading torch."""

import hashlib
import json
import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from ...core.config import ModelConfig
from ...core.errors import UserError, first_line
from .quantisation import Quantisation

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_PIN = "adapter_base.json"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = [
    *("*token*.json", "*.model", "*.tiktoken", "*.jinja", "chat_template.json", "vocab.*", "merges.txt"),
]
SIDE_FILES = [
    *TOKENIZER_FILES,
    *("*.json", "*.txt", "*.md", "*.yaml", "*.py", "*.codes", "*.spm", "LICEN?E*", "NOTICE*", "*POLICY*"),
]
"""What a saved model takes over from its source. Code is copied, and never run."""
_STALE = [
    *(".*", "README.md", "*.bin.index.json", "*quant*config.json", ADAPTER_CONFIG, BASE_PIN),
    *("lineage.json", "*results.json", "trainer_state.json"),
]
"""These describe the source's own weights, or how they were trained."""
NOT_SIDE_FILES = [*_STALE, "*.index.json"]
_WEIGHTS = ["model*.safetensors", INDEX_FILE]
_NEEDED = ["config.json", "generation_config.json", *TOKENIZER_FILES]
# Exports for other runtimes, and the makers' own formats, sit in subfolders.
_UNNEEDED = ["onnx/*", "original/*", "openvino/*", "coreml/*", "metal/*", "checkpoint-*/*", *_STALE]


@dataclass(frozen=True)
class ModelSource:
    name: str
    path: Path
    pin: str
    """What identifies the weights: the hub's commit, or `sha256:...` for a folder."""

    @property
    def is_folder(self) -> bool:
        return self.pin.startswith("sha256:")


def resolve_model(config: ModelConfig, *, weights: bool = True, loads: bool = True) -> ModelSource:
    """Check a model's or an adapter's folder, or fetch a hub model, perhaps without weights.

    Unless `rl` itself `loads` it, it may have any quantisation.
    """
    source = _resolve(config, weights)
    if loads and (quantisation := quantisation_of(source.path)):
        logger.warning(
            "%s is quantised with %s. That is undone as it loads: it runs, trains and is saved as plain "
            "weights, which take more memory.",
            *(source.name, quantisation.method),
        )
    return source


def with_weights(source: ModelSource) -> ModelSource:
    return source if source.is_folder else _resolve(ModelConfig(name=source.name, revision=source.pin))


def _resolve(config: ModelConfig, weights: bool = True) -> ModelSource:
    folder = Path(config.name).expanduser()
    if folder.is_dir():
        if config.revision is not None:
            raise UserError(f"{folder} is a folder, so it has no revisions. Remove the model's revision.")
        pin = _adapter_pin(folder) if is_adapter(folder) else _checksum(_checked_weights(folder, config.name))
        return ModelSource(config.name, folder.resolve(), pin)
    if folder.exists():
        raise UserError(f"{folder} is a file. Name the model's folder, which holds config.json.")
    if config.name.startswith((".", "/", "~")) or config.name.count("/") > 1:
        raise UserError(f"The model folder {config.name} does not exist.")
    snapshot = _download(config, weights)
    (_checked_weights if weights else _check_config)(snapshot, config.name)
    return ModelSource(config.name, snapshot, snapshot.name)


def is_adapter(folder: Path) -> bool:
    has_own_weights = (folder / WEIGHTS_FILE).is_file() or (folder / INDEX_FILE).is_file()
    return (folder / ADAPTER_CONFIG).is_file() and not has_own_weights


def quantisation_of(folder: Path) -> Quantisation | None:
    """Of a model, or of an adapter's base. Raises `UserError` for one that cannot be undone."""
    folder = adapter_base(folder).path if is_adapter(folder) else folder
    files = []
    with suppress(UserError):  # They may be still to be fetched.
        files = weight_files(folder)
    return Quantisation.of(folder, read_json_object(folder / "config.json"), files)


def base_pin(adapter: Path) -> str | None:
    """The pin of the weights that an adapter was trained on. None if another program wrote it."""
    return str(read_json_object(adapter / BASE_PIN).get("pin")) if (adapter / BASE_PIN).is_file() else None


def adapter_base(adapter: Path) -> ModelSource:
    """The model that an adapter was trained on, or a `UserError` if it is gone or has changed."""
    settings = read_json_object(adapter / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision") or None
    if not isinstance(name, str) or not name or not isinstance(revision, str | None):
        raise UserError(f"{adapter / ADAPTER_CONFIG} does not name a base model in base_model_name_or_path.")
    way_out = (
        f"Put it back, or copy the adapter and give the base's new place in the copy's {ADAPTER_CONFIG}."
    )
    try:
        base = _find_base(name, revision)
    except UserError as error:
        raise UserError(f"The adapter in {adapter} needs its base model. {error} {way_out}") from error
    pin = base_pin(adapter)
    # A hub commit says nothing of a copy that the user has put in a folder.
    expected = pin if pin is not None and (pin.startswith("sha256:") or not base.is_folder) else base.pin
    if expected != base.pin and expected != _remembered_checksum(weight_files(base.path)):
        raise UserError(
            f"The adapter in {adapter} needs its base model, and {name} no longer holds the weights that it "
            f"was trained on. {way_out}"
        )
    return base


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that `from_pretrained` would read from `folder`."""
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Only safetensors weights are read.")
    shards = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UserError(f"{folder / INDEX_FILE} lists no weights.")
    files = sorted({folder / str(name) for name in shards.values()})
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing.")
    return files


def is_inside(path: Path, root: Path) -> bool:
    """The hub's cache keeps a download's files as links into its repository's `blobs`, or into its own."""
    place, root = Path(os.path.realpath(path)), root.resolve()
    repositories = [folder.parent for folder in root.parents if folder.name == "snapshots"]
    return place.is_relative_to(root) or any(
        place.parent == each / "blobs" or place.parent.parent == each.parent / "blobs"
        for each in repositories
    )


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def _find_base(name: str, revision: str | None) -> ModelSource:
    folder = Path(name).expanduser()
    if revision is not None or not folder.is_dir():
        return _resolve(ModelConfig(name=name, revision=revision))
    return ModelSource(name, folder.resolve(), _remembered_checksum(_checked_weights(folder, name)))


def _remembered_checksum(files: list[Path]) -> str:
    """A start looks for an adapter's base several times, and the base may be many gigabytes."""
    return _checksum_of(tuple((f.resolve(), f.stat().st_size, f.stat().st_ctime_ns) for f in files))


@lru_cache(maxsize=8)
def _checksum_of(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    return _checksum([file for file, _, _ in stamps])


def _adapter_pin(folder: Path) -> str:
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Only safetensors weights are read.")
    settings = read_json_object(folder / ADAPTER_CONFIG)
    scaling = [settings.get(key) for key in ("r", "lora_alpha", "use_rslora")]
    parts = [adapter_base(folder).pin, _checksum([folder / ADAPTER_WEIGHTS]), scaling]
    return f"sha256:{hashlib.sha256(json.dumps(parts).encode()).hexdigest()}"


def _checked_weights(folder: Path, name: str) -> list[Path]:
    _check_config(folder, name)
    return weight_files(folder)


def _check_config(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file():
        inner = folder / "model"
        hint = f" Did you mean {inner}?" if (inner / "config.json").is_file() or is_adapter(inner) else ""
        raise UserError(f"{name} is not a Hugging Face model: it has no config.json.{hint}")
    read_json_object(folder / "config.json")


def _checksum(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return f"sha256:{digest.hexdigest()}"


def _download(config: ModelConfig, weights: bool) -> Path:
    from huggingface_hub import errors

    name = config.name
    try:
        return _fetch(name, config.revision, _WEIGHTS if weights else [])
    except errors.GatedRepoError as error:
        raise UserError(
            f"The model {name} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"The model {name} has no revision {config.revision}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"Unknown model {name}: it is neither a folder nor on the hub. "
            "If it is private, run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise UserError(
            f"The model {name} is not a folder, is not in the cache, and could not be fetched from the hub. "
            "Check the name and the connection, and that HF_HUB_OFFLINE is not set."
        ) from error
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between releases.
        raise UserError(f"Cannot download the model {name}: {first_line(error)}") from error


def _fetch(name: str, revision: str | None, weights: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import tqdm

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    is_cached = isinstance(config, str) and any(Path(config).parent.glob("*.safetensors"))
    hidden = {"disable": True} if is_cached or not weights else {}
    if not hidden:
        logger.info("Fetching %s from the hub.", name)
    # The hub leaves its bars open, and they would be drawn again in the middle of the run's output.
    with ExitStack() as bars:

        class Bar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "leave": False, **hidden})  # type: ignore[no-untyped-call]
                bars.callback(self.close)

        fetch = partial(snapshot_download, name, revision=revision, ignore_patterns=_UNNEEDED, tqdm_class=Bar)
        try:
            return Path(fetch(allow_patterns=[*weights, *SIDE_FILES]))
        except errors.LocalEntryNotFoundError:
            snapshot = Path(fetch(allow_patterns=[*weights, *_NEEDED]))
            _note_missing_files(name)
            return snapshot


@cache
def _note_missing_files(name: str) -> None:
    logger.warning("Without the hub, saved models get only those files of %s that are cached.", name)
