"""Reading beside a job that saves, keeping the lock, and faults that are not damage."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import tracemalloc

import pytest
import safetensors.torch
import torch
from torch import nn

from paceline import Checkpoints, Engine
from paceline.checkpoint.export import stored_weights
from paceline.checkpoint.format.manifest import Manifest
from paceline.checkpoint.format.weight_files import write_weights
from paceline.checkpoint.storage.lock import lock_folder
from paceline.checkpoint.storage.pinning import PinnedFolder
from paceline.checkpoint.weights import open_checkpoint
from paceline.model import loading
from tests.checkpoint.states import Holder, assert_same, load, numbered, save, visible
from tests.harness import distributed, run


def save_numbered(world, folder, step, number):
    save(world, folder, step, keep=1, it=Holder(numbered(number)))


def once_before(patch, owner, name, action):
    original = getattr(owner, name)

    def first(*args):
        patch.setattr(owner, name, original)
        action()
        return original(*args)

    patch.setattr(owner, name, first)


@pytest.mark.parametrize("step", [1, 2], ids=["same step", "pruned"])
@pytest.mark.parametrize("moment", ["opening", "verifying", "reading"])
@distributed(1, 2)
def test_a_load_gets_one_whole_checkpoint(world, tmp_path, step, moment):
    def replace():
        save_numbered(world.alone, tmp_path, step, 2)

    if world.is_main:
        save_numbered(world.alone, tmp_path, 1, 1)
    holder = Holder()
    moments = {
        "opening": (PinnedFolder, "__init__"),
        "verifying": (Manifest, "verify"),
        "reading": (holder, "state_dict"),
    }
    with pytest.MonkeyPatch.context() as patch:
        if world.rank == world.size - 1:
            once_before(patch, *moments[moment], replace)
        loaded, _ = load(world, tmp_path, it=holder)
    number = holder.state["step"]
    assert_same(holder.state, numbered(number))
    assert loaded == (1 if number == 1 else step)
    assert world.gather([number]) == [number] * world.size
    save_numbered(world, tmp_path, 3, 3)
    world.barrier()
    assert visible(tmp_path) == ["step-00000003"]


def test_an_export_outlasts_its_checkpoint(alone, tmp_path):
    def save_filled(step, number):
        state = {"a": torch.full((3,), number), "b": torch.full((3,), number)}
        save(alone, tmp_path / "run", step, keep=1, it=Holder(state))

    save_filled(1, 1.0)
    weights = stored_weights(open_checkpoint(tmp_path / "run"))
    save_filled(1, 2.0), save_filled(2, 3.0)
    (path,) = write_weights(tmp_path, weights, None)
    assert [one.tolist() for one in safetensors.torch.load_file(path).values()] == [[1.0] * 3] * 2


def test_a_checkpoint_that_is_deleted_by_hand_is_named(alone, tmp_path, monkeypatch):
    save_numbered(alone, tmp_path, 1, 1)
    holder = Holder()
    once_before(
        monkeypatch, holder, "state_dict", lambda: shutil.rmtree(tmp_path / "step-00000001")
    )
    with pytest.raises(
        FileNotFoundError, match="step-00000001 was removed while it was being read"
    ):
        load(alone, tmp_path, it=holder)


def test_weights_that_are_replaced_while_they_load_are_noticed(alone, tmp_path, monkeypatch):
    def write():
        write_weights(tmp_path, nn.Linear(2, 2).state_dict(), None)

    write()
    os.utime(tmp_path / "model.safetensors", (0, 0))
    once_before(monkeypatch, loading, "fill", write)
    with pytest.raises(OSError, match="was replaced while it was being read"):
        Engine(alone, nn.Linear(2, 2)).load_weights(tmp_path)


def refused(world, folder):
    with pytest.raises(RuntimeError, match="Another job"):
        save(world, folder, 9)


def test_the_lock_outlasts_a_copy_and_a_worker(alone, tmp_path):
    checkpoints = Checkpoints(alone, tmp_path / "run", {})
    checkpoints.save(0), checkpoints.wait()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    worker = multiprocessing.get_context("fork").Process()
    worker.start(), worker.join()
    run(1, refused, tmp_path / "run")
    run(1, save, tmp_path / "copy", 1)
    with open(tmp_path / "run/.paceline.lock", "r+") as file, pytest.raises(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As the first release locks it.


def test_a_worker_that_outlives_its_job_holds_no_lock(alone, tmp_path):
    read, write = os.pipe()
    started, tell = os.pipe()
    if not (job := os.fork()):
        try:
            lock = lock_folder(tmp_path)  # noqa: F841 (held until the exit)
            if not os.fork():
                os.close(write), os.write(tell, b"!"), os.read(read, 1)
        finally:
            os._exit(0)
    try:
        os.close(tell), os.waitpid(job, 0)
        assert os.read(started, 1) == b"!"
        save(alone, tmp_path, 1)
    finally:
        for descriptor in (read, write, started):
            os.close(descriptor)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EMFILE, errno.EACCES])
@pytest.mark.parametrize("name", ["step-00000002", "manifest.json", "tensors-00000.safetensors"])
def test_an_error_that_may_pass_is_not_damage(alone, tmp_path, monkeypatch, name, code):
    def failing(path, *args, **options):
        if os.path.basename(path) == name:
            raise OSError(code, os.strerror(code))
        return os_open(path, *args, **options)

    for step in (1, 2):
        save(alone, tmp_path, step)
    checkpoints, os_open = Checkpoints(alone, tmp_path, {}, keep=2), os.open
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"Try again.*{name}"):
        patch.setattr(os, "open", failing)
        checkpoints.load()
    checkpoints.save(3), checkpoints.wait()
    assert visible(tmp_path) == ["step-00000002", "step-00000003"]


def test_an_unreadable_folder_is_not_an_empty_one(alone, tmp_path, monkeypatch):
    def failing(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    save(alone, tmp_path, 1)
    checkpoints = Checkpoints(alone, tmp_path, {})
    with monkeypatch.context() as patch, pytest.raises(OSError):
        for name in ("lstat", "listdir", "scandir"):
            patch.setattr(os, name, failing)
        checkpoints.load()


@pytest.mark.parametrize("name", ["manifest.json", "state.json", "process-00000.json"])
def test_a_huge_file_is_refused_unread(alone, tmp_path, name):
    for step in (1, 2):
        save(alone, tmp_path, step)
    os.truncate(tmp_path / "step-00000002" / name, 2**27)
    tracemalloc.start()
    try:
        step, [notice] = load(alone, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert step == 1 and name in notice


def test_a_huge_index_is_refused_unread(alone, tmp_path):
    (index := tmp_path / "model.safetensors.index.json").touch()
    os.truncate(index, 2**27)
    with pytest.raises(ValueError, match="has 134,217,728 bytes, and an index may have"):
        Engine(alone, nn.Linear(2, 2)).load_weights(tmp_path)
