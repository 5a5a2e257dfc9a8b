import asyncio
import errno
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from rl.core.errors import UserError
from rl.core.stateful import json_snapshot, read_json_snapshot
from rl.orchestrator.checkpoint import store as store_module
from rl.orchestrator.checkpoint.config import CheckpointConfig
from rl.orchestrator.checkpoint.manager import CheckpointManager, SaveFailed
from rl.orchestrator.checkpoint.manifest import Summary
from rl.orchestrator.checkpoint.store import CheckpointStore


class Counter:
    def __init__(self):
        self.value = 0
        self.before_writing = lambda: None

    def snapshot(self):
        write = json_snapshot(json.dumps(self.value))
        return lambda slot: (self.before_writing(), write(slot))

    def restore(self, slot):
        self.value = json.loads(read_json_snapshot(slot))


class Rig:
    def __init__(self, folder, **config):
        self.parts = {"first": Counter(), "second": Counter()}
        self.store = CheckpointStore(folder / "checkpoints")
        self.manager = CheckpointManager(self.store, self.parts, CheckpointConfig(**config))

    def start(self, step, reward=None):
        for part in self.parts.values():
            part.value = step
        self.manager.save(Summary(step=step, eval_reward=reward))

    def save(self, step, reward=None):
        self.start(step, reward)
        return asyncio.run(self.manager.wait())

    def latest(self):
        self.manager.load(self.store.latest())
        return [part.value for part in self.parts.values()]


def test_a_save_holds_the_state_at_its_snapshot_while_the_run_goes_on(tmp_path):
    rig, may_write = Rig(tmp_path), threading.Event()
    rig.parts["first"].before_writing = lambda: may_write.wait(30)
    rig.start(1)
    rig.parts["second"].value = 99
    assert rig.store.steps() == []
    may_write.set()
    asyncio.run(rig.manager.wait())
    assert rig.latest() == [1, 1]


def disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("stage", ["first part", "second part", "fsync", "manifest", "rename"])
def test_a_failure_at_any_stage_of_the_commit_is_loud_and_harms_no_earlier_step(tmp_path, monkeypatch, stage):
    rig = Rig(tmp_path, keep=1)
    rig.save(1)
    target, name = {
        "first part": (rig.parts["first"], "before_writing"),
        "second part": (rig.parts["second"], "before_writing"),
        "fsync": (store_module, "sync"),
        "manifest": (store_module, "write_manifest"),
        "rename": (Path, "rename"),
    }[stage]
    monkeypatch.setattr(target, name, disk_full)
    with pytest.raises(SaveFailed, match="No space left"):
        rig.save(2)
    assert [path.name for path in rig.store.folder.iterdir()] == ["step_1"]
    assert rig.latest() == [1, 1]


def test_a_failure_to_sync_the_rename_is_loud_and_prunes_nothing(tmp_path, monkeypatch):
    rig = Rig(tmp_path, keep=1)
    rig.save(1)
    monkeypatch.setattr(store_module, "sync", lambda path: disk_full() if path == rig.store.folder else None)
    with pytest.raises(SaveFailed):
        rig.save(2)
    assert rig.store.steps() == [1, 2]


def test_every_file_and_the_manifest_are_synced_before_the_rename(tmp_path, monkeypatch):
    rig, synced = Rig(tmp_path), []
    monkeypatch.setattr(store_module, "sync", lambda path: synced.append((path, rig.store.steps())))
    committed = rig.save(1)
    staging = rig.store.folder / ".staging-step_1"
    before = {path.relative_to(staging) for path, steps in synced if not steps}
    assert before == {Path(), *(path.relative_to(committed) for path in committed.rglob("*"))}
    assert (rig.store.folder, [1]) in synced


def test_a_save_that_hangs_fails_at_its_deadline(tmp_path):
    rig, may_write = Rig(tmp_path, timeout=0.05), threading.Event()
    rig.parts["first"].before_writing = lambda: may_write.wait(30)
    with pytest.raises(SaveFailed, match="not finished"):
        rig.save(1)
    may_write.set()


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 2}, [6, 7]),
        ({"keep": 2, "keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 2}, [2, 4, 7]),
        ({"keep": 1, "keep_every": 5, "keep_best": 1}, [2, 5, 7]),
    ],
)
def test_retention_is_worked_out_from_the_disk(tmp_path, config, kept):
    for step, reward in enumerate([0.1, 0.9, None, 0.8, 0.2, 0.3, 0.4], 1):
        Rig(tmp_path, **config).save(step, reward)
    assert Rig(tmp_path).store.steps() == kept


def test_a_damaged_checkpoint_does_not_count_as_one_that_is_kept(tmp_path):
    rig = Rig(tmp_path, keep=2)
    rig.save(1)
    (rig.save(2) / "state/first/state.json").unlink()
    rig.save(3)
    assert rig.store.steps() == [1, 2, 3]


def test_an_old_checkpoint_that_cannot_be_deleted_costs_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(path, ignore_errors=False):
        if not ignore_errors:
            raise PermissionError("it is busy")

    rig = Rig(tmp_path, keep=1)
    rig.save(1)
    monkeypatch.setattr(shutil, "rmtree", refuse)
    rig.save(2)
    assert "Cannot delete" in caplog.text
    assert rig.latest() == [2, 2]


def test_a_changed_byte_is_found_and_a_strangers_file_is_ignored(tmp_path, caplog):
    rig = Rig(tmp_path)
    (rig.save(1) / ".DS_Store").write_text("x")
    (rig.save(2) / "state/second/state.json").write_text("7")
    assert rig.latest() == [1, 1]
    assert "state/second/state.json does not match its checksum" in caplog.text


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    rig = Rig(tmp_path)
    rig.save(1)
    (rig.save(2) / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        rig.store.latest()


def test_only_damaged_checkpoints_are_not_taken_for_none(tmp_path):
    rig = Rig(tmp_path)
    (rig.save(1) / "manifest.json").unlink()
    with pytest.raises(UserError, match="no earlier one"):
        rig.store.latest()
