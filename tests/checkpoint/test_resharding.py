"""A checkpoint loads however its tensors were, and are, divided."""

import itertools
import math

import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from paceline import Checkpoints
from paceline.checkpoint.format import regions
from paceline.group import PerProcess
from paceline.tensors.sharded import ShardedValue
from tests.checkpoint.states import Holder, assert_same, load, save, train, training_state, whole
from tests.harness import distributed, run


def save_trained(world, folder, sharded):
    state = training_state(world, 1, sharded=sharded, updates=2)
    save(world, folder, 2, **state)
    saved = whole(state)
    train(world, state, 2)
    return saved, whole(state)


def resume(world, folder, sharded):
    state = training_state(world, 2, sharded=sharded)
    assert load(world, folder, **state) == (2, [])
    assert state["model"].head.weight is state["model"].embed.weight
    loaded = whole(state)
    train(world, state, 2)
    return loaded, whole(state)


@pytest.mark.parametrize("sharded", [True, False])
def test_adamw_saved_on_two_processes_loads_on_any_number(tmp_path, sharded):
    saved, later = run(2, save_trained, tmp_path, sharded)[0]
    for processes, now_sharded in [(3, True), (1, False), (2, not sharded), (2, sharded)]:
        for loaded, resumed in run(processes, resume, tmp_path, now_sharded):
            assert_same(loaded, saved)
            torch.testing.assert_close(resumed["model"], later["model"], atol=1e-10, rtol=0)
    assert_same(resumed, later)


def stored_sizes(folder):
    files = sorted(folder.glob("*/*.safetensors"))
    return [
        sum(tensor.numel() for name, tensor in load_file(file).items() if name.startswith("state"))
        for file in files
    ]


@distributed(3)
def test_each_process_writes_a_share_of_what_all_have(world, tmp_path):
    tensor = torch.arange(300 * 1000.0).view(300, 1000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regions, "CHUNK_BYTES", 40_000)
        save(world, tmp_path, it=Holder({"one": tensor, "tied": tensor.detach()}))
    assert stored_sizes(tmp_path) == [100_000] * 3
    load(world, tmp_path, it=(loaded := Holder()))
    assert loaded.state["one"] is loaded.state["tied"]
    assert torch.equal(loaded.state["one"], tensor)


def test_two_dimensional_meshes(tmp_path):
    full = torch.arange(7 * 6.0).view(7, 6)
    layouts = [
        (Replicate(), Shard(0)),
        (Shard(1), Shard(0)),
        (Shard(0), Shard(0)),
        (_StridedShard(0, split_factor=2), Shard(0)),
        (_StridedShard(1, split_factor=3), Replicate()),
        (Replicate(), Replicate()),
    ]

    def model_on(mesh, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 12), nn.Linear(12, 5))
        if mesh is not None:
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            fully_shard(model, mesh=mesh["dp"])
        return model

    def on_mesh(world):
        mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("dp", "tp"))

        def placed(tensor, order):
            return [distribute_tensor(tensor.clone(), mesh, at, src_data_rank=None) for at in order]

        save(world, tmp_path, it=Holder(placed(full, layouts)), model=model_on(mesh, 1))
        moved = layouts[1:] + layouts[:1]
        holder, model = Holder(placed(full * 0, moved)), model_on(mesh, 2)
        load(world, tmp_path, it=holder, model=model)
        for found, expected in zip(holder.state, placed(full, moved), strict=True):
            assert torch.equal(found.to_local(), expected.to_local())
        assert_same(whole({"model": model}), whole({"model": model_on(None, 1)}))

    def on_one(world):
        load(world, tmp_path, it=(holder := Holder()), model=(model := model_on(None, 3)))
        assert_same(holder.state, [full] * len(layouts))
        assert_same(model.state_dict(), model_on(None, 1).state_dict())

    run(4, on_mesh)
    run(1, on_one)
    assert sum(stored_sizes(tmp_path)) == len(layouts) * 42 + (36 + 12 + 60 + 5)


def flat_share(world, tensor):
    edges = [tensor.numel() * rank // world.size for rank in range(world.size + 1)]
    local = tensor.flatten()[edges[world.rank] : edges[world.rank + 1]].clone()
    return ShardedValue.flat(tensor.shape, edges[world.rank], local), local


def test_flat_ranges_reshard_in_place(tmp_path):
    tensors = [torch.arange(105.0).view(3, 5, 7), torch.tensor(4.0), torch.ones(0, 2)]

    def saving(world):
        save(world, tmp_path, it=Holder([flat_share(world, tensor)[0] for tensor in tensors]))

    def loading(world):
        sharded, locals_ = zip(*(flat_share(world, tensor * 0) for tensor in tensors), strict=True)
        load(world, tmp_path, it=Holder(list(sharded)))
        assert_same(list(locals_), [flat_share(world, tensor)[1] for tensor in tensors])

    run(2, saving)
    for processes in (1, 3):
        run(processes, loading)


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_flat_range_becomes_views_of_the_right_elements(shape, data):
    full = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, full.numel())) for _ in range(2))
    local = full.flatten()[start:stop].clone()
    parts = ShardedValue.flat(shape, start, local).shards
    assert sum(part.numel() for _, part in parts) == stop - start
    for offsets, part in parts:
        assert torch.equal(part, full[regions.Region(offsets, part.shape).slices()])
        part.fill_(-1)
    assert (local == -1).all()


@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 40))
def test_cutting_keeps_the_order_and_the_limit(shape, limit):
    full = torch.arange(math.prod(shape)).view(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regions, "CHUNK_BYTES", limit)
        parts = list(regions.cut(regions.Region((0,) * len(shape), tuple(shape)), 1))
    assert max(part.numel for part in parts) <= limit
    assert regions.tiles(parts, tuple(shape))
    elements = itertools.chain(*(full[part.slices()].flatten().tolist() for part in parts))
    assert list(elements) == list(range(full.numel()))


@pytest.mark.parametrize(
    "shard", [((3,), torch.ones(2)), ((-1,), torch.ones(2)), ((0, 0), torch.ones(2, 1))]
)
def test_a_shard_must_lie_inside_its_tensor(shard):
    with pytest.raises(ValueError, match=r"is not a part of .* shape \(4,\)"):
        ShardedValue((4,), torch.float32, [shard])


@distributed(2)
def test_parts_that_do_not_make_a_whole_are_refused(world, tmp_path):
    for starts in ([(0, 0), (0, 0)], [(0, 0), (0, 1)]):
        sharded = ShardedValue((2, 4), torch.float32, [(starts[world.rank], torch.ones(2, 2))])
        with pytest.raises(ValueError, match=r"state/it has shape \(2, 4\).* gaps or overlaps"):
            save(world, tmp_path, it=Holder(sharded))
    mesh = init_device_mesh(world.device.type, (2,))
    with pytest.raises(ValueError, match=r"it\[0\]: .* yet to be summed"):
        save(world, tmp_path, it=Holder([DTensor.from_local(torch.ones(2), mesh, [Partial()])]))


def test_every_process_has_its_own_value(tmp_path):
    def own(rank):
        return {"seen": torch.arange(rank + 1), "name": f"process {rank}"}

    def loading(world):
        load(world, tmp_path, it=(holder := Holder()))
        found, saved = holder.state["mine"], (own(0), own(1))
        assert_same(found.saved, saved)
        assert_same(found.value, saved[world.rank] if world.rank < 2 else None)
        assert_same(found.share, saved[world.rank :: world.size])

    run(2, lambda world: save(world, tmp_path, it=Holder({"mine": PerProcess(own(world.rank))})))
    for processes in (1, 2, 3):
        run(processes, loading)


@distributed(2)
def test_tensors_that_differ_between_processes_are_refused(world, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)process 0: .*\(1,\).*process 1: .*\(2,\).*PerProc"):
        save(world, tmp_path, it=Holder(torch.ones(world.rank + 1)))


@distributed(2)
def test_state_may_change_its_layout_between_saves(world, tmp_path):
    checkpoints = Checkpoints(world, tmp_path, {"it": (holder := Holder())})
    full = torch.arange(60_000.0)
    for step, (size, edge) in enumerate([(10, 5), (10, 2), (60_000, 100), (10, 10)]):
        start, stop = [(0, edge), (edge, size)][world.rank]
        holder.state = ShardedValue.flat((size,), start, full[start:stop] + step)
        checkpoints.save(step)
        holder.state = None
        assert checkpoints.load() == step
        assert torch.equal(holder.state, full[:size] + step)
