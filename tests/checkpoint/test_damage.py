"""Damage is noticed, named and passed over, and never loaded."""

import json
import os
import random
import shutil

import pytest

from paceline import Checkpoints
from paceline.group import PerProcess
from tests.checkpoint.states import Holder, assert_same, load, numbered, save, visible
from tests.harness import run

FILES = ["manifest.json", "state.json", "process-00001.json", "tensors-00001.safetensors"]


def flip(path, position=None, bit=0):
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2 if position is None else position] ^= 1 << bit
    path.write_bytes(raw)


HARMS = {
    "flipped": flip,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.remove,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "an older one's": lambda path: shutil.copy(path.parents[1] / "step-00000001" / path.name, path),
}


def save_two(world, folder):
    for step in (1, 2):
        save(world, folder, step, it=Holder(numbered(step)), own=Holder(PerProcess(step)))


def load_numbered(world, folder):
    step, notices = load(world, folder, it=(holder := Holder()))
    assert_same(holder.state, numbered(step))
    return step, notices


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", FILES)
def test_the_newest_whole_checkpoint_is_loaded(tmp_path, name, harm):
    run(2, save_two, tmp_path)
    HARMS[harm](path := tmp_path / "step-00000002" / name)
    (step, [notice]), other = run(2, load_numbered, tmp_path)
    assert (step, other) == (1, (1, []))
    assert str(path) in notice
    assert "Loading step 1" in notice


def test_no_flipped_bit_in_the_manifest_goes_unnoticed(alone, tmp_path):
    save(alone, tmp_path, 1, it=Holder("whole"))
    path, draw = tmp_path / "step-00000001/manifest.json", random.Random(0)
    for position in range(path.stat().st_size):
        flip(path, position, bit := draw.randrange(8))
        with pytest.raises(ValueError, match=r"manifest\.json|has format"):
            load(alone, tmp_path)
        flip(path, position, bit)
    assert load(alone, tmp_path) == (1, [])


def test_a_run_never_starts_afresh_over_damage(alone, tmp_path):
    save_two(alone, tmp_path)
    flip(tmp_path / "step-00000002/state.json")
    with pytest.raises(ValueError, match=r"(?s)Step 2 in .* is damaged.*state\.json"):
        load(alone, tmp_path, 2)
    flip(tmp_path / "step-00000001/tensors-00000.safetensors")
    with pytest.raises(ValueError, match=r"(?s)Every checkpoint.*2/state\.json.*1/tensors-"):
        load(alone, tmp_path)


def test_a_damaged_checkpoint_does_not_count_as_kept(alone, tmp_path):
    save_two(alone, tmp_path)
    flip(tmp_path / "step-00000002/state.json")
    checkpoints = Checkpoints(alone, tmp_path, {}, keep=2)
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        checkpoints.load()
    for step, left in [(3, [1, 2, 3]), (4, [3, 4])]:
        checkpoints.save(step)
        checkpoints.wait()
        assert visible(tmp_path) == [f"step-{kept:08}" for kept in left]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "has format 2, but this Paceline reads up to format 1"),
        ({"files": {"../step-00000001/state.json": {}}}, r"lists '\.\./step.*must be inside"),
        ({"files": {"/missing/state.json": {}}}, "lists '/missing/state.json'.*must be inside"),
    ],
)
def test_a_manifest_that_is_not_ours_is_refused_and_not_passed_over(alone, tmp_path, change, words):
    save_two(alone, tmp_path)
    path = tmp_path / "step-00000002/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=words):
        load(alone, tmp_path)
