"""Paceline's own strategies and Runner, which config knows nothing about."""

import dataclasses
import json
from typing import get_args

import pytest

import paceline
from paceline import config
from paceline.model.precision import Precision

REQUIRED = {"DeepSpeed": {"config": {"zero_optimization": {"stage": 2}}}}
FLAGS = ["--folder", "runs", "--batches_per_step", "2"]


@pytest.mark.parametrize("cls", get_args(paceline.Strategy))
def test_every_setting_of_every_strategy_is_a_flag_and_a_key(cls, tmp_path):
    strategy = cls(**REQUIRED.get(cls.__name__, {}))
    if hasattr(strategy, "sync_each_batch"):
        strategy = dataclasses.replace(strategy, sync_each_batch=True)
    settings = paceline.Runner.Settings(folder="runs", batches_per_step=2, strategy=strategy)
    written = config.to_dict(settings)["strategy"]
    assert written.keys() == {"kind", *(field.name for field in dataclasses.fields(cls))}

    flags = [*FLAGS]
    for name, value in written.items():
        flags += [f"--strategy.{name}", value if isinstance(value, str) else json.dumps(value)]
    assert config.parse(paceline.Runner.Settings, flags) == settings
    for extension in "yaml", "json", "toml":
        config.save(settings, path := tmp_path / f"a.{extension}")
        assert config.load(paceline.Runner.Settings, path) == settings


@pytest.mark.parametrize("precision", get_args(Precision))
def test_the_runner_takes_every_precision(precision):
    found = config.parse(paceline.Runner.Settings, [*FLAGS, "--precision", precision])
    assert found.precision == precision
