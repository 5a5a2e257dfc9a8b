"""Uploading a dataset to the Hugging Face Hub."""

import tempfile
from pathlib import Path

from huggingface_hub import HfApi

from buffers.export import write_rows
from buffers.writing import Rows
from rlcore.errors import RunError


def push_rows(rows: Rows, repository: str) -> str:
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
