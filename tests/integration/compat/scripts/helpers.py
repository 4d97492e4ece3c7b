"""The helpers that need DeepSpeed or torchao.

Usage: helpers.py OUT. Each process records its results in OUT/<rank>.pt.
"""

import os
import sys
from pathlib import Path

import accelerate
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import GatheredParameters, convert_model_to_fp8_ao, has_ao_layers
from torch import nn


def gathered():
    """The weight's size outside the block and inside, and its sum after rank 0 has changed it."""
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    config["zero_optimization"]["reduce_bucket_size"] = 1000
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config, zero3_init_flag=False))
    layer = nn.Linear(4, 4)
    with GatheredParameters(layer.parameters()):
        sizes = [layer.weight.numel()]
    accelerator.prepare(layer, torch.optim.AdamW(layer.parameters()))
    sizes.append(layer.weight.numel())
    with GatheredParameters(layer.parameters(), modifier_rank=0):
        sizes.append(layer.weight.numel())
        layer.weight.data.fill_(1 + accelerator.process_index)
    with GatheredParameters(layer.weight):
        return [*sizes, layer.weight.sum().item()]


def float8():
    model = nn.Sequential(*(nn.Linear(16, size) for size in (16, 16, 5, 16)))
    before = has_ao_layers(model)
    convert_model_to_fp8_ao(model)
    return [before, *map(has_ao_layers, model)]


records = {"served by Paceline": "paceline" in accelerate.__file__}
records |= {scenario.__name__: scenario() for scenario in (gathered, float8)}
torch.save(records, Path(sys.argv[1]) / f"{os.environ['RANK']}.pt")
