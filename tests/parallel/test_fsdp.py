"""FSDP's settings, and the models that torch's own FSDP finds awkward."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import paceline
from paceline import DDP, FSDP, Checkpoints, Engine
from paceline.parallel.backend import Setup
from paceline.parallel.fsdp.backend import FSDPBackend
from paceline.parallel.fsdp.units import choose_units
from tests.conformance import (
    Run,
    Subject,
    batches_of,
    clipping,
    reference,
    resuming,
    skipping,
    uneven_data,
)
from tests.harness import distributed
from tests.reference import WIDTH, Block, Tagger, assert_same, seeded, windows


def subject_of(build, world, strategy, dtype=torch.float64, **options):
    subject = Subject(world, strategy, dtype, options)
    subject.model = lambda seed=0: seeded(build, dtype, seed)
    return subject


def units_of(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


LAYERS = [f"blocks.{number}.{name}" for number in "01" for name in ("up", "down")]


@pytest.mark.parametrize(
    ("units", "names"),
    [
        (None, ["blocks.0", "blocks.1"]),
        (Block, ["blocks.0", "blocks.1"]),
        (("blocks.1", "blocks.*.up"), ["blocks.0.up", "blocks.1", "blocks.1.up"]),
        (128, LAYERS),  # The embedding is as large, but tied.
        (145, ["blocks.0", "blocks.1"]),
    ],
)
@distributed(3)
def test_units_by_class_name_or_size(world, units, names, tmp_path):
    subject = Subject(world, FSDP(units=units))
    assert units_of(Run(subject).model) == names
    uneven_data(subject, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"units": "Blok"}, "matches no module.*Block, Embedding"),
        ({"units": "blocks"}, r"never called.*'blocks\.\*'"),
        ({"units": "Linear"}, "head, which shares a weight"),
        ({"units": 10**6}, "no part of this model has that many"),
        ({"units": ()}, "give classes"),
        ({"units": 0}, "give classes"),
        ({"shard_over": 0}, "give a number of processes"),
        ({"shard_over": "machine"}, "give a number of processes"),
        ({"reshard_after_forward": 2}, "True or False"),
        ({"cpu_offload": True}, "runs on the CPU"),
    ],
)
@distributed(1, init={"device": "cpu"})
def test_settings_that_cannot_take_effect_are_refused(world, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Engine(world, Tagger(), strategy=FSDP(**settings))


@distributed(2)
def test_settings_that_differ_between_processes_are_refused(world):
    with pytest.raises(ValueError, match="reshard_after_forward: True and False"):
        Engine(world, Tagger(), strategy=FSDP(reshard_after_forward=world.is_main))


def test_every_setting_can_come_from_a_config_file():
    settings = {
        "units": ["Block", "head"],
        "shard_over": "node",
        "activation_checkpointing": True,
        "tensor_plan": {"blocks.*.up": "colwise"},
    }
    strategy = paceline.config.load(FSDP, settings)
    assert strategy == FSDP(**settings)
    assert paceline.config.load(FSDP, paceline.config.to_dict(strategy)) == strategy
    assert paceline.config.load(FSDP, {"units": 1000, "shard_over": 8}) == FSDP(
        units=1000, shard_over=8
    )


@distributed(1)
def test_a_script_for_many_processes_runs_on_one(world, tmp_path):
    strategy = FSDP(units="Block", shard_over=8, reshard_after_forward=False, sync_each_batch=True)
    uneven_data(Subject(world, strategy), tmp_path)


@pytest.mark.parametrize("reshard", [True, False])
@distributed(2)
def test_resharding_after_forward(world, reshard):
    run, whole = Run(Subject(world, FSDP(reshard_after_forward=reshard))), []

    def loss(batch):
        value = run.loss(batch)
        whole.append(not isinstance(run.model.blocks[0].up.weight, DTensor))
        return value

    batches = batches_of(6)
    run.engine.backward(loss, world.split(batches))
    run.engine.step()
    assert whole == [not reshard]
    run.assert_weights(reference(run.subject, [batches])[0].state_dict())


@distributed(4, machines=2)
def test_hybrid_sharding_and_groups_smaller_than_the_world(world, tmp_path):
    for shard_over in (2, "node"):
        weight = Run(Subject(world, FSDP(shard_over=shard_over))).model.embed.weight
        assert weight.device_mesh["shard"].mesh.tolist() == world.node.gather([world.rank])
        assert weight.to_local().shape == (8, WIDTH)
    clipping(Subject(world, FSDP(shard_over=2), torch.float32), tmp_path)
    uneven_data(Subject(world.node, FSDP()), tmp_path)
    with pytest.raises(ValueError, match="must divide the 4 processes"):
        Run(Subject(world, FSDP(shard_over=3)))


class Offloaded(FSDP):
    """Takes offloading's path on a CPU as well, where FSDP refuses it as pointless."""

    def _backend(self, setup: Setup):
        return FSDPBackend(setup, self, choose_units(setup.model, None), {}, {})


class Scaled(Tagger):
    """With a scalar as CLIP has, one that is never used, and a weight that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()) + 1)
        self.unused = nn.Parameter(torch.ones(()))
        up = self.blocks[0].up
        up.weight.data = up.weight.data.T.contiguous().T

    def forward(self, tokens):
        return super().forward(tokens) * self.scale


@distributed(1, 2)
def test_cpu_offload(world, tmp_path):
    subject = subject_of(Scaled, world, Offloaded(cpu_offload=True))
    run = Run(subject)
    assert run.model.embed.weight.is_cpu
    clipping(subject, tmp_path)
    skipping(subject, tmp_path)


@pytest.mark.parametrize("kernel", [{}, {"foreach": True}, {"fused": True}], ids=str)
@distributed(3)
def test_scalar_parameters(world, kernel, tmp_path):
    subject = subject_of(Scaled, world, FSDP(sync_each_batch=bool(kernel)))
    subject.optimizer = lambda model: torch.optim.AdamW(model.parameters(), eps=1e-2, **kernel)
    for check in (clipping, resuming):
        check(subject, tmp_path)


@distributed(3)
def test_a_unit_with_several_dtypes(world, tmp_path):
    class Wide(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.double()).float()

    def mixed(seed=0):
        model = seeded(Tagger, torch.float32, seed)
        for block in model.blocks:
            block.down = Wide(2 * WIDTH, WIDTH, dtype=torch.float64)
        return model

    subject = Subject(world, FSDP(), torch.float32)
    subject.model = mixed
    clipping(subject, tmp_path)


@distributed(2)
def test_frozen_weights_with_adapters_and_a_later_thaw(world):
    def build():
        model = Tagger().requires_grad_(False)
        model.blocks[1].up.bias.requires_grad_()
        return model

    subject, batches = subject_of(build, world, FSDP()), batches_of(9)
    run, plain = Run(subject), Run(subject_of(build, world.alone, DDP()))
    for each in (run, plain):
        each.train(each.steps(batches, 3))
        assert each.model.embed.weight not in each.optimizer.state
        each.model.requires_grad_(True)
        each.train(each.steps(batches, 3))
    run.assert_weights(plain.model.state_dict())


@distributed(2)
def test_a_unit_s_output_may_be_a_view_and_be_changed_in_place(world, tmp_path):
    class Viewing(Block):
        def forward(self, hidden):
            return self.down(self.up(hidden).tanh())

    class Model(Tagger):
        def forward(self, tokens):
            hidden = self.embed(tokens)
            for block in self.blocks:
                hidden = block(hidden).add_(hidden)
            return self.head(hidden).view(*tokens.shape, -1)

    def build():
        model = Model()
        model.blocks = nn.ModuleList(Viewing() for _ in range(2))
        return model

    subject = subject_of(build, world, FSDP())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        uneven_data(subject, tmp_path)
        Run(subject).model(batches_of(3)[0][0].to(world.device)).sum().backward()


class Flattening(nn.GRU):
    def flatten_parameters(self):
        """Moves the weights to new memory, as cuDNN does."""
        for weight in self._flat_weights:
            if not isinstance(weight, DTensor):
                weight.data = weight.data.clone()


class Recurrent(Tagger):
    def __init__(self):
        super().__init__()
        self.memory = Flattening(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens):
        return self.head(self.blocks[1](self.blocks[0](self.memory(self.embed(tokens))[0])))


@distributed(2)
def test_a_recurrent_layer_computes_with_the_updated_weights(world, tmp_path):
    uneven_data(subject_of(Recurrent, world, FSDP()), tmp_path)


class Noisy(Block):
    calls = 0

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)

    @torch.compiler.disable
    def count(self):
        self.calls += 1

    def forward(self, hidden):
        self.count()
        return super().forward(nn.functional.dropout(self.norm(hidden), 0.3, self.training))


@pytest.mark.parametrize("compile", [False, True])
@distributed(1, 3)
def test_recomputing_changes_no_draw_key_or_statistic(world, compile):
    def build():
        model = Tagger()
        model.blocks = nn.ModuleList(Noisy() for _ in range(2))
        return model

    batches = batches_of(12)
    plain = Run(subject_of(build, world.alone, DDP()))
    plain.train(plain.steps(batches, 2, seed=0))
    with torch.compiler.set_stance("default", force_backend="eager" if compile else None):
        run = Run(subject_of(build, world, FSDP(activation_checkpointing=True), compile=compile))
        run.train(run.steps(batches, 2, seed=0))
    assert run.model.blocks[0].calls == 2 * (4 if world.size == 1 else 2)
    run.assert_weights(plain.model.state_dict())


@distributed(1)
def test_a_recomputed_unit_sees_the_buffers_that_it_first_saw_and_can_be_copied(world):
    def build():
        model = Tagger()
        for block in model.blocks:
            nn.utils.parametrizations.spectral_norm(block.up)
        return model

    batches = batches_of(3)
    run = Run(subject_of(build, world, FSDP(activation_checkpointing=True)))
    copied = copy.deepcopy(run.model)
    run.train([batches])
    run.assert_weights(reference(run.subject, [batches])[0].state_dict())
    tokens = batches[0][0]
    assert_same(copied(tokens.to(world.device)), run.subject.model()(tokens))
    with pytest.raises(ValueError, match="repeats no block"):
        Engine(world, nn.Linear(2, 2), strategy=FSDP(activation_checkpointing=True))


def large_layers():
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(256, 2))


@pytest.mark.parametrize("each", [False, True])
@distributed(2)
def test_gathering_in_bf16_gives_the_result_of_one_process(world, each):
    batches = list(torch.randn(5, 3, 256, generator=torch.Generator().manual_seed(0)))
    models = [seeded(large_layers, torch.float32) for _ in range(2)]
    seen = []
    models[0][0][0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    other = Engine(world, nn.Linear(1, 1))
    found = []
    for model, group in zip(models, (world, world.alone), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        strategy = FSDP(sync_each_batch=each)
        engine = Engine(group, model, optimizer, strategy=strategy, precision="bf16")
        before = world.gather(other.predict(model, batches))  # In float32, by another engine.
        engine.backward(lambda x, model=model: model(x).float().sum(), group.split(batches))
        engine.step()
        found.append((before, world.gather(other.predict(model, batches)), engine.weights()))
    assert seen == [torch.float32] * 3 + [torch.bfloat16] * 3 + [torch.float32] * 3
    if world.is_main:
        assert_same(found[0], found[1], 1e-4)
        assert_same(found[0][2], found[1][2], 1e-6)


@distributed(2)
def test_errors_that_come_from_sharding_name_their_fix(world):
    def without_autocast(x):
        with torch.autocast(world.device.type, enabled=False):
            return model(x).sum()

    x = torch.ones(1, 256)
    engine = Engine(world, model := large_layers(), strategy=FSDP(), precision="bf16")
    with pytest.raises(RuntimeError, match="gather_float32=True"):
        engine.backward(without_autocast, [x])
    assert engine.backward(lambda x: model(x).sum(), [x]).weight == 2
    with pytest.raises(ValueError, match=r"0\.0\.weight is sharded already"):
        Engine(world, model)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    strategy = FSDP(gather_float32=True)
    engine = Engine(world, model := large_layers(), strategy=strategy, precision="bf16")
    assert engine.backward(without_autocast, [x]).weight == 2


@pytest.mark.parametrize("by_hand", [False, True])
@distributed(2)
def test_training_goes_on_after_an_error_inside_a_unit(world, by_hand):
    def fail(*_):
        raise KeyError("planted")

    run, batches = Run(Subject(world, FSDP())), batches_of(6)
    if by_hand:  # As under a torch that has no method for it.
        internals = run.engine._backend._root.internals
        internals._root.reset_iter_state = internals._reset_by_hand
    layer = run.model.blocks[0].down
    for register in (layer.register_forward_hook, layer.register_full_backward_hook):
        with register(fail), pytest.raises(KeyError, match="planted"):
            run.engine.backward(run.loss, world.split(batches))
    run.train([world.split(batches)])
    run.assert_weights(reference(run.subject, [batches])[0].state_dict())


@distributed(3)
def test_state_moves_between_ddp_and_fsdp_with_its_ties(world, tmp_path):
    """Through a checkpoint, and by handing a trained model and optimizer to a new Engine."""
    batches = batches_of(18)
    first, second, third = (Run(subject_of(Scaled, world, s)) for s in (DDP(), FSDP(), DDP()))
    first.train([world.split(batches[:2])])
    scheduler = first.engine._updater._schedulers[0]
    first.engine = Engine(world, first.model, first.optimizer, scheduler, strategy=FSDP())
    for number, (old, new) in enumerate(((first, second), (second, third)), 1):
        old.train([world.split(batches[2 * number : 2 * number + 2])])
        saving = Checkpoints(world, tmp_path / str(number), {"engine": old.engine})
        saving.save(0)
        saving.wait()
        Checkpoints(world, tmp_path / str(number), {"engine": new.engine}).load()
        assert new.model.head.weight is new.model.embed.weight
    third.assert_weights(reference(third.subject, windows(batches, 2))[0].state_dict())
    weights = second.engine.weights()
    assert weights.get("head.weight") is weights.get("embed.weight")
