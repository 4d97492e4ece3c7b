import ast
import copy
import dataclasses
import functools
import gc
import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline import Runner, metrics
from tests.decoder import EXPERTS, Decoder, ragged_batches, scored
from tests.harness import distributed, run

DATA = torch.randn(23, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def settings(folder, **changes):
    return Runner.Settings(**{"folder": folder, "batches_per_step": 2, "log_every": 1} | changes)


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


class Regression(Runner):
    """Five batches, so three steps to an epoch."""

    def __init__(self, settings, noisy=False, world=None):
        super().__init__(settings, world)
        model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.2 * noisy), nn.Linear(5, 1)).double()
        adam = torch.optim.Adam(model.parameters(), 0.05)
        self.decay = lr_scheduler.ExponentialLR(adam, 0.9)
        self.adam, self.net, self.head, self.criterion = adam, model, model[2], nn.MSELoss()
        self.train_loader = DataLoader(TensorDataset(DATA[:18, :3], DATA[:18, 3:]), 4, noisy)
        self.eval_loader = DataLoader(TensorDataset(DATA[18:, :3], DATA[18:, 3:]), 3)

    def loss(self, batch):
        return self.criterion(self.net(batch[0]), batch[1])


def fitted(world, cls, settings, *arguments):
    runner = cls(settings, *arguments)
    outcome = runner.fit(), runner.stop.reason, runner.engines["net"].weights()
    del runner
    gc.collect()  # Frees the folder for other processes.
    return outcome


@pytest.mark.parametrize(("processes", "kind"), [(1, "ddp"), (2, "fsdp"), (3, "ddp")])
def test_training_and_evaluation_match_a_plain_loop(tmp_path, processes, kind):
    given = {"folder": tmp_path, "batches_per_step": 2, "log_every": 1, "epochs": 2}
    chosen = paceline.config.load(Runner.Settings, given | {"strategy": kind, "clip_norm": 0.5})
    (values, reason, weights), *others = run(processes, fitted, Regression, chosen)

    plain, expected = Regression(chosen), []
    for index, rows in enumerate(DATA[:18].split(8) * 2):
        (loss := plain.loss(rows.split(3, dim=1))).backward()
        norm = nn.utils.clip_grad_norm_(plain.net.parameters(), 0.5)
        line = {"step": index, "loss": loss.item(), "grad_norm": norm.item()}
        plain.adam.step(), plain.decay.step(), plain.adam.zero_grad()
        if index % 3 == 2:
            line["eval/loss"] = plain.loss(DATA[18:].split(3, dim=1)).item()
        expected.append(pytest.approx(line | {"lr": 0.05 * 0.9**index}, abs=1e-6))
    assert log(tmp_path) == expected
    torch.testing.assert_close(weights, dict(plain.net.state_dict()))
    assert (values, reason) == ({"loss": log(tmp_path)[-1]["eval/loss"]}, None)
    assert all(other[0] == values for other in others)
    assert saved(tmp_path / "checkpoints") == [2, 5]
    assert json.loads((tmp_path / "log.hyperparameters.json").read_text())["strategy.kind"] == kind


class Counting(Regression):
    def __init__(self, settings, fault=None):
        super().__init__(settings, noisy=True)
        self.seen, self.fault = metrics.Sum(), fault

    def train_step(self, step):
        if step.index == 4 and self.fault == "crash":
            self._checkpoints.wait()
            raise ZeroDivisionError
        if step.index == 4 and self.fault == "signal" and self.world.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        self.seen.update(sum(len(x) for x, _ in step.batches))
        return super().train_step(step) | metrics.compute(self.world, {"seen": self.seen})


def test_an_interrupted_run_continues_as_the_unbroken_one(tmp_path):
    def crash(world, settings):
        with pytest.raises(ZeroDivisionError):
            Counting(settings, "crash").fit()
        gc.collect()

    whole, broken = (settings(tmp_path / name, epochs=3, best="loss") for name in "ab")
    expected, _ = run(2, fitted, Counting, whole)
    run(2, crash, broken)
    assert (saved(broken.folder / "checkpoints"), len(log(broken.folder))) == ([2], 4)
    assert [each[1] for each in run(2, fitted, Counting, broken, "signal")] == ["SIGTERM"] * 2
    assert saved(broken.folder / "checkpoints") == [2, 4]
    for _ in range(2):  # The second time, there is nothing left to do.
        found, _ = run(2, fitted, Counting, broken)
        assert found[:2] == expected[:2]
        torch.testing.assert_close(found[2], expected[2], atol=0, rtol=0)
        assert log(broken.folder) == log(whole.folder)
    assert log(whole.folder)[-1]["seen"] == 3 * 18
    assert saved(broken.folder / "best") == saved(whole.folder / "best")


@pytest.mark.parametrize(
    ("changes", "logged", "evaluated", "kept"),
    [
        ({}, [2], [2], [2]),
        ({"epochs": 0}, [], [], []),
        ({"epochs": 3, "evaluate_every": 2, "log_every": 4}, [3, 5, 7, 8], [5, 8], [2, 5, 8]),
        ({"max_steps": 5, "unit": "steps", "evaluate_every": 2, "save_every": 3},
         [1, 3, 4], [1, 3, 4], [2, 4]),
    ],
)  # fmt: skip
def test_schedules(tmp_path, changes, logged, evaluated, kept):
    Regression(settings(tmp_path, **{"log_every": 10, "keep": None} | changes)).fit()
    assert [line["step"] for line in log(tmp_path)] == logged
    assert [line["step"] for line in log(tmp_path) if "eval/loss" in line] == evaluated
    assert saved(tmp_path / "checkpoints") == kept


@pytest.mark.parametrize(("best_is", "sign"), [("max", 1), ("min", -1)])
def test_the_best_checkpoint_and_early_stopping(tmp_path, best_is, sign):
    scores, weights = [math.nan, 1, 3, 3, math.nan, 2, 0, 9], []

    class Scripted(Regression):
        def evaluate(self):
            weights.append(copy.deepcopy(self.net.state_dict()))
            return {"score": sign * scores[len(weights) - 1]}

    chosen = settings(tmp_path, epochs=9, unit="steps", best="score", best_is=best_is, patience=3)
    for _ in range(2):  # Started again, it stays stopped.
        runner = Scripted(chosen)
        assert runner.fit() == {"score": sign * 2}
        assert (runner.stop.reason, len(weights)) == ("patience", 6)
    assert runner.load_best() == 2
    torch.testing.assert_close(runner.net.state_dict(), weights[2], atol=0, rtol=0)
    Scripted(dataclasses.replace(chosen, patience=5, max_steps=8)).fit()
    assert saved(tmp_path / "best") == [7]


@distributed(3)  # The third process has no batch to evaluate.
def test_measure_weights_means_samples_and_losses(world, tmp_path):
    class Measured(Regression):
        def __init__(self, settings):
            super().__init__(settings)
            self.teacher = nn.Sequential(nn.Dropout(0.5), nn.PReLU(init=1.0)).double()

        def measure(self, batch):
            y = self.teacher(batch[1])
            positive = paceline.Loss(y[y > 0].mean(), weight=(y > 0).sum())
            return {"mean": y.mean(), "each": y > 0, "positive": positive}

    runner, y = Measured(settings(tmp_path, batches_per_step=3)), DATA[18:, 3]
    expected = {"mean": y.mean(), "each": (y > 0).double().mean(), "positive": y[y > 0].mean()}
    assert runner.fit() == pytest.approx({name: value.item() for name, value in expected.items()})
    assert runner.teacher.training and runner.net.training


def test_several_models_and_nested_schedulers(tmp_path):
    class Two(Regression):
        def __init__(self, settings):
            super().__init__(settings)
            self.other = copy.deepcopy(self.net)
            self.sgd = self.same_sgd = torch.optim.SGD(self.other.parameters(), 0.1)
            self.half = lr_scheduler.ExponentialLR(self.sgd, 0.5)
            self.chain = lr_scheduler.ChainedScheduler([self.half])
            self.plateau = lr_scheduler.ReduceLROnPlateau(self.adam)

        def train_step(self, step):
            self.engines["other"].backward(lambda batch: self.other(batch[0]).mean(), step)
            self.engines["other"].step()
            self.plateau.step(step.index)

    Two(settings(tmp_path)).fit()
    resumed = Two(settings(tmp_path))
    resumed.fit()
    assert resumed.engines.keys() == {"net", "other"}
    assert resumed.sgd.param_groups[0]["lr"] == 0.1 / 8
    assert resumed.plateau.num_bad_epochs == 2
    assert (resumed.other[2].bias - resumed.head.bias).item() == pytest.approx(-0.175)
    with pytest.raises(NotImplementedError, match="Several models have optimizers"):
        Runner.train_step(resumed, None)


def test_a_stream_of_unknown_length(tmp_path):
    runner = Regression(settings(tmp_path))
    runner.train_loader, runner.eval_loader = (batch for batch in list(runner.train_loader)), None
    assert runner.fit() == {}
    assert saved(tmp_path / "checkpoints") == [2]


@pytest.mark.parametrize(
    ("attributes", "changes", "message"),
    [
        ({"train_loader": None}, {}, "Assign self.train_loader"),
        ({"adam": None}, {}, "An optimizer is missing"),
        ({"net": None}, {}, r"adam must train exactly one of the models \['head'\]"),
        ({"more": [nn.Linear(1, 1)]}, {}, "more hides objects with state"),
        ({"scale": nn.Parameter(torch.ones(()))}, {}, "scale is a bare parameter"),
        ({"eval_loader": None}, {"best": "loss"}, "needs evaluation"),
        ({}, {"best": "los"}, r"best='los', but evaluation gives \['loss'\]"),
        ({"eval_loader": [(DATA[:2, :3], DATA[:2, 3:], DATA)]}, {}, r"lengths \[2, 23\]"),
        ({"eval_loader": iter([DATA.split(3, dim=1)])}, {"epochs": 2}, "gave nothing to measure"),
        ({}, {"save_every": 0}, "save_every=0"),
        ({}, {"unit": "epoch"}, "unit='epoch'"),
        ({}, {"patience": 2}, "Set best"),
    ],
)
def test_mistakes_are_explained(tmp_path, attributes, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        runner = Regression(settings(tmp_path, **changes))
        for name, value in attributes.items():
            setattr(runner, name, value)
        runner.fit()


def test_state_assigned_too_late_is_refused(tmp_path):
    runner = Regression(settings(tmp_path))
    runner.fit()
    with pytest.raises(RuntimeError, match="ema has state, but comes too late"):
        runner.ema = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="train_loader has state, but comes too late"):
        runner.train_loader = list(runner.train_loader)
    runner.settings.epochs = 2
    with pytest.raises(RuntimeError, match=r"changed after fit\(\). Build a new Runner"):
        runner.fit()


def test_settings_may_change_until_fit(tmp_path):
    runner = Regression(settings(tmp_path))
    assert runner.count_steps() == 3
    runner.settings.epochs = 2
    runner.fit()
    assert saved(tmp_path / "checkpoints") == [2, 5]


def test_a_generator_attribute_resumes(tmp_path):
    first, second = Regression(settings(tmp_path)), Regression(settings(tmp_path))
    first.noise, second.noise = (torch.Generator().manual_seed(seed) for seed in (1, 2))
    first.fit(), second.fit()
    assert torch.equal(first.noise.get_state(), second.noise.get_state())


def test_resuming_with_another_measure_forgets_the_best_value(tmp_path):
    class Scored(Regression):
        def evaluate(self):
            return {"small": 1, "large": 100}

    Scored(settings(tmp_path, epochs=9, best="small", patience=1)).fit()
    Scored(settings(tmp_path, epochs=9, best="large", patience=1)).fit()
    assert (saved(tmp_path / "best"), saved(tmp_path / "checkpoints")[-1]) == ([8], 11)


@dataclasses.dataclass(kw_only=True)
class Tunable(Runner.Settings):
    batches_per_step: int = 2
    log_every: int = 1
    lr: float = 0.1
    heat: float = 1.0
    sizes: tuple[int, ...] = (1, 2)
    note: str = dataclasses.field(default="", compare=False)


class Tuned(Regression):
    def __init__(self, settings, schedule=None):
        super().__init__(settings)
        self.adam, self.decay = torch.optim.Adam(self.net.parameters(), settings.lr), None
        if schedule == "cosine":
            self.decay = lr_scheduler.CosineAnnealingLR(self.adam, self.count_steps())
        elif schedule == "function":
            length = self.count_steps()
            self.decay = lr_scheduler.LambdaLR(self.adam, lambda step: 1 - step / length)
        self.heat, self.peak, self.rank = settings.heat, settings.lr, self.world.rank
        self.total = self.alias = torch.zeros(2)

    def train_step(self, step):
        values = super().train_step(step)
        self.heat /= 2
        self.total += step.index
        self.last_loss = values["loss"].detach()
        if step.index == 1 and self.decay is None:
            self.adam.param_groups[0]["lr"] /= 2
        return values


def rates(folder):
    return [line["lr"] for line in log(folder)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [0.05 * (1 + math.cos(math.pi * step / 6)) for step in (3, 4, 5)]),
        ("function", [0.1 * (1 - step / 6) for step in (3, 4, 5)]),
        (None, [0.05] * 3),  # What the run has done to its rate stays.
    ],
)
def test_training_for_longer_stretches_the_schedule(tmp_path, schedule, expected):
    for epochs in (1, 2, 2):
        Tuned(Tunable(folder=tmp_path, epochs=epochs), schedule).fit()
    assert rates(tmp_path)[3:] == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_a_changed_setting_takes_effect_once_it_is_named(tmp_path):
    Tuned(Tunable(folder=tmp_path, epochs=1)).fit()
    changes = {"lr": 0.01, "batches_per_step": 5, "heat": 8.0}
    runner = Tuned(Tunable(folder=tmp_path, epochs=3, skip=tuple(changes), **changes))
    runner.fit()
    assert (runner.heat, runner.peak, runner.total.tolist()) == (2, 0.01, [10, 10])
    Tuned(Tunable(folder=tmp_path, epochs=4, note="again", **changes)).fit()
    assert rates(tmp_path) == [0.1, 0.1, 0.05, 0.01, 0.01, 0.01]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 3, "lr": 0.01}, r"lr=0.1, now 0.01. .* set skip=\['lr'\]"),
        ({"epochs": 3, "seed": 1, "skip": ["seed"]}, "seed=0, now 1. A run keeps its seed"),
        ({"epochs": 3, "batches_per_step": 1}, r"batches_per_step=2, now 1. count_steps\(\)"),
        ({"lr": 0.01, "skip": ["lr"]}, "lr=0.1, now 0.01. It has made 6 steps"),
        ({"clip_norm": 1.0}, "clip_norm=None, now 1.0. It has made 6 steps"),
        ({"epochs": 1}, "epochs=2, now 1. It has made 6 steps"),
        ({"skip": ["model.settings"]}, "'model.settings', which is not one of .*'net.settings'"),
    ],
)
def test_a_changed_setting_is_otherwise_refused_and_not_recorded(tmp_path, changes, message):
    Tuned(Tunable(folder=tmp_path, epochs=2), "cosine").fit()
    recorded = (tmp_path / "log.hyperparameters.json").read_text()
    with pytest.raises(ValueError, match=message):
        Tuned(Tunable(folder=tmp_path, **{"epochs": 2} | changes), "cosine").fit()
    assert (tmp_path / "log.hyperparameters.json").read_text() == recorded


def test_a_released_folder_is_compared_by_its_log(tmp_path):
    class Released(Tuned):
        def train_step(self, step):
            self._history.settings, self._history.setups = {}, {}
            return super().train_step(step)

    Released(Tunable(folder=tmp_path)).fit()
    with pytest.raises(ValueError, match=r"lr=0\.1, now 0\.01"):
        Tuned(Tunable(folder=tmp_path, epochs=2, lr=0.01)).fit()
    with pytest.raises(ValueError, match=r"sizes=.*1, 2.*, now \[1, 3\]"):
        Tuned(Tunable(folder=tmp_path, sizes=(1, 3))).fit()
    Tuned(Tunable(folder=tmp_path, epochs=2, lr=0.01, skip=["lr"])).fit()
    assert rates(tmp_path)[3:] == [0.01] * 3


@pytest.mark.filterwarnings("error")
def test_schedulers_that_are_built_from_changed_settings_follow_them(tmp_path):
    class Own(Tuned):
        def __init__(self, settings):
            super().__init__(settings)
            self.decay = lr_scheduler.LambdaLR(self.adam, lambda at: 1 - at / settings.max_steps)
            self.plateau = lr_scheduler.ReduceLROnPlateau(self.adam, factor=settings.heat / 2)

    Own(Tunable(folder=tmp_path, max_steps=2)).fit()
    Own(Tunable(folder=tmp_path, max_steps=4)).fit()
    (runner := Own(Tunable(folder=tmp_path, max_steps=5, heat=0.2, skip=["heat"]))).fit()
    assert (rates(tmp_path)[2:], runner.plateau.factor) == (pytest.approx([0.05, 0.025, 0.02]), 0.1)


def test_a_best_checkpoint_from_before_a_change_loads(tmp_path):
    class Worsening(Tuned):
        def evaluate(self):
            return {"loss": -self.heat}

    (first := Worsening(Tunable(folder=tmp_path, best="loss"))).fit()
    expected = first.engines["net"].weights()
    del first
    changes = {"epochs": 2, "batches_per_step": 5, "skip": ["batches_per_step"]}
    (runner := Worsening(Tunable(folder=tmp_path, best="loss", **changes))).fit()
    assert runner.load_best() == 2
    torch.testing.assert_close(runner.engines["net"].weights(), expected)


def test_a_meta_model_that_no_rule_fills_resumes(tmp_path):
    class Gated(Regression):
        def __init__(self, settings, device):
            super().__init__(settings)
            self.net.gate = nn.Parameter(torch.ones(2, device=device), requires_grad=False)

    Gated(settings(tmp_path), "cpu").fit()
    (runner := Gated(settings(tmp_path, epochs=2), "meta")).fit()
    assert runner.net.gate.tolist() == [1, 1]


def test_a_skip_that_stays_in_the_settings_applies_once(tmp_path):
    for epochs, skip in (1, ()), (2, ("net.optimizer",)), (3, ("net.optimizer",)):
        (runner := Tuned(Tunable(folder=tmp_path, epochs=epochs, skip=skip))).fit()
    assert [state["step"] for state in runner.adam.state.values()] == [6] * 4


def test_numbers_and_tensors_that_the_run_changes_resume(tmp_path):
    def fit(world, epochs):
        (runner := Tuned(Tunable(folder=tmp_path, epochs=epochs))).fit()
        found = runner.heat, runner.alias.tolist(), runner.rank, runner.last_loss.item()
        del runner
        gc.collect()
        return found

    fit(None, 1)
    for _ in range(2):  # The second time, there is nothing left to do.
        found, last = run(2, fit, 2), log(tmp_path)[-1]["loss"]
        assert found == [(1 / 64, [15, 15], rank, pytest.approx(last)) for rank in range(2)]


def test_a_meta_model_with_frozen_weights(tmp_path):
    class Meta(Regression):
        def __init__(self, settings):
            super().__init__(settings)
            with torch.device("meta"):
                self.net = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)).double()
            self.net[0].requires_grad_(False)
            self.adam = torch.optim.Adam(self.net[1].parameters(), 0.05)
            del self.head, self.decay

    expected = fitted(None, Meta, settings(tmp_path / "a", epochs=2))
    part = settings(tmp_path / "b", trainable_only=True)
    fitted(None, Meta, part)
    chosen = dataclasses.replace(part, epochs=2, strategy=paceline.FSDP())
    found, _ = run(2, fitted, Meta, chosen)
    torch.testing.assert_close(found[2], expected[2], atol=1e-10, rtol=0)
    state = json.loads((part.folder / "checkpoints/step-00000005/state.json").read_text())
    assert set(state["state"]["net"]["model"]) == {"1.weight", "1.bias"}


def test_on_a_grid_it_trains_and_resumes_as_on_one_process(tmp_path):
    def on_grid(world, settings):
        return fitted(world, Regression, settings, False, world.grid(tensor=2))

    strategy = paceline.DDP(tensor_plan={"0": "colwise_gather_output"})
    expected = fitted(None, Regression, settings(tmp_path / "a", epochs=2))
    for epochs in 1, 2:
        found, _ = run(2, on_grid, settings(tmp_path / "b", epochs=epochs, strategy=strategy))
    assert log(tmp_path / "b") == [pytest.approx(line) for line in log(tmp_path / "a")]
    torch.testing.assert_close(found[2], expected[2], atol=1e-10, rtol=0)


def test_it_imports_public_names_only():
    files = Path(paceline.runner.__file__).parent.glob("*.py")
    tree = ast.parse("".join(file.read_text() for file in files))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("paceline")]
    assert {node.module for node in ours} == {"paceline"}
    assert {alias.name for node in ours for alias in node.names} <= set(dir(paceline))


class Language(Runner):
    def __init__(self, settings, world=None):
        super().__init__(settings, world)
        self.net = Decoder(2, experts=4).double()
        self.sgd = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
        self.train_loader = self.eval_loader = ragged_batches()[:3]

    def loss(self, batch):
        return paceline.Loss(*scored(self.net, batch))


def test_its_settings_choose_the_axes_and_a_resumed_run_may_change_them(tmp_path):
    def fit(world, **changes):
        runner = Language(settings(tmp_path / str(world is None), **changes))
        return repr(runner.grid), runner.fit()["loss"]

    experts = {"strategy": paceline.FSDP(expert_plan=EXPERTS)}
    for epochs, axis in enumerate(["context", "pipeline", "expert"], 1):
        changes = {f"{axis}_parallel": 2, "epochs": epochs} | (experts if epochs == 3 else {})
        (grid, loss), _ = run(2, functools.partial(fit, **changes))
        assert f"{axis}=2" in grid
    assert loss == pytest.approx(fit(None, epochs=3)[1], abs=1e-10)
    with pytest.raises(ValueError, match=r"context_parallel=2, but the Runner got a Grid\(data=1"):
        Language(settings(tmp_path, context_parallel=2), paceline.init().grid())
