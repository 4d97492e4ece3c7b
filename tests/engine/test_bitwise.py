"""`bitwise=True` gives one process's bits, and those are the right ones."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from paceline import DDP, FSDP
from tests.bits import (
    STRATEGIES,
    WIDTH,
    Block,
    Stack,
    Trial,
    assert_as_alone,
    assert_same_bits,
    bits_of,
)
from tests.conformance import CHECKS, Subject
from tests.harness import distributed, run
from tests.reference import assert_same, seeded, windows

ZERO = {"zero_optimization": {"stage": 1}}
OVER_GLOO = {"device": "cpu", "backend": "gloo"}
UNSHARDED = {name: STRATEGIES[name] for name in ("ddp", "sharded")}


@pytest.mark.parametrize("precision", [None, "bf16"])
@distributed(1, 2, 3, 4)
def test_on_any_number_of_processes(world, precision):
    assert_as_alone(world, Trial, precision=precision)


@distributed(2)
def test_the_default_rounds_otherwise(world):
    """Or the comparisons here could not fail."""
    want = Trial(world.alone, DDP(), bitwise=False).run()
    got = Trial(world, DDP(), bitwise=False).run()
    assert not world.is_main or (got != want and got.keys() == want.keys())


def test_over_gloo_as_in_shared_memory():
    def train(world):
        return [Trial(world, strategy).run() for strategy in STRATEGIES.values()]

    want = run(2, train, init={"device": "cpu"})[0][0]
    for got in run(3, train, init=OVER_GLOO)[0]:
        assert_same_bits(got, want)


@distributed(2)
def test_it_is_the_plain_loops_result(world, tmp_path):
    for name, strategy in STRATEGIES.items():
        for check in CHECKS:
            check(Subject(world, strategy, options={"bitwise": True}), tmp_path / name)


@distributed(4)
def test_the_strategies_options_change_nothing(world):
    strategies = {
        "small buckets": DDP(bucket_mb=0.001, sync_each_batch=True),
        "hybrid": FSDP(shard_over=2),
        "kept": FSDP(reshard_after_forward=False, sync_each_batch=True),
        "recomputed": FSDP(activation_checkpointing=True),
        "nested": FSDP(units=("Block", "blocks.*.up")),
    }
    assert_as_alone(world, Trial, strategies)


class Large(Trial):
    """Its first weight takes several messages, and autocast rounds it."""

    count = 6

    def build(self):
        return nn.Sequential(nn.Linear(WIDTH, 701), nn.Linear(701, 601), nn.Linear(601, 3))


class Overflowing(Trial):
    options = {"precision": "fp16", "clip_norm": 1.0}  # noqa: RUF012
    count = 26

    def loss(self, batch):
        return 8 * super().loss(batch)

    def run(self):
        with pytest.warns(RuntimeWarning, match="skipped"):
            found = super().run()
        assert math.isfinite(self.log[-1])
        return found


class InBFloat16(Trial):
    dtype = torch.bfloat16


class Weighted(Trial):
    def loss(self, batch):
        weight = batch[:, 0].clamp(min=0).sum() * (len(batch) != 3)  # The first batch has none.
        return paceline.Loss(super().loss(batch) * weight / weight, weight)


class TwoCalls(Trial):
    def train(self, step):
        self.log.append(self.engine.backward(lambda batch: self.loss(-batch), step).loss)
        super().train(step)


class FromLists(Trial):
    def run(self):
        for window in windows(self.batches(), 7):
            self.train(self.data.split(window))
        return self.bits()


class Unused(Trial):
    def build(self):
        model = Stack()
        model.blocks[0].spare = nn.Parameter(torch.ones(5))
        model.heads = nn.ParameterList(torch.randn(3) for _ in range(4))
        return model

    def loss(self, batch):
        return (self.model(batch) @ self.model.heads[len(batch) % 3]).square().mean()


class SignedZeros(Trial):
    """A gradient of -0 ends in SGD's momentum, and from there in a weight of -0."""

    def build(self):
        model = Stack()
        model.zeros = nn.Parameter(-torch.zeros(70))
        return model

    def optimize(self):
        return torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5)

    def loss(self, batch):
        return super().loss(batch) + (self.model.zeros * -0.0).sum()


class WithMuon(Trial):
    def optimize(self):
        matrices = [one for one in self.model.parameters() if one.dim() == 2]
        others = [one for one in self.model.parameters() if one.dim() != 2]
        return [torch.optim.Muon(matrices, 0.02), torch.optim.RMSprop(others, 0.001)]


class WithAdafactor(Trial):
    def optimize(self):
        return torch.optim.Adafactor(self.model.parameters())


class EditedByHand(Trial):
    options = {}  # noqa: RUF012

    def before_update(self):
        weights = list(self.model.parameters())
        self.log.append(float(nn.utils.clip_grad_norm_(weights, 0.3)))
        for weight in weights:
            weight.grad.copy_(weight.grad.sigmoid() * weight.grad)


class SharedInput(Trial):
    """Inside a unit and outside, so that FSDP's own node would group the gradients otherwise."""

    def loss(self, batch):
        return self.model(batch, lambda block, x: block(x) * x.sin()).square().mean()


class UnitTwice(Trial):
    def loss(self, batch):
        return self.model(batch, lambda block, x: block(block(x))).square().mean()


class Reentrant(Trial):
    def loss(self, batch):
        def call(block, hidden):
            for _ in range(1 + (block is self.model.blocks[0])):
                hidden = checkpoint(lambda x: block(x) * x.sin(), hidden, use_reentrant=True)
            return hidden

        return self.model(batch, call).square().mean()


class ViewOutputs(Trial):
    def build(self):
        class Gapped(Block):
            def forward(self, hidden):
                return super().forward(hidden).repeat_interleave(2, 1)[:, ::2]

        return Stack(Gapped)

    def loss(self, batch):
        return self.model(batch, lambda block, x: block(x).sigmoid()).square().mean()


class Penalties(Trial):
    def loss(self, batch):
        weight = self.model.blocks[0].up.weight
        before = (weight * weight).sum()
        value = self.model(batch.requires_grad_()).square().mean() + self.model(-batch).mean()
        (slope,) = torch.autograd.grad(value, batch, create_graph=True)
        after = sum(one.abs().sum() for one in self.model.blocks.parameters())
        return value + slope.square().sum() + 0.01 * (before + after)

    def build(self):
        model = Stack()
        model.blocks[0].up.weight.register_hook(lambda gradient: gradient.tanh())
        return model


class Clamped(Trial):
    def build(self):
        class Clamping(Block):
            def forward(self, hidden):
                self.up.weight.data.clamp_(-0.1, 0.1)
                return super().forward(hidden)

        return Stack(Clamping)


class ChannelsLast(Trial):
    def build(self):
        layers = nn.Conv2d(4, 5, 3), nn.Conv2d(5, 3, 3, padding=1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def loss(self, batch):
        return self.model(batch[:, :36].reshape(-1, 4, 3, 3)).square().mean()


class PointwiseChannelsLast(ChannelsLast):
    """torch calls these weights contiguous in either layout."""

    def build(self):
        layers = nn.Conv2d(4, 19, 1), nn.Conv2d(19, 3, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class HookedAndReentrant(Trial):
    build = Penalties.build

    def loss(self, batch):
        value = self.model(batch, lambda block, x: checkpoint(block, x, use_reentrant=True))
        return 30 * value.square().mean() + self.model.blocks[0].up.weight.square().sum()


class OutsideUnderAutocast(Trial):
    options = {"precision": "bf16"}  # noqa: RUF012

    def loss(self, batch):
        return super().loss(batch) + F.linear(batch, self.model.blocks[0].up.weight).float().std()


class FrozenEncoder(OutsideUnderAutocast):
    """In eval mode and without gradients, torch has a fused path for it."""

    def build(self):
        layer = nn.TransformerEncoderLayer(36, 2, 20, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        return nn.Sequential(encoder.eval().requires_grad_(False), nn.Linear(36, 3))

    def loss(self, batch):
        with torch.no_grad():
            features = self.model[0](batch[None, :, :36])
        return self.model[1](features).float().square().mean()


class Normed(Trial):
    """One layer runs twice in a microbatch, and the other keeps a plain mean."""

    def build(self):
        model = Stack()
        model.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH, momentum=one) for one in (0.3, None))
        return model

    def loss(self, batch):
        first, second = self.model.norms
        return super().loss(first(second(first(batch).sin()).cos()))


class Recalibrated(Normed):
    def bits(self):
        def calibrate(batch):
            self.model.norms.train()
            return self.loss(batch)

        for norm in self.model.norms:
            norm.reset_running_stats()
        self.log.append(self.data.gather(self.engine.predict(calibrate, self.batches())))
        return super().bits()


TRIALS = [
    *(Large, Overflowing, InBFloat16, Weighted, TwoCalls, FromLists, Unused, SignedZeros),
    *(WithMuon, WithAdafactor, EditedByHand, SharedInput, UnitTwice, Reentrant, ViewOutputs),
    *(Penalties, Clamped, ChannelsLast, PointwiseChannelsLast, HookedAndReentrant),
    *(OutsideUnderAutocast, FrozenEncoder, Normed, Recalibrated),
]


@pytest.mark.parametrize("trial", TRIALS)
@distributed(3)
def test_a_script(world, trial):
    assert_as_alone(world, trial)


@pytest.mark.parametrize("foreach", [False, True])
@distributed(2)
def test_every_optimizer_of_torchs_that_works_by_element(world, foreach):
    """In bf16, where nearly every kernel rounds a tensor's last elements otherwise."""

    class Optimized(InBFloat16):
        per_step, count = 2, 4

        def build(self):
            return nn.ParameterList(torch.randn(11, WIDTH) for _ in kinds)

        def optimize(self):
            pairs = zip(kinds, self.model, strict=True)
            return [getattr(torch.optim, kind)([one], 0.3, foreach=foreach) for kind, one in pairs]

        def loss(self, batch):
            return sum((batch @ weight.T).square().mean() for weight in self.model)

    kinds = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD"]
    assert_as_alone(world, Optimized)


class Sparse(Trial):
    """One table says that it is sparse, and the other shows it only by its gradient."""

    def build(self):
        model = nn.ModuleDict({"table": nn.Embedding(9, 40, sparse=True)})
        model.bare = nn.Parameter(torch.randn(9, 40))
        return model

    def optimize(self):
        return torch.optim.SparseAdam(list(self.model.parameters()), 0.1)

    def loss(self, batch):
        rows = batch[:, :3].abs().mul(3).long() % 9
        found = self.model["table"](rows) * F.embedding(rows, self.model.bare, sparse=True)
        return (found.sum(1)[:, :WIDTH] - batch).square().mean()


@distributed(3)
def test_sparse_gradients(world):
    assert_as_alone(world, Sparse, UNSHARDED)


@pytest.mark.parametrize("trial", [Sparse, Penalties, Recalibrated])
@distributed(2)
def test_a_script_gives_the_defaults_result_to_rounding(world, trial):
    """These take other paths than the default even on one process, so equal bits prove little."""
    wide = type("Wide", (trial,), {"dtype": torch.float64})
    (want := wide(world.alone, DDP(), bitwise=False)).run()
    (got := wide(world, DDP() if trial is Sparse else FSDP())).run()
    weights = got.engine.weights()
    if world.is_main:
        assert_same(weights, want.engine.weights(), 1e-7)


def test_on_grids_of_one_tensor_size():
    def train(world):
        class Even(Trial):
            def build(self):
                return Stack(lambda: Block(hidden=52))

        plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        strategies = DDP(tensor_plan=plan), FSDP(tensor_plan=plan)
        return [Even(world.grid(tensor=2), strategy).run() for strategy in strategies]

    want = run(2, train)[0][0]
    for got in run(4, train)[0]:
        assert_same_bits(got, want)


def test_across_restarts_that_change_the_count_and_the_strategy(tmp_path):
    class Long(Normed):
        count = 23

    def train(world, strategy, folder, stop):
        trial = Long(world, strategy, precision="bf16")
        state = {"engine": trial.engine, "steps": trial.steps}
        checkpoints = paceline.Checkpoints(world, folder, state)
        with warnings.catch_warnings(action="error"):
            checkpoints.load()
        for step in trial.steps:
            trial.train(step)
            if step.index == stop:
                checkpoints.save(stop)
                break
        checkpoints.wait()
        state = trial.engine.state_dict() if world.size == 1 else {}
        return trial.log, bits_of([state.get("model"), state.get("optimizers")])

    want_log, want = run(1, train, DDP(), tmp_path / "whole", None)[0]
    log = []
    for count, name, stop in (3, "fsdp", 0), (2, "sharded", 2), (2, "fsdp", 3), (1, "ddp", None):
        part, got = run(count, train, STRATEGIES[name], tmp_path / "parts", stop)[0]
        log += part
    assert_same_bits(got, want)
    assert_same_bits(bits_of(log), bits_of(want_log))


@distributed(2)
def test_a_step_that_fails_on_all_leaves_nothing_behind(world):
    class Failing(Trial):
        def train(self, step):
            def loss(batch):
                calls.append(None)
                return self.loss(batch) if len(calls) < 2 else 1 / 0

            calls, draws = [], self.engine.state_dict()["draws"]
            if step.index == 1:
                with pytest.raises(ZeroDivisionError):
                    self.engine.backward(loss, step)
                self.engine.load_state_dict(self.engine.state_dict() | {"draws": draws})
            super().train(step)

    want = Trial(world.alone, DDP()).run()
    for name, strategy in STRATEGIES.items():
        got = Failing(world, strategy).run()
        if world.is_main:
            assert_same_bits(got, want, name)


@distributed(2)
def test_the_engine_takes_the_threads_to_one_and_the_script_may_raise_them(world):
    class Threaded(Large, InBFloat16):
        def optimize(self):
            return torch.optim.SGD(self.model.parameters(), 0.3, weight_decay=0.3)

        def run(self):
            assert torch.get_num_threads() == 1 and torch.are_deterministic_algorithms_enabled()
            torch.set_num_threads(2)
            return super().run()

    torch.set_num_threads(3)
    assert_as_alone(world, Threaded)


@distributed(1)
def test_a_resume_with_other_kernels_warns(world, tmp_path):
    engine = Trial(world, DDP()).engine
    checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": engine})
    checkpoints.save(0)
    torch.set_num_threads(2)
    with pytest.warns(UserWarning, match="number of threads: saved with 1, now 2\nTo keep"):
        checkpoints.load()
    state = engine.state_dict()
    assert torch.__version__ in state["bitwise"]["torch"]
    assert state["bitwise"]["device"].startswith(world.device.type)
    state["bitwise"] |= {"device": "cuda: A100", "torch": "2.0"}
    with pytest.warns(UserWarning, match=r"(?s)device: saved with cuda: A100.*torch: saved with 2"):
        engine.load_state_dict(state)


def build(world, model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return paceline.Engine(world, model, optimizer, **{"bitwise": True} | options)


@distributed(1, 2)
def test_what_cannot_keep_the_bits_is_refused_and_changes_nothing(world):
    twins = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))
    twins[1].weight = nn.Parameter(twins[0].weight.t())
    cases = {
        "compression='bf16' rounds": (Stack(), {"strategy": DDP(compression="bf16")}),
        "DeepSpeed sums": (Stack(), {"strategy": paceline.DeepSpeed(ZERO)}),
        "Megatron's layers": (Stack(), {"strategy": paceline.Megatron()}),
        "blocks.0.up lies inside": (Stack(), {"strategy": FSDP(units="Linear"), "compile": True}),
        r"0 \(SyncBatchNorm\)": (nn.Sequential(nn.SyncBatchNorm(3)), {}),
        "max_norm after": (nn.Embedding(3, 3, max_norm=1.0), {}),
        "0.weight and 1.weight are two parameters": (twins, {}),
    }
    if world.device.type != "cpu":
        cases["cpu_offload=True"] = Stack(), {"strategy": FSDP(cpu_offload=True)}
    for words, (model, options) in cases.items():
        with pytest.raises(ValueError, match=f"bitwise=True cannot be kept: .*{words}"):
            build(world, model, **options)
    with pytest.raises(TypeError, match="bitwise='yes': pass True or False"):
        build(world, Stack(), bitwise="yes")
    assert not torch.are_deterministic_algorithms_enabled()


@distributed(2)
def test_processes_that_disagree_are_refused(world):
    with pytest.raises(ValueError, match="bitwise: True and False"):
        build(world, Stack(), bitwise=world.is_main)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "git_version", f"build{world.rank}")
        with pytest.raises(ValueError, match=r"torch: process 0 has .*build0.*process 1 .*build1"):
            build(world, Stack())


@distributed(1, 2)
def test_reading_ones_own_is_refused(world):
    engine = build(world, model := Stack())
    stream = iter(torch.ones(4, 2, WIDTH))
    step = next(iter(paceline.Steps(world, stream, batches_per_step=2, reading="own")))
    with pytest.raises(ValueError, match="each process reads its own share"):
        engine.backward(lambda batch: model(batch).mean(), step)


@distributed(1, 2)
def test_a_write_to_another_engines_buffers_is_refused(world):
    critic = nn.Sequential(
        nn.BatchNorm1d(3), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))
    )
    build(world, critic)
    engine, batches = build(world, model := Stack()), list(torch.randn(2, 4, WIDTH))
    with pytest.raises(ValueError, match=r"changes 1\.\S+_u, \S+_v in another engine's model"):
        engine.backward(lambda batch: critic(model(batch)).mean(), world.split(batches))
    critic[1].eval()
    engine.backward(lambda batch: critic(model(batch)).mean(), world.split(batches))


@pytest.mark.parametrize("name", ["running", "head.bias"])
@distributed(1, 2)
def test_a_write_that_builds_on_the_last_is_refused(world, name):
    model = seeded(Stack, torch.float32)
    model.register_buffer("running", torch.zeros(3))
    engine = build(world, model)

    def loss(batch):
        model.state_dict()[name].mul_(0.9).add_(batch[0, :3])
        return model(batch).mean()

    with pytest.raises(ValueError, match=f"cannot be kept: .* changes .*{name}"):
        engine.backward(loss, world.split(list(torch.randn(4, 2, WIDTH))))
        engine.weights()
