"""`manifest.json`: what makes a folder a checkpoint, and shows that it is whole."""

import hashlib
import json
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from ...core.disk import files_under, replace_file, writing
from ...core.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}.")


class FileRecord(BaseModel):
    size: int
    sha256: str


class Summary(BaseModel):
    """What can be known about a checkpoint without opening its parts."""

    step: int
    exact: bool = True
    """False if a resume may differ from an unbroken run."""
    inexact_reason: str | None = None
    eval_reward: float | None = None
    grader: int | None = None
    """The fingerprint of the grader that gave `eval_reward`."""


class Manifest(Summary):
    format_version: int
    files: dict[str, FileRecord]

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())


def write_manifest(folder: Path, summary: Summary) -> None:
    files = {
        path.relative_to(folder).as_posix(): FileRecord(size=path.stat().st_size, sha256=_checksum(path))
        for path in files_under(folder)
    }
    manifest = Manifest(**summary.model_dump(), format_version=FORMAT_VERSION, files=files)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def set_eval_reward(folder: Path, summary: Summary) -> None:
    manifest = read_manifest(folder).model_copy(update=summary.model_dump(include={"eval_reward", "grader"}))
    with writing(folder / MANIFEST):
        replace_file(folder / MANIFEST, manifest.model_dump_json(indent=1))


def read_manifest(folder: Path) -> Manifest:
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing") from None
    except OSError as error:
        raise UserError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from None
    except ValueError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is not valid JSON") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    # Not damage: falling back to an older step would silently throw away the newer work.
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {folder} has format {version}, and this release of rl reads formats up to "
            f"{FORMAT_VERSION}. Upgrade rl."
        )
    try:
        manifest = Manifest.model_validate(document)
    except ValidationError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is not a checkpoint's manifest") from None
    if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in manifest.files):
        raise DamagedCheckpoint(folder, f"{MANIFEST} lists a file outside the folder")
    return manifest


def verify(folder: Path, *, checksums: bool = True) -> Manifest:
    """Check every file that the manifest lists. Other files are ignored."""
    manifest = read_manifest(folder)
    for name, record in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise DamagedCheckpoint(folder, f"{name} is missing")
        if (size := path.stat().st_size) != record.size:
            raise DamagedCheckpoint(folder, f"{name} has {size} bytes instead of {record.size}")
        if checksums and _checksum(path) != record.sha256:
            raise DamagedCheckpoint(folder, f"{name} does not match its checksum")
    return manifest


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
