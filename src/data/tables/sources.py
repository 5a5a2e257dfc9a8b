"""Finding out what a dataset's name stands for, and opening it."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa

from ...core.errors import UserError, first_line, suggest
from ...core.objects import find_object, names_object
from ...core.text import read_text
from .arrow_files import decode_json_exactly, write_parquet, write_rows
from .cache import cached_table, detached
from .csv_rows import read_csv_rows
from .json_rows import read_json_rows
from .names import FLAG
from .text_file import Row, TextFile

logger = logging.getLogger(__name__)

_TEXT_READERS: dict[str, Callable[[TextFile], Iterator[Row]]] = {
    ".jsonl": read_json_rows,
    ".ndjson": read_json_rows,
    ".json": read_json_rows,
    ".csv": partial(read_csv_rows, usual_separator=","),
    ".tsv": partial(read_csv_rows, usual_separator="\t"),
    ".tab": partial(read_csv_rows, usual_separator="\t"),
    # Excel's name for tab-separated UTF-16.
    ".txt": partial(read_csv_rows, usual_separator="\t"),
}
_FORMATS = (".parquet", *_TEXT_READERS)
_SPLIT_IN_PATH = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


@dataclass(frozen=True)
class Overrides:
    """What the user says of a text file, in place of a guess."""

    encoding: str | None
    delimiter: str | None
    has_flags: bool

    def ignore(self, source: object, keys: Sequence[str] = ("encoding", "delimiter")) -> None:
        """No refusal, since a run's other dataset may need them."""
        if given := [key for key in keys if getattr(self, key)]:
            logger.warning(
                "%s is read without the given %s, which its format lacks.", source, " and ".join(given)
            )


def open_table(name: str, split: str | None, subset: str | None, overrides: Overrides) -> datasets.Dataset:
    decode_json_exactly()
    dataset = _open(name, split, subset, overrides)
    if not datasets.config.PIL_AVAILABLE:
        for feature in dataset.info.features.values():
            if isinstance(image := getattr(feature, "feature", feature), datasets.Image):
                image.decode = False
    return dataset


def _open(name: str, split: str | None, subset: str | None, overrides: Overrides) -> datasets.Dataset:
    if names_object(name):
        return _open_given(name, split, subset, overrides)
    path = Path(name).expanduser()
    try:
        exists = path.exists()
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from error
    if not exists:
        if _format(path) in _FORMATS or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            neighbours = [str(other) for other in path.parent.glob("*")]
            raise UserError(f"There is no file or folder {name}.{suggest(str(path), neighbours)}")
        overrides.ignore(name)
        return _open_hub(name, split, subset)
    if subset:
        path /= subset
        if not path.is_dir():
            raise UserError(f"{name} has no subset {subset!r}.")
    if path.is_dir():
        return _open_folder(path, split, overrides)
    if not path.is_file():
        raise UserError(f"{name} is a pipe or a device. Save the data to a file first.")
    _choose_split(["train"], split, name)
    return _open_files([path], name, overrides)


def _open_given(name: str, split: str | None, subset: str | None, overrides: Overrides) -> datasets.Dataset:
    given = find_object(name)
    if subset:
        raise UserError(f"{name} has no subset {subset!r}.")
    _choose_split(["train"], split, name)
    overrides.ignore(name)
    return detached(pa.ipc.open_stream(pa.py_buffer(given.content())).read_all(), given.digest)


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _choose_split(splits: Collection[str], wanted: str | None, source: str) -> str:
    chosen = wanted or (next(iter(splits)) if len(splits) == 1 else "train")
    if chosen not in splits:
        raise UserError(f"{source} has no split {chosen!r}. It has: {', '.join(splits)}.")
    return chosen


def _open_files(paths: Sequence[Path], source: str, overrides: Overrides) -> datasets.Dataset:
    if _format(paths[0]) not in _FORMATS:
        raise UserError(
            f"{source} is of an unknown format. Save it as .csv, .tsv, .jsonl, .json or .parquet."
        )
    if _format(paths[0]) == ".parquet":
        overrides.ignore(source)
        return cached_table(paths, lambda target, _: write_parquet(paths, target))
    if "json" in _format(paths[0]):
        overrides.ignore(source, ["delimiter"])
    advice = "save it as UTF-8" + f", or name its encoding with {FLAG}encoding" * overrides.has_flags

    def rows(notify: Callable[[str], None]) -> Iterator[Row]:
        for path in paths:
            text = read_text(path, overrides.encoding, notify=notify, advice=advice)
            file = TextFile(path, text, notify, overrides.delimiter, overrides.has_flags)
            yield from _TEXT_READERS[_format(path)](file)

    return cached_table(
        paths, lambda target, notify: write_rows(partial(rows, notify), target, source), repr(overrides)
    )


def _open_folder(folder: Path, split: str | None, overrides: Overrides) -> datasets.Dataset:
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent.name for state in folder.glob("*/state.json"))
        return _open_saved(folder / _choose_split(splits, split, str(folder)), overrides)
    if (folder / "state.json").is_file() or any(folder.glob("data-*.arrow")):
        _choose_split(["train"], split, str(folder))
        return _open_saved(folder, overrides)
    if (folder / "buffer" / "state.json").is_file():
        raise UserError(f"{folder} is a checkpoint. Its problems are in {folder / 'buffer'}.")
    if (folder / "config.toml").is_file() and (folder / "history.jsonl").is_file():
        raise UserError(f"{folder} is a run. Its problems are in {folder / 'checkpoints/step_N/buffer'}.")
    return _open_files(_files_of_split(folder, split), str(folder), overrides)


def _open_saved(folder: Path, overrides: Overrides) -> datasets.Dataset:
    try:
        saved = datasets.Dataset.load_from_disk(str(folder.resolve()), keep_in_memory=False)
    except Exception as error:
        raise UserError(f"Cannot read the dataset in {folder}: {first_line(error)}") from error
    # A stage reads a buffer with the settings that its first run needed for the original file.
    if "problem_id" not in saved.column_names:
        overrides.ignore(folder)
    return detached(saved.data.table, saved._fingerprint, saved.info)


def _files_of_split(folder: Path, split: str | None) -> list[Path]:
    """The shards of one split, laid out as on the hub: `train.jsonl`, `data/test-0000.parquet`."""
    splits: dict[str, list[Path]] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        inside = path.relative_to(folder)
        if _format(path) in _FORMATS and not any(part.startswith(".") for part in inside.parts):
            named = _SPLIT_IN_PATH.search(inside.as_posix().lower())
            splits.setdefault(named[1] if named else "", []).append(path)
    unnamed = splits.pop("", [])
    if not splits and not unnamed:
        raise UserError(f"{folder} holds neither a saved dataset nor data files.")
    splits = splits or {"train": unnamed}
    files = splits[_choose_split(splits, split, str(folder))]
    kinds = {re.sub(r"-[0-9a-f]{16}|\d+", "", str(path.relative_to(folder))): path for path in files}
    if len(kinds) > 1:
        one, other, *_ = kinds.values()
        raise UserError(
            f"{one} and {other} are not shards of one table. Name the file or folder that you mean."
        )
    return files


def _open_hub(name: str, split: str | None, subset: str | None) -> datasets.Dataset:
    try:
        loaded = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        needs_subset = "Config name is missing" in str(error)
        cause = " ".join(str(error).splitlines()[:2]) if needs_subset else first_line(error)
        advice = " Choose one with --orchestrator.environment.args.dataset-subset." if needs_subset else ""
        raise UserError(
            f"{name} is no file or folder, and loading it from the hub failed: {cause}{advice}"
        ) from error
    return loaded if split else loaded[_choose_split(list(loaded), None, name)]
