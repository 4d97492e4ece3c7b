"""DeepSpeed's config is read and settled without DeepSpeed."""

import copy
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import paceline
from paceline.parallel.backend import Setup
from paceline.parallel.deepspeed.config import checked, settled, weights_dtype
from tests.harness import run

STAGE_2 = {"zero_optimization": {"stage": 2}}
# As transformers' users write theirs.
OPEN = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
    "flops_profiler": {"enabled": False},
}


def settle(config, model=None, **options):
    model = model or nn.Linear(10, 10)
    return settled(checked(config), Setup(axes=None, model=model, optimizers=[], **options))


def test_naming_a_strategy_imports_no_vendor():
    def imported(world):
        paceline.DeepSpeed(OPEN), paceline.Megatron()
        return {"deepspeed", "megatron"} & set(sys.modules)

    assert run(1, imported, fresh=True) == [set()]


def test_deepspeed_neither_accumulates_nor_clips():
    given = copy.deepcopy(OPEN)
    config = settle(given, clip_norm=0.5)
    assert given == OPEN
    assert (config["gradient_clipping"], config["gradient_accumulation_steps"]) == (0, 1)
    assert config["zero_optimization"] == {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "sub_group_size": 1e9,
        "reduce_bucket_size": 110,
    }


def test_open_sizes_follow_a_transformers_model():
    model = nn.Linear(100, 100)
    model.config = type("Config", (), {"hidden_size": 10})
    zero = settle(OPEN, model)["zero_optimization"]
    assert (zero["reduce_bucket_size"], zero["stage3_prefetch_bucket_size"]) == (100, 90)


@pytest.mark.parametrize(
    ("config", "width"),
    [
        ({"hidden_sizes": [4, 9, 6]}, 9),
        ({"text_config": SimpleNamespace(hidden_size=5)}, 5),
        ({"text_config": SimpleNamespace(hidden_sizes=[3, 2])}, 3),
        ({"hidden_size": 7, "text_config": SimpleNamespace(hidden_size=5)}, 7),
    ],
)
def test_the_width_is_found_where_transformers_looks(config, width):
    model = nn.Linear(100, 100)
    model.config = SimpleNamespace(**config)
    assert settle(OPEN, model)["zero_optimization"]["reduce_bucket_size"] == width**2


@pytest.mark.parametrize(
    ("config", "precision", "stored", "kept"),
    [
        (OPEN, None, torch.float32, torch.float32),
        (OPEN, "bf16", torch.float32, torch.bfloat16),
        (OPEN, "fp16", torch.float32, torch.float16),
        (STAGE_2, "bf16", torch.float32, torch.float32),
        (STAGE_2, None, torch.bfloat16, torch.bfloat16),
        (STAGE_2 | {"fp16": {"enabled": False}}, "bf16", torch.float32, torch.float32),
    ],
)
def test_the_dtype_that_deepspeed_keeps(config, precision, stored, kept):
    assert weights_dtype(settle(config, nn.Linear(2, 2, dtype=stored), precision=precision)) == kept


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        (
            {"gradient_clipping": 1.0},
            {},
            "gradient_clipping=1.0, but the Engine has clip_norm=None",
        ),
        ({"gradient_clipping": 0}, {"clip_norm": 1.0}, "clip_norm=1.0"),
        ({"bf16": {"enabled": True}}, {}, "bf16.enabled=True, but the Engine has precision=None"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}, "bf16.enabled=False"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, "fp16.enabled=True"),
    ],
)
def test_a_conflict_with_the_engine_raises(more, options, message):
    with pytest.raises(ValueError, match=message):
        settle(STAGE_2 | more, **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "stage is missing"),
        ({"zero_optimization": True}, "stage is missing"),
        ({"zero_optimization": {"stage": 0}}, r"stage=0: .* paceline.DDP\(\)"),
        ({"zero_optimization": {"stage": "2"}}, "stage='2'"),
        ({"zero_optimisation": {"stage": 2}}, "Did you mean zero_optimization"),
        (STAGE_2 | {"train_batch_size": 32}, "train_batch_size=32"),
        (STAGE_2 | {"gradient_accumulation_steps": 4}, "batches_per_step"),
        (STAGE_2 | {"gradient_clipping": "1"}, "gradient_clipping='1'"),
        (STAGE_2 | {"optimizer": {"type": "AdamW"}}, "optimizer: .* pass it to the Engine"),
        (STAGE_2 | {"bf16": {"enabled": True, "bf16_optimizer_states": True}}, "optimizer_states"),
        (STAGE_2 | {"bf16": True}, "bf16=True"),
        (STAGE_2 | {"fp16": {"enabled": True, "loss_scale": 128}}, "loss_scale=128"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "only stage 3"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "'nvme'"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "quantized"),
    ],
)
def test_what_could_never_take_effect_is_refused_at_once(config, message):
    with pytest.raises(ValueError, match=message):
        paceline.DeepSpeed(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["ds.json", "DS.JSON", "ds_config"])
def test_a_file_reads_as_the_mapping(tmp_path, name, encoding):
    (tmp_path / name).write_text(json.dumps(OPEN, indent=2), encoding, newline="\r\n")
    assert checked(tmp_path / name) == checked(str(tmp_path / name)) == OPEN


def test_a_fault_in_a_file_names_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"ds\.json"):
        paceline.DeepSpeed(tmp_path / "ds.json")
    (tmp_path / "ds.json").write_text("{}")
    with pytest.raises(ValueError, match=r"ds\.json cannot be used"):
        paceline.DeepSpeed(tmp_path / "ds.json")
    with pytest.raises(TypeError, match="mapping or a file"):
        paceline.DeepSpeed(2)
