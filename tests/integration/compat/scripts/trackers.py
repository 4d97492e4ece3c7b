"""Log to one tracker in the current folder, and print what its own files then hold.

Start it through test_trackers.py, which turns the libraries' telemetry off.
"""

import csv
import gc
import json
import os
import random
import sys
import warnings
import zipfile
from pathlib import Path

NAME, *FLAGS = sys.argv[1:]
attempts = []


def stay_offline(event, arguments):
    """No tracker has a reason to look a host up, or to connect to one."""
    connects = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if connects or event == "socket.getaddrinfo":
        attempts.append(f"{event} {arguments}")
        raise OSError("This test is offline.")


sys.addaudithook(stay_offline)
IS_SERVED = "--accelerate" not in FLAGS
if IS_SERVED:
    import paceline.compat

    paceline.compat.install()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from accelerate import Accelerator  # noqa: E402

HERE = Path.cwd()
PIXELS = np.eye(8, dtype=np.uint8) * 255


def train(options, more=lambda tracker: None):
    """Returns the library's own run."""
    accelerator = Accelerator(log_with=NAME, project_dir=HERE, cpu=True)
    accelerator.init_trackers("project", {"lr": 0.5}, {NAME: options})
    run = accelerator.get_tracker(NAME, unwrap=True)
    loss, state = torch.zeros(()), random.getstate()
    for step in (1, 3):
        accelerator.log({"loss": loss.fill_(step / 4) if IS_SERVED else step / 4}, step=step)
    if IS_SERVED:
        assert random.getstate() == state
        # Neither of these may stop the run, or cost it what follows.
        accelerator.log({"loss": 9.0}, step=4, log_kwargs={NAME: {"no_such_option": 1}})
        accelerator.log({"odd": object(), "note": "text"}, step=4)
    accelerator.log({"loss": 2.0}, step=5)
    more(accelerator.get_tracker(NAME))
    accelerator.end_training()
    return run


def aim():
    import aim
    from aim.storage.context import Context

    train(
        {"system_tracking_interval": None},
        lambda tracker: tracker.log_images({"eye": (PIXELS, "caption")}, step=5),
    )
    gc.collect()  # Aim keeps a run's lock for as long as the object lives.
    repo = aim.Repo(str(HERE))
    [run_hash] = repo.list_all_runs()
    run = aim.Run(run_hash, repo=repo, system_tracking_interval=None)
    steps, (values, *_) = run.get_metric("loss", Context({})).data.items_list()
    image = run.get_image_sequence("eye", Context({})).values.last_value()
    assert (run.name, image.caption) == ("project", "caption")
    return sorted(zip(steps, values, strict=True)), run["hparams"]["lr"]


def clearml():
    def more(tracker):
        tracker.log({"eval_score": 7}, step=5)
        tracker.log({"best": 8})
        tracker.log_images({"eye": PIXELS}, step=5)
        tracker.log_table("table", columns=["a"], data=[[1], [2]])

    # Detecting the repository is also what starts ClearML's check for updates.
    quiet = {"auto_connect_frameworks": {"detect_repository": False}}
    train(quiet | {"auto_resource_monitoring": False, "auto_connect_streams": False}, more)
    [path] = HERE.rglob("metrics.jsonl")
    events = [event for line in path.read_text().splitlines() for event in json.loads(line)]
    plots = {(event["metric"], event["variant"]) for event in events}
    assert plots >= {("score", "eval"), ("Summary", "best"), ("eye", "train"), ("table", "train")}
    settings = json.loads(path.with_name("task.json").read_text())["configuration"]["General"]
    losses = [(event["iter"], event["value"]) for event in events if event["metric"] == "loss"]
    return losses, float(settings["value"].removeprefix("lr = "))


def comet_ml():
    import comet_ml

    quiet = comet_ml.ExperimentConfig(offline_directory=str(HERE), log_env_details=False)
    train({"online": False, "experiment_config": quiet})
    [path] = HERE.glob("*.zip")
    lines = zipfile.ZipFile(path).read("messages.json").splitlines()
    messages = [json.loads(line)["payload"] for line in lines]
    metrics = [one["metric"] for one in messages if "metric" in one]
    settings = [one["param"] for one in messages if "param" in one]
    [lr] = [one["paramValue"] for one in settings if one["paramName"] == "lr"]
    return [(one["step"], one["metricValue"]) for one in metrics if one["metricName"] == "loss"], lr


def dvclive():
    train({"dir": "live", "save_dvc_exp": False, "dvcyaml": None})
    with open("live/plots/metrics/loss.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    lr = float(Path("live/params.yaml").read_text().removeprefix("lr: "))
    return [(int(row["step"]), float(row["loss"])) for row in rows], lr


def swanlab():
    import yaml
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    train({"mode": "offline"}, lambda tracker: tracker.log_images({"eye": [PIXELS]}, step=5))
    [path] = HERE.rglob("*.swanlab")
    (reader := DataStoreReader()).open(str(path))
    scalars = [Record.FromString(data).scalar for data in reader]
    assert len(list(path.parent.rglob("*.png"))) == 1
    settings = yaml.safe_load((path.parent / "files/config.yaml").read_text())
    losses = [(one.step, one.value.number) for one in scalars if one.key == "loss"]
    return losses, settings["lr"]["value"]


def trackio():
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    def more(tracker):
        trackio.log({"direct": 1}, step=6)  # The script's own calls find the run.
        tracker.log({"spread": trackio.Histogram([1, 2, 2])}, step=6)

    run = train({"auto_log_cpu": False, "auto_log_gpu": False}, more)
    rows = SQLiteStorage.get_logs("project", run.name)
    assert {name for row in rows for name in row} >= {"direct", "spread"}
    lr = SQLiteStorage.get_run_config("project", run.name)["lr"]
    return [(row["step"], row["loss"]) for row in rows if "loss" in row], lr


def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train({}, lambda tracker: tracker.log({"timed": 1.0}, step=6, walltime=12.0))
    events = EventAccumulator("project").Reload()
    assert [event.wall_time for event in events.Scalars("timed")] == [12.0]
    return [(event.step, event.value) for event in events.Scalars("loss")], None


def mlflow():
    import mlflow

    def track(**options):
        accelerator = Accelerator(log_with="mlflow", cpu=True)
        accelerator.init_trackers("project", {"long": "x" * 6001}, {"mlflow": options})
        accelerator.log({"score": 1.0}, step=0, log_kwargs={"mlflow": {"synchronous": True}})
        run_id = mlflow.active_run().info.run_id
        accelerator.end_training()
        return mlflow.get_run(run_id)

    first = train({"logging_dir": str(HERE / "files"), "tags": '{"a": "1"}', "run_name": "first"})
    first_id, client = first.info.run_id, mlflow.MlflowClient()
    assert str(HERE / "files") in first.info.artifact_uri

    again = track(run_id=first_id, tags={"b": "2"}, description="again")
    assert (again.info.run_id, again.info.run_name) == (first_id, "first")
    assert [again.data.tags[name] for name in ("a", "b", "mlflow.note.content")] == [*"12", "again"]
    assert (again.info.status, again.data.metrics["score"]) == ("FINISHED", 1.0)
    assert "long" not in again.data.params

    with mlflow.start_run() as parent:
        child = track(nested_run=True)
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert mlflow.active_run().info.run_id == parent.info.run_id

    os.environ.update(MLFLOW_EXPERIMENT_NAME="other", MLFLOW_TAGS='{"c": "3"}')
    other = track(tags={"c": "lost"})
    assert client.get_experiment(other.info.experiment_id).name == "other"
    assert other.data.tags["c"] == "3"
    losses = [(one.step, one.value) for one in client.get_metric_history(first_id, "loss")]
    return losses, float(again.data.params["lr"])


with warnings.catch_warnings(record=True, action="always") as seen:
    losses, lr = globals()[NAME]()
said = [str(one.message) for one in seen]
result = {"losses": losses, "lr": lr, "warnings": said, "attempts": attempts}
Path("result.json").write_text(json.dumps(result))
