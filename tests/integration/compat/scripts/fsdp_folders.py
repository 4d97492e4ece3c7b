"""Accelerate itself saves a folder in each of its FSDP layouts.

Usage: fsdp_folders.py OUT. Each process records in OUT/<rank>.pt the weights at the save, and those
after one more update. Accelerate shards nothing on a CPU, so the script does that for it.
"""

import contextlib
import os
import sys
from pathlib import Path

import accelerate
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 1)).double()
    model[2].weight = model[0].weight
    return model


def with_adapter(model):
    import peft

    settings = peft.LoraConfig(
        r=2, target_modules=["0"], modules_to_save=["3"], init_lora_weights=False
    )
    return peft.get_peft_model(model, settings)


def optimizer_for(model, lr):
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr)


def loss_of(model, device="cpu"):
    return model(torch.linspace(-1, 1, 10).double().view(2, 5).to(device)).square().mean()


def update(model, optimizer):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()


def weights(model):
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model):
            return {key: one.clone() for key, one in model.named_parameters(remove_duplicate=False)}
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def saved(folder, version, kind, *, use_orig_params=True, by_function=None):
    accelerator = Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type=kind)
    model = with_adapter(network(0)) if folder.name == "adapter" else network(0)
    if version == 2:
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (accelerator.num_processes,)))
    else:
        cpu = torch.device("cpu")
        model = fsdp.FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params)
    optimizer = optimizer_for(model, 0.01)
    update(model, optimizer)
    if by_function is not None:
        save_fsdp_model(plugin, accelerator, model, folder, **by_function)
        use_dcp = by_function.get("use_dcp", True)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=use_dcp)
    else:
        accelerator._models, accelerator._optimizers = [model], [optimizer]
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
        accelerator.save_state(folder)
        accelerator.state.distributed_type = DistributedType.MULTI_CPU
    at_the_save = weights(model)
    update(model, optimizer)
    return at_the_save, weights(model)


if __name__ == "__main__":
    OUT = Path(sys.argv[1])
    # Offloading to the CPU frees FSDP1's memory, which is fatal when it is on the CPU already.
    fsdp._flat_param.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
    FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
    records = {
        "served by Paceline": "paceline" in accelerate.__file__,
        "full 2": saved(OUT / "full 2", 2, FULL),
        "sharded 2": saved(OUT / "sharded 2", 2, SHARDED),
        "by rank": saved(OUT / "by rank", 2, SHARDED, by_function={"use_dcp": False}),
        "adapter": saved(OUT / "adapter", 2, SHARDED, by_function={"adapter_only": True}),
        "sharded 1": saved(OUT / "sharded 1", 1, SHARDED),
        "flat 1": saved(OUT / "flat 1", 1, SHARDED, use_orig_params=False),
        # With the original parameters, torch on a CPU would save one moment under both names.
        "full 1": saved(OUT / "full 1", 1, FULL, use_orig_params=False),
    }
    torch.save(records, OUT / f"{os.environ['RANK']}.pt")
