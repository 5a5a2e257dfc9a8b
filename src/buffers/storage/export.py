"""Datasets written for the user, as a folder, Parquet or JSONL. Each appears whole or not at all."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from huggingface_hub import HfApi

from ...core.errors import RunError, UserError
from ...core.records import Group
from ...data.problems import Catalog, ProblemSet
from ..best import BestRollouts
from ..history import History
from .writing import ExportedRows, buffer_rows, number_column, write_folder

_OTHER_FORMATS = (".csv", ".tsv", ".json", ".ndjson", ".arrow", ".txt", ".xlsx", ".gz", ".zst", ".zip")


def write_history(problems: ProblemSet, groups: Iterable[Group], out: Path) -> None:
    """Write scored groups as a buffer dataset, which can be filtered or start a run."""
    catalog = Catalog(problems)
    history, best = History.blank(len(catalog)), BestRollouts.blank(len(catalog))
    for group in groups:
        if (reward := group.mean_reward) is not None:
            row = catalog.index.row(group.problem_id)
            history.record(row, reward)
            best.record(row, group)
    metadata = number_column(reward=history.latest())
    rows, _ = buffer_rows(catalog, history, metadata, [], best=best)
    write_rows(rows, out)


def check_destination(out: Path) -> None:
    """Refuse `out` now if `write_rows` would, before costly work is done for it."""
    if out.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"Cannot write {out}: name a folder, a .parquet file or a .jsonl file.")
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not (is_empty_folder and out.suffix.lower() not in _FILE_WRITERS):
        raise UserError(f"{out} already exists. Name a new place, or remove it first.")


def write_rows(rows: ExportedRows, out: Path) -> None:
    check_destination(out)
    write = _FILE_WRITERS.get(out.suffix.lower(), write_folder)
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as scratch:
            write(rows, Path(scratch) / "out")
            (Path(scratch) / "out").rename(target)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror or error}.") from error


def _write_parquet(rows: ExportedRows, path: Path) -> None:
    try:
        with pq.ParquetWriter(path, rows.features.arrow_schema) as writer:
            for batch in rows.batches():
                writer.write_batch(batch)
    except pa.ArrowNotImplementedError as error:
        raise UserError(f"Parquet cannot hold this dataset ({error}). Write a folder instead.") from error


def _write_jsonl(rows: ExportedRows, path: Path) -> None:
    # A lone surrogate is the one thing UTF-8 cannot hold, and its backslash form is its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for batch in rows.batches():
            for row in Dataset(pa.Table.from_batches([batch]), fingerprint="batch"):
                file.write(json.dumps(row, ensure_ascii=False, default=_refuse_value) + "\n")


def _refuse_value(value: Any) -> None:
    raise UserError(f"JSONL cannot hold a {type(value).__name__} value. Write Parquet or a folder instead.")


_FILE_WRITERS = {".parquet": _write_parquet, ".jsonl": _write_jsonl}


def push_rows(rows: ExportedRows, repository: str) -> str:
    """Upload to a new private dataset, or an empty one, and return its full name.

    `Dataset.push_to_hub` would replace what the repository holds, which may be the source itself.
    """
    with tempfile.TemporaryDirectory() as scratch:
        shard = Path(scratch) / "train-00000-of-00001.parquet"
        write_rows(rows, shard)
        try:
            return _upload(shard, repository)
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            raise RunError(f"Cannot push to {repository}: {cause}") from error


def _upload(shard: Path, repository: str) -> str:
    api = HfApi()
    name = api.create_repo(repository, repo_type="dataset", private=True, exist_ok=True).repo_id
    if set(api.list_repo_files(name, repo_type="dataset")) - {".gitattributes", "README.md"}:
        raise FileExistsError("it already holds data. Name a new repository.")
    api.upload_file(
        path_or_fileobj=shard, path_in_repo=f"data/{shard.name}", repo_id=name, repo_type="dataset"
    )
    return name
