"""`paceline plan`, as users type it."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.launching.commands import finished, write

ROOT = Path(__file__).parents[3]
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
SCRIPT = """
import sys, torch, paceline
from torch import nn

world = paceline.init(backend="nccl", device="cuda")
paceline.seed(world, 0)
grid = world.grid(pipeline=2 if "stages" in sys.argv else 1)
blocks = [nn.Sequential(nn.Linear(4096, 4096, bias=False), nn.ReLU()) for _ in range(64)]
model = nn.Sequential(*blocks)
strategy = paceline.FSDP() if "fsdp" in sys.argv else paceline.DDP()
optimizer = torch.optim.AdamW(model.parameters())
engine = paceline.Engine(world=grid, model=model, optimizer=optimizer, strategy=strategy)
data = [torch.randn(2, 4096)] * 40
steps = paceline.Steps(grid.data, data, batches_per_step=2 * grid.data.size)
checkpoints = paceline.Checkpoints(world, "run", {"engine": engine, "steps": steps})
checkpoints.load()
with paceline.tracking.Tracker(world, paceline.tracking.JSONL("log.jsonl")) as tracker:
    for step in [] if "idle" in sys.argv else steps:
        result = engine.backward(lambda batch: model(batch).square().mean(), step)
        engine.step()
        tracker.log({"loss": 1 / result.loss.item()}, step.index)
        checkpoints.save(step.index)
        if "saves" in sys.argv:
            torch.save(engine.weights(), "weights.pt")
        assert "fails" not in sys.argv, "its own fault"
"""
WEIGHTS = 64 * 4096**2 * 4


def plan(folder, *words, status=0):
    return finished(sys.executable, "-m", "paceline", "plan", *words, folder=folder, status=status)


def row(text, name):
    found = re.findall(r"([\d.]+) (\w?B)", re.search(rf"^ *{name} .*", text, re.M)[0])
    return [float(number) * UNITS[unit] for number, unit in found]


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SCRIPT)


def test_replicas_hold_everything_and_no_file_is_touched(tmp_path, script):
    text = plan(tmp_path, "-n", "8", script, "saves")
    assert row(text, "weights") == [pytest.approx(WEIGHTS, rel=0.01)]
    assert row(text, "optimizer state") == [pytest.approx(2 * WEIGHTS, rel=0.01)]
    assert row(text, "data axis") == [pytest.approx(2 * 7 / 8 * WEIGHTS, rel=0.01)]
    assert "FSDP() shards them" in text
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_each_stage_has_a_column_and_costly_settings_are_named(tmp_path, script):
    text = plan(tmp_path, "-n", "8", script, "fsdp", "stages")
    assert re.search(r"Processes +0-3 +4-7", text)
    assert row(text, "weights") == [pytest.approx(WEIGHTS / 8, rel=0.01)] * 2
    assert row(text, "pipeline axis") == [pytest.approx(2 * 2 * 4096 * 4, rel=0.01)] * 2
    assert "holds 2.15 GB of unsharded gradient" in text
    assert "2 stages wait for 33% of each step" in text


def test_a_script_without_a_plan_says_why(tmp_path, script):
    assert "its own fault" in plan(tmp_path, "-n", "2", script, "fails", status=1)
    assert "made no update" in plan(tmp_path, "-n", "2", script, "idle", status=1)
    assert "give a number from 1 to" in plan(tmp_path, "-n", "0", script, status=2)


def test_it_is_within_a_tenth_of_a_real_run(tmp_path):
    layout = "--strategy fsdp --expert 2 --model tiny-moe"
    command = (
        sys.executable,
        ROOT / "benchmarks" / "plan.py",
        "--processes",
        "2",
        f"--only={layout}",
    )
    text = finished(*command, folder=tmp_path)
    (found,) = json.loads(re.search(r"^\[\{.*", text, re.M)[0])
    assert found["memory"] == [pytest.approx(1, abs=0.1)]
