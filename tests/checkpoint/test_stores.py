"""Checkpoints under a URL. Here it is fsspec's memory; the integration tests run these on S3."""

import gc
import json
import secrets
import time

import pytest
import torch
from safetensors.torch import load, save as serialized
from torch import nn

from paceline import Checkpoints, Engine, urls
from paceline.checkpoint import writing
from paceline.checkpoint.format.uploaded import BLOCK_BYTES
from paceline.checkpoint.storage import lease
from paceline.checkpoint.storage.fence import NO_FENCE
from paceline.urls import Url
from tests.checkpoint import states
from tests.checkpoint.states import Holder, Tied, assert_same, numbered, training_state, whole
from tests.checkpoint.test_export import FORMAT_1, assert_weights, export
from tests.checkpoint.test_other_jobs import once_before
from tests.test_runner import Regression, fitted, settings


@pytest.fixture
def root():
    return Url(f"memory://{secrets.token_hex(4)}/run")


def save(world, root, step, number=None, keep=None):
    states.save(world, root.text, step, keep, it=Holder(numbered(number or step)))


def loaded(world, root, step=None):
    """The step, the number in the state, and the warnings."""
    found, said = states.load(world, root.text, step, it=(holder := Holder()))
    assert_same(holder.state, numbered(holder.state["step"]))
    return found, holder.state["step"], said


def held(root):
    """Each folder that has files, without its random ending."""
    return sorted(one.name.rpartition("-")[0] for one in root.glob("step-*") if one.sizes())


def file_of(root, step, name):
    (found,) = root.glob(f"step-{step:08}*/{name}")
    return found


def flip(url, at):
    contents = bytearray(url.read_bytes())
    contents[at] ^= 1
    url.write_bytes(bytes(contents))


def upload(folder, root):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        (root / str(path.relative_to(folder))).write_bytes(path.read_bytes())


def download(root, folder):
    for name in root.sizes():
        folder.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes((root / name).read_bytes())
    return folder


def test_a_run_resumes_from_a_url(alone, root):
    assert states.load(alone, root.text) == (None, [])
    state, other = training_state(alone, 1, updates=2), training_state(alone, 2)
    states.save(alone, f"{root}/", 7, **state)
    assert states.load(alone, root.text, **other) == (7, [])
    assert_same(whole(other), whole(state))


def test_a_step_is_replaced_under_a_new_name_and_keep_prunes(alone, root):
    (root / "notes.txt").write_bytes(b"mine")
    for step, number in ((1, 1), (2, 2), (3, 3), (3, 4)):
        save(alone, root, step, number, keep=2)
    assert held(root) == ["step-00000002.1", "step-00000003.2"]
    assert loaded(alone, root) == (3, 4, [])
    assert loaded(alone, root, 2) == (2, 2, [])
    assert (root / "notes.txt").read_bytes() == b"mine"


def test_without_its_manifest_a_save_is_absent(alone, root):
    save(alone, root, 1), save(alone, root, 2)
    file_of(root, 2, "manifest.json").unlink()
    assert loaded(alone, root) == (
        1,
        1,
        ["A save of step 2 was begun but not finished. Loading step 1."],
    )
    save(alone, root, 3)
    assert held(root) == ["step-00000001.1", "step-00000003.1"]


DAMAGE = {
    "header": ("tensors-00000.safetensors", lambda url: flip(url, 20)),
    "middle block": ("tensors-00000.safetensors", lambda url: flip(url, BLOCK_BYTES + 5)),
    "last byte": ("tensors-00000.safetensors", lambda url: flip(url, -1)),
    "short": ("tensors-00000.safetensors", lambda url: url.write_bytes(url.read_bytes()[:-1])),
    "missing": ("tensors-00000.safetensors", Url.unlink),
    "state": ("state.json", lambda url: flip(url, 30)),
    "process": ("process-00000.json", lambda url: flip(url, -10)),
    "manifest": ("manifest.json", lambda url: flip(url, 30)),
    "empty manifest": ("manifest.json", lambda url: url.write_bytes(b"")),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_gives_the_older_checkpoint_and_does_not_count_as_kept(alone, root, kind):
    name, damage = DAMAGE[kind]
    save(alone, root, 1), save(alone, root, 2)
    damage(file_of(root, 2, name))
    checkpoints = Checkpoints(alone, root.text, {"it": (holder := Holder())}, keep=2)
    with pytest.warns(UserWarning, match=f"Step 2 is damaged: .*{name}.* Loading step 1"):
        assert checkpoints.load() == 1
    assert_same(holder.state, numbered(1))
    checkpoints.save(3)
    checkpoints.wait()
    assert held(root) == [f"step-0000000{step}.1" for step in (1, 2, 3)]


def test_weights_that_were_half_overwritten_are_not_a_value_error(alone, root):
    states.save(alone, root.text, 1, model=nn.Linear(1000, 500))
    flip(file_of(root, 1, "tensors-00000.safetensors"), 4 * BLOCK_BYTES)
    with pytest.raises(RuntimeError, match=r"(?s)Every checkpoint.*damaged.*do not train on"):
        states.load(alone, root.text, model=nn.Linear(1000, 500))


def test_a_load_chooses_again_when_its_checkpoint_is_pruned(alone, root, monkeypatch):
    save(alone, root, 1)
    holder = Holder()
    once_before(monkeypatch, holder, "state_dict", lambda: save(alone, root, 2, keep=1))
    assert states.load(alone, root.text, it=holder) == (2, [])
    assert_same(holder.state, numbered(2))


def test_a_file_that_did_not_arrive_fails_the_save_and_prunes_nothing(alone, root, monkeypatch):
    def elsewhere(path, tensors):
        return write(root.parent / "another-store", tensors)

    save(alone, root, 1)
    write = writing.write_tensors
    monkeypatch.setattr(writing, "write_tensors", elsewhere)
    with pytest.raises(OSError, match=r"Step 2 was not saved.*the same store"):
        save(alone, root, 2, keep=1)
    assert loaded(alone, root)[:2] == (1, 1)


def test_only_the_first_of_two_writers_creates_an_object(root):
    (root / "one").create(b"first")
    (root / "one").create(b"first")  # As a retry whose first answer was lost.
    with pytest.raises(FileExistsError):
        (root / "one").create(b"second")
    assert (root / "one").read_bytes() == b"first"


def another_job(root):
    """Its lease is not among those that this process would use again."""
    theirs = lease.Lease(root, lease.sighting(root).number + 1, NO_FENCE)
    lease._held.discard(theirs)
    return theirs


def test_a_second_job_is_refused_until_the_first_has_ended(alone, root, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_BEATS_TO_MISS", 300)
    theirs = another_job(root)
    with pytest.raises(RuntimeError, match=r"Another job \(process \d+ on .*\) is saving"):
        save(alone, root, 1)
    theirs._release()
    save(alone, root, 1)
    assert loaded(alone, root) == (1, 1, [])


def test_a_killed_jobs_lease_runs_out_while_the_next_one_trains(alone, root, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    (root / ".paceline.lease/00000004").write_bytes(b"process 1 on gone\n")
    checkpoints = Checkpoints(alone, root.text, {})
    time.sleep(0.15)
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: pytest.fail("It waited again."))
        checkpoints.save(1)
        checkpoints.wait()
    assert list((root / ".paceline.lease").sizes()) == ["00000005"]
    del checkpoints
    gc.collect()
    assert (root / ".paceline.lease/00000005").read_bytes() == b"released\n"


@pytest.mark.parametrize("moment", ["uploading", "committing"])
def test_a_job_that_was_taken_for_dead_commits_nothing(alone, root, monkeypatch, moment):
    checkpoints, others = Checkpoints(alone, root.text, {"it": Holder(numbered(1))}, keep=1), []
    checkpoints.save(1)
    checkpoints.wait()
    place = {"uploading": (writing, "write_tensors"), "committing": (Url, "create")}[moment]
    once_before(monkeypatch, *place, lambda: others.append(another_job(root)))
    checkpoints.save(2)
    with pytest.raises(RuntimeError, match=r"Step 2 was not saved.*taken over"):
        checkpoints.wait()
    assert loaded(alone, root)[0] == 1


def test_checkpoints_can_be_copied_from_a_folder_and_back(alone, root, tmp_path):
    states.save(alone, tmp_path / "a", 1, it=Holder(numbered(1)))
    states.save(alone, tmp_path / "a", 2, it=Holder(numbered(2)))
    upload(tmp_path / "a", root)
    assert loaded(alone, root) == (2, 2, [])
    flip(file_of(root, 2, "tensors-00000.safetensors"), -1)
    assert loaded(alone, root)[0] == 1
    save(alone, root, 2, 5)
    name = file_of(root, 2, "state.json").parent.name
    download(root / name, tmp_path / "b" / name)
    holder = Holder()
    assert states.load(alone, tmp_path / "b", it=holder) == (2, [])
    assert_same(holder.state, numbered(5))
    states.save(alone, tmp_path / "b", 2, it=holder)
    assert states.visible(tmp_path / "b") == ["step-00000002"]


def test_the_first_releases_checkpoint_exports_from_a_store(root, tmp_path):
    upload(FORMAT_1, root)
    assert (export(root, tmp_path / "a"), export(FORMAT_1, tmp_path / "b")) == (0, 0)
    assert len({(tmp_path / one / "model.safetensors").read_bytes() for one in "ab"}) == 1


def test_export_and_load_weights_take_urls(alone, root, capsys):
    state, out = training_state(alone, 1, updates=1), root.parent / "out"
    states.save(alone, root.text, 3, **state)
    weights = whole(state)["model"]

    def assert_loads(url):
        engine = Engine(alone, Tied().double())
        engine.load_weights(url.text)
        assert_weights(engine.weights(), weights)

    assert export(root / "step-00000003", out) == 0
    assert_weights(load((out / "model.safetensors").read_bytes()), weights)
    assert export(root, out) == 1
    assert "Pass --overwrite" in capsys.readouterr().err
    assert export(root, out, "--overwrite", "--max-shard-size=100") == 0
    index = json.loads((out / "model.safetensors.index.json").read_bytes())
    assert set(out.sizes()) == {"model.safetensors.index.json", *index["weight_map"].values()}
    assert export(root, root.parent / "torch", "--format=dcp") == 0
    for url in (root, root / "step-00000003", out, root.parent / "torch"):
        assert_loads(url)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file[:-1],
        lambda file: file[:5],
        lambda file: b"",
        lambda file: file[:8] + b"[" + file[9:],
    ],
)
def test_a_weight_file_that_is_not_whole_is_refused(alone, root, spoil):
    (url := root / "model.safetensors").write_bytes(spoil(serialized({"weight": torch.ones(2, 2)})))
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        Engine(alone, nn.Linear(2, 2, bias=False)).load_weights(url.text)


def test_a_runner_keeps_its_checkpoints_at_a_url(alone, root, tmp_path):
    *_, expected = fitted(alone, Regression, settings(tmp_path / "plain", epochs=2))
    for epochs in (1, 2):  # Each on a new machine, with an empty disk.
        chosen = settings(tmp_path / str(epochs), epochs=epochs, checkpoints_url=root.text)
        *_, weights = fitted(alone, Regression, chosen)
    assert_weights(weights, expected)
    assert len((tmp_path / "2/log.jsonl").read_text().splitlines()) == 3
    assert held(root / "checkpoints") == ["step-00000002.1", "step-00000005.1"]
    with pytest.raises(ValueError, match="as checkpoints_url"):
        settings(root.text)
    with pytest.raises(ValueError, match="checkpoints_url=''"):
        settings(tmp_path, checkpoints_url="")


def test_a_file_url_is_a_folder(alone, tmp_path):
    states.save(alone, f"file://{tmp_path}", 1)
    assert states.visible(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" s3://bucket/run", "white space"),
        ("s3://bucket/run\r", "white space"),
        ("s3:/bucket/run", "lost a slash"),
        ("s3://", "names no place"),
        ("s4://bucket/run", "does not know"),
        ("simplecache::s3://bucket/run", "a cache would hide"),
    ],
)
def test_a_mistyped_url_is_not_taken_for_another_place(text, words):
    with pytest.raises(ValueError, match=words):
        urls.location_of(text)


def test_a_password_stays_out_of_messages():
    assert str(urls.location_of("sftp://me:secret@host/run") / "a") == "sftp://me:***@host/run/a"
