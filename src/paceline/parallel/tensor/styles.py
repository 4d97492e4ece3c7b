"""Splitting the planned layers with torch's styles."""

import copy
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)


def split_layers(within: nn.Module, layers: dict[nn.Module, Any], mesh: DeviceMesh) -> None:
    """Split those of `layers` that lie `within` a module, and take them off the list.

    Every process has the same weights already, so nothing is sent.
    """
    if not layers:
        return
    # By the id of the old parameter, which is then free to go. All of them predate the new ones.
    replaced: dict[int, Any] = {}
    chosen = [(layer, _slots(layer)) for layer in within.modules() if layer in layers]
    for layer, slots in chosen:
        style = layers.pop(layer)
        parallelize_module(layer, mesh, _torch_style(style), src_data_rank=None)
        for module, name, old, trainable in slots:
            new = getattr(module, name).requires_grad_(trainable)
            first = replaced.setdefault(old, new)
            if getattr(first, "placements", None) != getattr(new, "placements", None):
                raise ValueError(
                    f"Two layers share a weight of shape {tuple(new.shape)}, but tensor_plan "
                    "splits it in two ways. Split them alike, or leave both out."
                )
            module._parameters[name] = first


def _slots(layer: nn.Module) -> list[tuple[nn.Module, str, int, bool]]:
    return [
        (module, name, id(parameter), parameter.requires_grad)
        for module in layer.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def _torch_style(style: Any) -> ParallelStyle:
    whole = Replicate()
    match style:
        case "colwise":
            return ColwiseParallel()
        case "rowwise":
            return RowwiseParallel()
        case "colwise_gather_output":
            return ColwiseParallel(output_layouts=whole)
        case "rowwise_split_input" | "embedding_rowwise":
            return RowwiseParallel(input_layouts=whole)
        case "replicated_with_grad_allreduce":
            # Each process has other rows, as under sequence parallelism, whichever axis holds them.
            return SequenceParallel(sequence_dim=0, use_local_output=True)
    given: ParallelStyle = copy.copy(style)  # Applying a style changes it.
    return given
