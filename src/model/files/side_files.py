"""The files beside a model's weights. A saved model has its source's own, changed only where it must be."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from .source import (
    ADAPTER_CONFIG,
    NOT_SIDE_FILES,
    SIDE_FILES,
    TOKENIZER_FILES,
    adapter_base,
    is_adapter,
    is_inside,
    read_json_object,
    weight_files,
)

logger = logging.getLogger(__name__)

Files = dict[str, bytes]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_LARGEST_BYTES = 128 << 20
_OF_QUANTISED_FILES = ("quantization_config", "compression_config", "transformers_weights")


def read_side_files(folder: Path, end_tokens: Collection[int] = ()) -> Files:
    """Those of a model, or of an adapter and its base. The generation config gains any missing end token."""
    files = _read(folder)
    if is_adapter(folder):
        base = _read(adapter_base(folder).path)
        shared = {name: content for name, content in base.items() if not _matches(name, TOKENIZER_FILES)}
        files = shared | files | {CONFIG: base[CONFIG]}
    return files | {GENERATION_CONFIG: _generation_config(files, end_tokens)}


def for_weights(files: Files, dtype: str) -> Files:
    """Beside plain weights in `dtype`, which transformers would otherwise round to the source's."""
    config = json.loads(files[CONFIG])
    for table in filter(None, (config, config.get("text_config"))):
        keys = [key for key in ("dtype", "torch_dtype") if key in table]
        table |= dict.fromkeys(keys or (["dtype"] if table is config else []), dtype)
        for key in _OF_QUANTISED_FILES:
            table.pop(key, None)
    return files | {CONFIG: _edited(files[CONFIG], config)}


def for_adapter(files: Files, tokenizer_class: str) -> Files:
    """Beside a config.json, transformers would look for whole weights. Without it, it needs the class."""
    content = files.get(_TOKENIZER_CONFIG, b"{}")
    settings = json.loads(content)
    # Older releases of transformers know only this name for it.
    name = "PreTrainedTokenizerFast" if tokenizer_class == "TokenizersBackend" else tokenizer_class
    if settings.get("tokenizer_class") not in (name, f"{name}Fast", tokenizer_class):
        settings["tokenizer_class"] = name
    others = {name: content for name, content in files.items() if name != CONFIG}
    return others | {_TOKENIZER_CONFIG: _edited(content, settings)}


def write_side_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _read(folder: Path) -> Files:
    anchors = [folder / ADAPTER_CONFIG] if is_adapter(folder) else [folder / CONFIG, *weight_files(folder)]
    # A link is followed only to where the model lies, since a stranger's could lead to a private file.
    homes = {path.resolve().parent for path in (*anchors, folder / "tokenizer.json")}
    files = {}
    for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")]):
        if not (path.is_file() and _matches(path.name, SIDE_FILES)) or _matches(path.name, NOT_SIDE_FILES):
            continue
        name = path.relative_to(folder).as_posix()
        if not is_inside(path, folder) and path.resolve().parent not in homes:
            logger.warning("%s is a link out of the model's folder, so saved models will lack it.", path)
        elif path.stat().st_size > _LARGEST_BYTES:
            logger.warning("%s is over %d MiB, so saved models will lack it.", path, _LARGEST_BYTES >> 20)
        else:
            if name == GENERATION_CONFIG:
                read_json_object(path)
            files[name] = path.read_bytes()
    return files


def _generation_config(files: Files, end_tokens: Collection[int]) -> bytes:
    if content := files.get(GENERATION_CONFIG, b""):
        settings = json.loads(content)
    else:
        # transformers has been taking them from the model's config.
        config, known = json.loads(files[CONFIG]), vars(GenerationConfig())
        config = (config.get("text_config") or {}) | config
        settings = {key: value for key, value in config.items() if key in known and value is not None}
    listed = settings.get("eos_token_id")
    listed = [listed] if isinstance(listed, int) else listed or []
    if missing := sorted(set(end_tokens) - set(listed)):
        settings["eos_token_id"] = listed + missing
    return _edited(content, settings)


def _edited(content: bytes, settings: dict[str, Any]) -> bytes:
    is_same = content and json.loads(content) == settings
    return content if is_same else (json.dumps(settings, indent=2) + "\n").encode()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
