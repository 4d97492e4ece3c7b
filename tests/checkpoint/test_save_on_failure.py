"""Marks, refusals and fences. The integration tests kill a rank at each point of a step."""

import os
import signal

import pytest
import torch
from torch import nn

from paceline import Checkpoints, Engine, PerProcess, Steps
from paceline.checkpoint.rescue.marks import MOST_COPIED_BYTES
from paceline.checkpoint.storage import lease, storage_at
from paceline.checkpoint.storage.fence import Fence
from paceline.group import comm_of
from paceline.urls import Url
from tests.checkpoint.losing import LOST_IN, Script, assert_resumes, lose
from tests.checkpoint.states import Holder
from tests.harness import distributed


def loop(world, folder, batches=12, **others):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    engine = Engine(world, model, torch.optim.Adam(model.parameters()))
    steps = Steps(world, [torch.arange(8.0).view(4, 2)] * batches, batches_per_step=2)
    state = {"engine": engine, "steps": steps, **others}
    checkpoints = Checkpoints(world, folder, state, save_on_failure=True)

    def work(step):
        engine.backward(lambda batch: model(batch)[0].sum(), step)
        engine.step()

    return steps, work, checkpoints


def marked(checkpoints):
    return [mark.step for mark in checkpoints._rescuer._marks]


def test_a_lost_rank_costs_the_step_in_progress(tmp_path):
    script = Script(has_metric=True)
    assert f"Process 0 saved step {LOST_IN - 1}" in lose(tmp_path, script, "loss 0", size=2)
    assert_resumes(tmp_path, script, LOST_IN - 1)


@distributed(2)
def test_a_normal_step_makes_no_further_call_and_writes_nothing(world, tmp_path):
    recorder, calls = comm_of(world).recorder, []
    # Both first, since a step's calls depend on how many engines there are.
    loops = {watched: loop(world, tmp_path / str(watched)) for watched in (True, False)}
    for watched, (steps, work, _) in loops.items():
        steps._watcher = steps._watcher if watched else None
        calls.append([])
        for step in steps:
            calls[-1].append(sum((recorder.counts | recorder.collectives.all()).values()))
            work(step)
    with_marks, without = (torch.tensor(one[1:]).diff().tolist() for one in calls)
    assert with_marks == without
    assert not list(tmp_path.glob("*/step-*"))


@distributed(1)
def test_a_mark_copies_only_what_is_small_and_notices_any_change_to_the_rest(world, tmp_path):
    small, large = (torch.zeros(size, device=world.device) for size in (4, MOST_COPIED_BYTES))
    own = Holder({"small": small, "large": large, "list": [1]})
    steps, work, checkpoints = loop(world, tmp_path, own=own)
    for step in steps:
        work(step)
    mark, live = checkpoints._rescuer._marks[-1], checkpoints._objects["engine"].state_dict()
    kept = mark.trees["engine"]
    assert kept["model"]["1.running_mean"].data_ptr() != live["model"]["1.running_mean"].data_ptr()
    small += 1
    own.state["list"].append(2)
    assert (mark.trees["own"]["small"].sum(), mark.trees["own"]["list"]) == (0, [1])
    moment = live["optimizers"][0]["state"]["0.bias"]["exp_avg"]
    for tensor, name in (large, "large"), (live["model"]["0.bias"], "0.bias"), (moment, "exp_avg"):
        assert mark.changed() is None
        was = tensor[1].clone()
        tensor.data[1] = 1.5
        assert name in mark.changed()
        tensor.data[1] = was


@distributed(1)
def test_only_the_end_of_the_loops_body_is_marked(world, tmp_path):
    steps, work, checkpoints = loop(world, tmp_path / "lists")
    for step, _ in zip(*[iter(steps)] * 2, strict=True):  # Each is fetched before its work.
        work(step.batches)
    assert marked(checkpoints) == []

    steps, work, checkpoints = loop(world, tmp_path / "twice")
    for step in (remaining := iter(steps)):
        work(step)
        work(next(remaining))  # The second half of the body, as for a GAN's other model.
        assert all(index % 2 for index in marked(checkpoints))
    assert marked(checkpoints)[-1] == 5

    steps, work, checkpoints = loop(world, tmp_path / "inner")
    remaining, seen = iter(steps), set()
    for _ in range(2):
        for _ in range(2):  # A critic's steps, and then the generator's.
            work(next(remaining))
            seen.update(marked(checkpoints))
        work(next(remaining))
    assert seen - {0} == {2}  # Until the generator's turn, the inner loop looks like the whole.

    other = Steps(world, [0] * 12, batches_per_step=2, seed=1)
    steps, work, checkpoints = loop(world, tmp_path / "second", other=other)
    for _, step in zip(other, steps, strict=True):  # By its end, `other` has given the next.
        work(step)
    assert marked(checkpoints) == [5]

    other = Steps(world, [0] * 12, batches_per_step=2, seed=1)
    steps, work, checkpoints = loop(world, tmp_path / "first", other=other)
    for step, _ in zip(steps, other, strict=True):
        work(step)
    last_two = list(checkpoints._rescuer._marks)[-2:]
    assert [mark.positions["other"] for mark in last_two] == [5, 6]


def test_a_loop_that_can_never_be_saved_is_told_so(alone, tmp_path):
    steps, work, _ = loop(alone, tmp_path, batches=24)
    with pytest.warns(UserWarning, match="could not have been saved, since no engine worked"):
        for step in list(steps):
            work(step)


@distributed(2)
def test_what_predict_wrote_to_buffers_spoils_a_mark(world, tmp_path):
    steps, work, checkpoints = loop(world, tmp_path)
    engine = checkpoints._objects["engine"]
    model = engine._model()
    for step in steps:
        work(step)
        run = (lambda batch: model.train()(batch)) if step.index == 5 else model
        next(engine.predict(run, [torch.randn(4, 2)] * 4))
    assert [mark.flaw is None for mark in checkpoints._rescuer._marks][-2:] == [True, False]


def test_what_cannot_work_is_refused_on_one_process_too(alone, tmp_path):
    steps, work, checkpoints = loop(alone, tmp_path / "run")
    with pytest.raises(TypeError, match="save_on_failure=1: give True or False"):
        Checkpoints(alone, tmp_path, {}, save_on_failure=1)
    with pytest.raises(ValueError, match=r"needs an Engine and its Steps.*\['steps'\]"):
        Checkpoints(alone, tmp_path, {"steps": steps}, save_on_failure=True)
    with pytest.raises(ValueError, match=r"saved on failure to .*run already"):
        Checkpoints(alone, tmp_path / "other", checkpoints._objects, save_on_failure=True)
    with pytest.raises(RuntimeError, match="serves save_on_failure=True"):
        Checkpoints(alone, tmp_path, {}).mark(0)
    with pytest.raises(ValueError, match="step=0, but the loop is at step 2"):
        for step in steps:
            work(step)
            checkpoints.save(step.epoch)
    checkpoints.wait()
    steps, work, _ = loop(alone, tmp_path / "odd", odd=Holder(PerProcess(object())))
    with pytest.raises(TypeError, match="cannot store"):
        for step in steps:
            work(step)
    assert step.index == 0


@distributed(2)
def test_a_part_of_the_job_is_refused(world, tmp_path):
    with pytest.raises(ValueError, match="has 1 of the job's 2 processes"):
        loop(world.alone, tmp_path)


def writer(folder, *fence):
    storage = storage_at(folder)
    storage.fence = Fence(*fence)
    return storage


def test_a_later_writer_of_the_job_takes_a_frozen_ones_lock_and_its_save(tmp_path):
    status = 1
    if not (frozen := os.fork()):
        try:
            (storage := writer(tmp_path, "job", 3, 1)).claim()
            name = storage.begin(7)
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(OSError):
                storage.publish(name, 7, {}, b"")
            with pytest.raises(RuntimeError, match="Another job"):
                storage.claim()
            status = 0
        finally:
            os._exit(status)
    os.waitpid(frozen, os.WUNTRACED)
    try:
        for fence in ("other", 9), ("", 9), ("job", 3, 1), ("job", 3), ("job", 2, 1):
            with pytest.raises(
                RuntimeError, match=rf"Another job \(process {frozen} on [^\n]*\) is"
            ):
                writer(tmp_path, *fence).claim()
        (later := writer(tmp_path, "job", 4)).claim()
    finally:
        os.kill(frozen, signal.SIGCONT)
        status = os.waitpid(frozen, 0)[1]
    assert status == 0
    assert later.saved_steps() == {}


def test_a_later_writer_of_the_job_takes_a_lease_at_once(monkeypatch, request):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_BEATS_TO_MISS", 10**4)
    folder = Url(f"memory://{request.node.name}/run")
    (earlier := writer(folder, "job", 3)).claim()
    name = earlier.begin(7)
    lease._held.clear()  # As if it were in another process.
    with pytest.raises(RuntimeError, match="Another job"):
        writer(folder, "other", 9).claim()
    (later := writer(folder, "job", 3, 1)).claim()
    with pytest.raises(RuntimeError, match="has taken over"):
        earlier.publish(name, 7, {}, b"")
    assert later.saved_steps() == {}


@pytest.mark.parametrize(
    ("answers", "left"), [([], [1]), ([True], [1]), ([True, True], [1, 2])], ids=str
)
def test_a_dropped_machine_neither_tidies_nor_commits_nor_prunes(alone, tmp_path, answers, left):
    checkpoints = Checkpoints(alone, tmp_path, {}, keep=1)
    checkpoints.save(1), checkpoints.wait()
    others = tmp_path / checkpoints._storage.begin(5)
    given = iter(answers)
    checkpoints._storage.fence = Fence("job", may_write=lambda: next(given, False))
    with pytest.raises(RuntimeError, match="has been dropped from the job"):
        checkpoints.save(2), checkpoints.wait()
    assert sorted(checkpoints._storage.saved_steps()) == left
    assert others.exists() == (not answers)
