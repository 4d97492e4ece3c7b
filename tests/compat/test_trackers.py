"""Choosing trackers, and what happens when one's library fails or stalls."""

import threading

import pytest
import torch

from paceline import compat
from paceline.compat.trackers import registry
from paceline.compat.trackers.library import LibraryTracker
from tests.harness import distributed


class Lines(compat.GeneralTracker):
    name = "Lines"
    requires_logging_directory = True

    def __init__(self, *arguments, **options):
        self.tracker = [arguments, options]

    def log(self, values, step=None):
        self.tracker.append(values)

    def finish(self):
        self.tracker.append("finished")


@distributed(1)
def test_a_registered_class_is_started_by_its_name(world, tmp_path):
    compat.register_tracker_class(Lines)
    try:
        with pytest.warns(UserWarning, match="is now Other, not Lines"):
            compat.register_tracker_class(type("Other", (Lines,), {}))
        with pytest.raises(ValueError, match="needs a folder"):
            compat.Accelerator(log_with="Lines")
        accelerator = compat.Accelerator(log_with=["Lines", "Lines"], project_dir=tmp_path)
        for project in ("first", "second"):
            accelerator.init_trackers(project, init_kwargs={"Lines": {"bold": True}})
            for _ in range(2):  # The second time, it has ended.
                accelerator.log({"loss": 1})
                accelerator.end_training()
            lines = [(project, str(tmp_path)), {"bold": True}, {"loss": 1}, "finished"]
            assert [tracker.tracker for tracker in accelerator.trackers] == [lines]
    finally:
        del compat.LOGGER_TYPE_TO_CLASS["Lines"]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (dict, "Subclass GeneralTracker"),
        (type("Unnamed", (compat.GeneralTracker,), {}), "name is None"),
        (type("All", (Lines,), {"name": "all"}), "other than 'all'"),
        (type("Vague", (compat.GeneralTracker,), {"name": "vague"}), "requires_logging_directory"),
    ],
)
def test_an_incomplete_class_is_not_registered(kind, words):
    before = dict(compat.LOGGER_TYPE_TO_CLASS)
    with pytest.raises(ValueError, match=words):
        compat.register_tracker_class(kind)
    assert before == compat.LOGGER_TYPE_TO_CLASS


def test_only_installed_trackers_are_chosen(monkeypatch):
    monkeypatch.setattr(registry, "has_package", {"tensorboard", "dvclive"}.__contains__)
    assert compat.get_available_trackers() == ["tensorboard", "dvclive"]
    assert compat.filter_trackers(["DVCLive", "all"], "folder") == ["dvclive", "tensorboard"]
    assert compat.filter_trackers("all") == [compat.LoggerType.DVCLIVE]
    with pytest.warns(UserWarning, match="pip install comet_ml"):
        assert compat.filter_trackers(["comet_ml", "dvclive"]) == ["dvclive"]


def test_mlflows_tags_must_be_a_dict():
    with pytest.raises(ValueError, match="Give a dict, or one in JSON"):
        compat.MLflowTracker(tags="team=a")


class Stalling(LibraryTracker):
    name = "json"  # Any module will do.

    def _begin(self):
        self.may_go_on = threading.Event()
        return []

    def _write(self, values, step, options):
        assert self.may_go_on.wait(30)
        self._run.append(1 / values["loss"])

    def _end(self):
        self._run.append("ended")


@distributed(1)
def test_a_library_that_stalls_or_fails_holds_nothing_up(world):
    accelerator = compat.Accelerator(log_with=(tracker := Stalling("run")))
    accelerator.init_trackers("run")
    loss = torch.zeros(())
    for value in (1, 0, 2):
        accelerator.log({"loss": loss.fill_(value)})
    assert tracker.tracker == []
    tracker.may_go_on.set()
    with pytest.warns(UserWarning, match="Stalling.log failed with ZeroDivisionError"):
        accelerator.end_training()
    assert tracker.tracker == [1.0, 0.5, "ended"]
