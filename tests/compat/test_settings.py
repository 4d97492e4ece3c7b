import json
import logging
import pickle

import pytest
import torch

from paceline import compat
from paceline.compat import Accelerator, AcceleratorState, PartialState
from tests.harness import distributed


@distributed(1)
def test_settings_that_cannot_take_effect_raise_at_once(world):
    both = {"fsdp_plugin": compat.FullyShardedDataParallelPlugin()}
    both["deepspeed_plugin"] = compat.DeepSpeedPlugin()
    twice = {"gradient_accumulation_plugin": compat.GradientAccumulationPlugin(2)}
    for options, kind, words in [
        (both, ValueError, "exclude each other"),
        (twice | {"gradient_accumulation_steps": 2}, ValueError, "exclude each other"),
        ({"gradient_accumulation_steps": 0}, ValueError, "1 or more"),
        ({"mixed_precision": "bf15"}, ValueError, "Use one of 'no'"),
        ({"kwargs_handlers": [compat.AutocastKwargs()] * 2}, ValueError, "Pass one"),
        ({"log_with": "tensorboard"}, ValueError, "Pass project_dir"),
        ({"log_with": "aimm"}, ValueError, "register_tracker_class"),
        ({"megatron_lm_plugin": object()}, TypeError, "pass a MegatronLMPlugin"),
        ({"parallelism_config": compat.ParallelismConfig(cp_size=2)}, ValueError, "cp_size=2 must"),
        ({"parallelism_config": compat.ParallelismConfig(tp_size=2)}, ValueError, "which is 1"),
    ]:
        with pytest.raises(kind, match=words):
            Accelerator(**options)
    with pytest.raises(NotImplementedError, match=r"pp_degree=2"):
        compat.MegatronLMPlugin(pp_degree=2)


@distributed(2)
def test_the_launchers_variables_and_the_shared_state(world):
    variables = {"accelerate_use_fsdp": "true", "accelerate_gradient_accumulation_steps": 3}
    with compat.patch_environment(accelerate_mixed_precision="bf16", fsdp_version=2, **variables):
        accelerator = Accelerator()
    assert accelerator.is_fsdp2
    assert accelerator.gradient_accumulation_steps == compat.GradientState().num_steps == 3
    assert AcceleratorState().mixed_precision == "bf16"
    state = pickle.loads(pickle.dumps(PartialState()))
    AcceleratorState._reset_state(reset_partial_state=True)
    assert AcceleratorState().mixed_precision == "no"
    assert vars(PartialState()) == vars(state)
    accelerator.end_training()
    assert compat.gather_object([state.process_index]) == [0, 1]


def test_a_deepspeed_plugin_fills_only_what_is_auto(tmp_path):
    config = {"zero_optimization": {"stage": 1}, "gradient_clipping": "auto"}
    (path := tmp_path / "zero.json").write_text(json.dumps(config | {"bf16": {"enabled": True}}))
    plugin = compat.DeepSpeedPlugin(path, gradient_clipping=0.5)
    assert (plugin.zero_stage, plugin.get_value("gradient_clipping")) == (1, 0.5)
    assert plugin.precision == "bf16"
    with pytest.raises(ValueError, match="Set it in one place"):
        plugin.set_mixed_precision("fp16")
    with pytest.warns(UserWarning, match="its config has 1, which counts"):
        compat.DeepSpeedPlugin(path, zero_stage=3)
    with pytest.raises(FileNotFoundError, match=r"gone\.json"):
        compat.DeepSpeedPlugin("gone.json")


class Notebook(compat.GeneralTracker):
    name = "notebook"
    requires_logging_directory = False

    def __init__(self):
        super().__init__()
        self.lines = []

    @property
    def tracker(self):
        return self.lines

    def store_init_configuration(self, values):
        self.lines.append(values)

    @compat.on_main_process
    def log(self, values, step=None, **kwargs):
        self.lines.append((values, step, kwargs))

    def finish(self):
        self.lines.append("finished")


@distributed(2)
def test_a_custom_tracker_runs_on_the_main_process(world):
    accelerator = Accelerator(log_with=(notebook := Notebook()))
    accelerator.init_trackers("run", {"lr": 1})
    accelerator.log({"loss": 2}, step=3, log_kwargs={"notebook": {"bold": True}})
    accelerator.get_tracker("notebook").log({"extra": 4})
    accelerator.end_training()
    lines = [{"lr": 1}, ({"loss": 2}, 3, {"bold": True}), ({"extra": 4}, None, {}), "finished"]
    assert notebook.lines == (lines if world.is_main else [])


@distributed(2)
def test_logging(world):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logger = compat.get_logger("compat-test")
    logger.logger.addHandler(handler)
    logger.warning("main %d", 1)
    logger.warning("each", main_process_only=False, in_order=True)
    logger.warning_once("once")
    logger.warning_once("once")
    logger.logger.removeHandler(handler)
    expected = [["[RANK 0] main 1", "[RANK 0] each", "[RANK 0] once"], ["[RANK 1] each"]]
    assert [record.getMessage() for record in records] == expected[world.rank]
    assert {record.funcName for record in records} == {"test_logging"}


@distributed(2)
def test_main_process_first_and_profiles(world, tmp_path):
    profile = compat.ProfileKwargs(activities=["cpu"], output_trace_dir=str(tmp_path))
    accelerator = Accelerator(kwargs_handlers=[profile])
    with accelerator.main_process_first(), open(tmp_path / "order", "a") as file:
        file.write(str(world.rank))
    with accelerator.profile():
        torch.ones(2).sum()
    assert (tmp_path / "order").read_text() == "01"
    assert all("aten::sum" in (tmp_path / f"profile_{n}.json").read_text() for n in (0, 1))


def test_the_batch_size_shrinks_until_it_fits(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    tried = []

    @compat.find_executable_batch_size(starting_batch_size=20)
    def train(batch_size, limit):
        tried.append(batch_size)
        if batch_size > limit:
            raise torch.OutOfMemoryError
        return batch_size

    assert train(15) == 14
    assert tried == [20, 18, 16, 14]
    with pytest.raises(TypeError, match="leave it out"):
        train(4, 15)
    with pytest.raises(RuntimeError, match="No executable batch size"):
        train(0)
