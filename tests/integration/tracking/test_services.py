"""W&B offline and MLflow on local files, read back through their own formats."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import paceline
from paceline.tracking import Histogram, Image, MLflow, Table, Tracker, WandB
from tests.harness import run

TEXT = "<b>1.0</b>\n=é"


def log_everything(tracker):
    tracker.log_hyperparameters({"optim": {"lr": 0.5}, "name": "a"})
    for step in range(4):
        tracker.log({"loss": torch.tensor(step / 4)}, step)
    tracker.log({"val": {"acc@1": 1}, "text": TEXT, "x": Image(torch.ones(3, 2, 5))}, 3)
    tracker.log({"table": Table({"a": [TEXT, 2]}), "spread": Histogram([0, 1, 1, 4], 2)}, 3)


def log_resumed(tracker):
    tracker.log_hyperparameters({"optim": {"lr": 0.25}, "name": "a"})
    with pytest.warns(UserWarning, match="steps 2 to 3 are not written again") as seen:
        for step in range(2, 6):
            tracker.log({"loss": step / 4}, step)
    assert [each.filename for each in seen] == [__file__]


def wandb_records(folder):
    """A small run's log is one block of LevelDB's format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    data, start = path.read_bytes(), 7
    while start < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, start)
        assert kind == 1  # A whole record.
        yield Record.FromString(data[start + 7 : (start := start + 7 + length)])


def wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_offline_on_two_processes(tmp_path):
    def track(world, log):
        for name in "CACHE", "CONFIG", "DATA":
            os.environ[f"WANDB_{name}_DIR"] = str(tmp_path / "home")
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        quiet = {"console": "off", "x_disable_stats": True, "x_disable_meta": True}
        sink = WandB(project="tests", id="one", dir=tmp_path, mode="offline", settings=quiet)
        with Tracker(world, sink) as tracker:
            log(tracker)
        if world.is_main:
            import wandb

            wandb.teardown()

    def history(folder):
        records = [each for each in wandb_records(folder) if each.HasField("history")]
        return [wandb_items(each.history.item) for each in records]

    run(2, track, log_everything, fresh=True)
    (first,) = tmp_path.glob("wandb/offline-run-*")
    rows = history(first)
    assert [(row["_step"], row["loss"]) for row in rows] == [(step, step / 4) for step in range(4)]
    assert (rows[3]["val/acc@1"], rows[3]["text"]) == (1, TEXT)
    picture = PIL.Image.open(first / "files" / rows[3]["x.path"])
    assert np.array_equal(picture, np.full((2, 5, 3), 255))
    table = json.loads((first / "files" / rows[3]["table.path"]).read_text("utf-8"))
    assert table == {"columns": ["a"], "data": [[TEXT], [2]]}
    assert (rows[3]["spread.values"], rows[3]["spread.bins"]) == ([3, 1], [0, 2, 4])
    settings = wandb_items(item for each in wandb_records(first) for item in each.config.update)
    assert settings.items() >= {"optim.lr": 0.5, "name": "a"}.items()

    run(1, track, log_resumed, fresh=True)
    (second,) = set(tmp_path.glob("wandb/offline-run-*-one")) - {first}
    assert [row["_step"] for row in history(second)] == [4, 5]


def test_mlflow_on_local_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def sink(run_id="it's one"):
        return MLflow("tests", id=run_id, tracking_uri=tmp_path / "store", tags={"team": "a"})

    with pytest.raises(ZeroDivisionError), Tracker(paceline.init(), first := sink()) as tracker:
        log_everything(tracker)
        raise ZeroDivisionError
    client = first.client
    assert client.get_run(first.run_id).info.status == "FAILED"
    with Tracker(paceline.init(), sink()) as tracker:
        log_resumed(tracker)

    experiment = client.get_experiment_by_name("tests").experiment_id
    (found,) = client.search_runs([experiment])
    assert (found.info.status, found.info.run_name) == ("FINISHED", "it's one")
    assert found.data.params == {"optim.lr": "0.5", "name": "a"}
    assert found.data.tags.items() >= {"changed.optim.lr": "0.25", "team": "a"}.items()
    assert found.data.metrics == {"loss": 1.25, "val/acc_1": 1}
    losses = client.get_metric_history(first.run_id, "loss")
    assert [(each.step, each.value) for each in losses] == [(step, step / 4) for step in range(6)]
    files = Path(client.download_artifacts(first.run_id, "", str(tmp_path)))
    assert (files / "text" / "3.txt").read_text(encoding="utf-8") == TEXT
    assert json.loads((files / "table" / "3.json").read_bytes())["data"] == [[TEXT], [2]]
    assert json.loads((files / "spread" / "3.json").read_bytes())["counts"] == [3, 1]
    assert np.array_equal(PIL.Image.open(files / "x" / "3.png"), np.full((2, 5, 3), 255))

    with Tracker(paceline.init(), sink("another")) as tracker:
        tracker.log(dict.fromkeys(("../a", "/b/", "c//d", "é: (e)"), 1), 0)
    newest, _ = client.search_runs([experiment])
    assert newest.data.metrics.keys() == {"_./a", "_/b/_", "c/_/d", "é_ _e_"}
