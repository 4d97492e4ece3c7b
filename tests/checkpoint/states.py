"""Small things to save, and ways to compare them."""

import warnings
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from paceline import Checkpoints


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Tied(nn.Module):
    """Sizes that neither 2 nor 3 processes divide, and one that leaves a process with nothing."""

    def __init__(self, width=5):
        super().__init__()
        self.embed = nn.Embedding(7, width)
        self.gate = nn.Linear(width, 1)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens))
        return self.head(hidden * self.gate(hidden))


def training_state(world, seed, *, sharded=False, updates=0):
    torch.manual_seed(seed)
    model = Tied().double().to(world.device)
    if sharded:
        fully_shard(model, mesh=init_device_mesh(world.device.type, (world.size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    train(world, state, updates)
    return state


def train(world, state, updates):
    for _ in range(updates):
        state["model"](torch.randint(7, (6,)).to(world.device)).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["optimizer"].zero_grad()


def whole(state):
    """A CPU copy of the objects' state, with sharded tensors put together."""

    def copied(value):
        if isinstance(value, torch.Tensor):
            full = value.full_tensor() if hasattr(value, "full_tensor") else value
            return full.detach().cpu().clone()
        if isinstance(value, dict):
            return {key: copied(item) for key, item in value.items()}
        return [copied(item) for item in value] if isinstance(value, list) else value

    return {name: copied(obj.state_dict()) for name, obj in state.items()}


def save(world, folder, step=0, keep=None, **state):
    checkpoints = Checkpoints(world, folder, state, keep=keep)
    checkpoints.save(step)
    checkpoints.wait()


def load(world, folder, step=None, **state):
    """The step, and the texts of any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = Checkpoints(world, folder, state).load(step)
    return loaded, [str(warning.message) for warning in caught]


def numbered(step):
    """State that says which step it is from, in each kind of file."""
    return {
        "step": step,
        "large": torch.full((40_000,), step),
        "other": torch.full((40_000,), step),
    }


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".paceline.lock")


def assert_same(found, expected):
    """Equal in type, order and bits."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert _bytes(found) == _bytes(expected), (found, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    elif isinstance(expected, float | complex):
        assert repr(found) == repr(expected)
    else:
        assert found == expected


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).tolist() if flat.numel() else []
