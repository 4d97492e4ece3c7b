"""What `FSDPInternals` relies on, with torch's `fully_shard` and no Engine."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from paceline._torch.fsdp import FSDPInternals
from tests.harness import distributed


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.optional = (nn.Parameter(torch.ones(4)) for _ in range(2))

    def forward(self, hidden, with_optional):
        return hidden * self.used + (self.optional if with_optional else 0)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit, self.own = Unit(), nn.Linear(4, 4, bias=False)


class Sharded:
    def __init__(self, world):
        self.root = Root()
        self.unit, self.ended, self.device = self.root.unit, [], world.device
        self.events = []
        for module in (self.unit, self.root):
            fully_shard(module, mesh=world.grid().mesh["data"])
        self.internals = FSDPInternals(self.root, [self.unit], self)

    def note(self, number):
        self.ended.append(number)

    def before_gathering(self, number):
        self.events.append(number)

    def after_gathering(self, records):
        self.events.append(("gathered", len(records)))

    def before_freeing(self, records):
        self.events.append(("freed", len(records)))

    def is_in_function(self):
        return False

    def keeps_graph(self):
        return False

    def loss(self, with_optional=True):
        self.internals.enter()
        self.internals.note_start(self.unit)
        hidden = self.unit(torch.ones(4, device=self.device), with_optional)
        return self.internals.leave((hidden * self.root.own.weight).sum())


@distributed(2)
def test_the_root_is_gathered_without_a_call(world):
    model = Sharded(world)
    model.internals.enter()
    assert type(model.root.own.weight) is nn.Parameter
    ((whole, shard),) = model.internals.gathered()
    assert whole is model.root.own.weight and shard.to_local().shape == (2, 4)
    model.internals.leave(None)
    model.internals.reshard()
    assert model.root.own.weight is shard


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("by_hand", [False, True])
@distributed(2)
def test_ranks_that_use_different_parameters_send_the_same(world, dtype, by_hand):
    model = Sharded(world)
    if by_hand:  # As under a torch that has no method for it.
        model.internals._torch_sends_unused = False
    model.internals.gather_as(dtype, {model.unit.optional})
    model.internals.set_reducing(True)
    column_sums = model.root.own.weight.full_tensor().sum(0)
    model.loss(with_optional=world.is_main).backward()
    gradient = model.unit.optional.grad.full_tensor()
    assert gradient.dtype == torch.float32
    assert (dtype or torch.float32) in {whole.dtype for whole, _ in model.internals.gathered()}
    # One rank's gradient, and the other's zeros, of which FSDP takes the mean.
    torch.testing.assert_close(gradient, column_sums / 2, rtol=0.01, atol=0.01)
    assert model.ended == [1, 0]


@pytest.mark.parametrize("by_hand", [False, True])
@distributed(2)
def test_held_gradients_are_seen_and_dropped(world, by_hand):
    model = Sharded(world)
    if by_hand:
        model.root.reset_iter_state = model.internals._reset_by_hand
    model.internals.set_reducing(False)
    model.loss().backward()
    assert model.internals.holds_gradients() and model.unit.used.grad is None
    model.internals.reset()
    assert not model.internals.holds_gradients() and not model.ended


@distributed(2)
def test_resharding_forgets_the_order_of_forward_passes(world):
    model = Sharded(world)
    with torch.no_grad():
        model.loss()
    order = model.root._get_fsdp_state()._comm_ctx.post_forward_order
    assert order
    model.internals.reshard()
    assert not order


@distributed(2)
def test_each_gather_and_each_freeing_is_announced(world):
    model = Sharded(world)
    with torch.no_grad():
        model.loss()
    assert model.events == [0, ("gathered", 1), 1, ("gathered", 2), ("freed", 2)]


@distributed(3)
def test_a_record_reads_and_stores_padded_shards(world):
    model = Sharded(world)
    model.internals.enter()
    record = model.internals.records[0]
    flat = record.gather()
    assert len(flat) == 24 and torch.equal(flat, record.buffer)
    assert torch.equal(flat[:16].view(4, 4), record.whole)
    record.store(torch.zeros_like(flat), where=flat > 0)
    assert torch.equal(record.sharded.full_tensor(), record.whole.clamp(max=0))
