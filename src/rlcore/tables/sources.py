"""Finding out what a dataset's name stands for, and opening it."""

import csv
import io
import json
from pathlib import Path

import datasets

from rlcore.text import read_text


def open_table(name: str, split: str | None, subset: str | None) -> datasets.Dataset:
    path = Path(name).expanduser()
    if path.is_dir():
        saved = datasets.load_from_disk(str(path))
        return saved if isinstance(saved, datasets.Dataset) else saved[split or "train"]
    if not path.is_file():
        return datasets.load_dataset(name, subset, split=split or "train")
    if path.suffix == ".parquet":
        return datasets.Dataset.from_parquet(str(path))
    text = read_text(path)
    if path.suffix in (".csv", ".tsv"):
        rows = list(csv.DictReader(io.StringIO(text), delimiter="," if path.suffix == ".csv" else "\t"))
    elif text.lstrip().startswith("["):
        rows = json.loads(text)
    else:
        rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    names = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [row.get(key) for row in rows] for key in names}
    return datasets.Dataset.from_dict(columns, on_mixed_types="use_json")
