"""`inputs/`: copies of the model and data that lie in the run folder, where a launch could move them."""

import json
import logging
import shutil
from pathlib import Path

from ...core.disk import files_under, replace_file, sync
from ...orchestrator.checkpoint.store import find_checkpoint
from ..config import RunConfig
from ..folder import RUN_ENTRIES, RunFolder
from .sources import Setting, digest, rewrite

logger = logging.getLogger(__name__)


class Inputs:
    def __init__(self, folder: RunFolder, *, read_only: bool = False) -> None:
        self._folder, self._read_only = folder, read_only
        self._root = folder.path / "inputs"
        self._index = self._root / "index.json"
        self._copies: dict[str, str] = json.loads(self._index.read_bytes()) if self._index.exists() else {}

    def secure(self, config: RunConfig, *, resuming: bool) -> RunConfig:
        """`config`, naming the copies."""
        takes_new_data = not resuming or bool(config.ckpt and config.ckpt.skip_buffer)

        def secure_one(setting: Setting) -> str:
            if not (setting.is_data or setting.is_model):
                return setting.text
            return self._secure(setting, as_before=not takes_new_data if setting.is_data else resuming)

        return rewrite(config, secure_one)

    def commit(self) -> None:
        """Remember which copy stands for which name, now that the launch is going ahead."""
        if self._copies:
            replace_file(self._index, json.dumps(self._copies, indent=1))

    def _secure(self, setting: Setting, *, as_before: bool) -> str:
        name = self._name_inside(setting.path)
        if name in self._copies and (self._root / self._copies[name]).exists():
            # By now `outputs/model` is gone, or is this run's own result.
            is_superseded = as_before and (name == "." or Path(name).parts[0] in RUN_ENTRIES)
            if is_superseded or not setting.exists:
                logger.info("For %s, using the run's copy %s.", setting.text, self._root / self._copies[name])
                return str(self._root / self._copies[name])
        if not setting.exists:
            return setting.text
        path = setting.path
        if setting.is_data and path.is_dir() and (checkpoint := find_checkpoint(path)):
            path = checkpoint / "buffer"
        elif name == ".":
            return setting.text
        if name is None or name.startswith("inputs/") or self._read_only:
            return setting.text if path == setting.path else str(path)
        self._copies[name] = self._copy(path)
        return str(self._root / self._copies[name])

    def _name_inside(self, path: Path) -> str | None:
        root, path = self._folder.path.resolve(), path.resolve()
        return path.relative_to(root).as_posix() if path.is_relative_to(root) else None

    def _copy(self, path: Path) -> str:
        name = f"{digest(path)[:12]}/{path.name}"
        target = self._root / name
        if not target.exists():
            staging = self._folder.scratch / "input"
            staging.parent.mkdir(exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, staging)
            else:
                shutil.copyfile(path, staging)
            for file in files_under(staging) if path.is_dir() else [staging]:
                sync(file)
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(target)
            logger.info("%s lies inside the run's folder, so it was copied to %s.", path, target)
        return name
