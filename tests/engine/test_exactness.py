"""Training against a plain loop, for models that are awkward to spread."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline import DDP, FSDP, Engine, Loss
from tests.conformance import Run, Subject, reference
from tests.harness import distributed, run
from tests.reference import WIDTH, Block, assert_same, seeded, sentences, windows

both = pytest.mark.parametrize("strategy", [DDP(), FSDP()], ids=["ddp", "fsdp"])
every = pytest.mark.parametrize(
    "strategy",
    [DDP(), DDP(sync_each_batch=True, bucket_mb=0.0005), FSDP(), FSDP(sync_each_batch=True)],
    ids=["ddp", "ddp each", "fsdp", "fsdp each"],
)


def features(*sizes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(size, WIDTH, generator=generator, dtype=torch.float64) for size in sizes]


def steps_of(world, batches, per_step, **options):
    with warnings.catch_warnings(action="ignore"):
        return paceline.Steps(world, batches, batches_per_step=per_step, **options)


def plain_backward(loss_fn, window, size=len):
    """A batch at a time, which is what BatchNorm sees on one process."""
    total = sum(map(size, window))
    for batch in window:
        (loss_fn(batch) * size(batch) / total).backward()


def assert_weights(world, engine, model):
    got = engine.weights()
    assert_same(got, dict(model.state_dict()) if world.is_main else {})


def compare(world, strategy, build, loss, batches, per_step, optimize=None, size=len):
    optimize = optimize or (lambda model: torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3))
    plain, model = seeded(build), seeded(build, seed=world.rank)
    optimizer = optimize(plain)
    for window in windows(batches, per_step):
        plain_backward(lambda batch: loss(plain, batch), window, size)
        optimizer.step()
        optimizer.zero_grad()
    engine = Engine(world, model, optimize(model), strategy=strategy)
    for step in steps_of(world, batches, per_step):
        engine.backward(lambda batch: Loss(loss(model, batch), size(batch)), step)
        engine.step()
    assert_weights(world, engine, plain)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


def energy(model, batch):
    return model(batch).square().mean()


@settings(max_examples=25)
@given(
    samples=st.integers(1, 30),
    batch_size=st.integers(1, 7),
    per_step=st.integers(1, 7),
    processes=st.integers(1, 3),
    strategy=st.builds(
        lambda kind, each: kind(sync_each_batch=each), st.sampled_from([DDP, FSDP]), st.booleans()
    ),
)
def test_any_sizes_match_a_plain_loop(samples, batch_size, per_step, processes, strategy):
    def train(world):
        subject, loader = Subject(world, strategy), DataLoader(sentences(samples), batch_size)
        ours = Run(subject, clip_norm=2.0)
        ours.train(ours.steps(loader, per_step))
        ours.assert_weights(reference(subject, windows(loader, per_step), 2.0)[0].state_dict())

    run(processes, train)


class Routed(nn.Module):
    """Its first head serves batches of one size only, and its third none."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.blocks[1].spare = nn.Parameter(torch.ones(3))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 2) for _ in range(3))

    def forward(self, batch):
        return self.heads[0 if len(batch) == 3 else 1](self.blocks(batch))


@every
@distributed(2, 3)
def test_unused_parameters_behave_as_on_one_process(world, strategy):
    # AdamW would decay a parameter that was given a zero gradient in place of none.
    compare(world, strategy, Routed, energy, features(3, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3), 4)


class OtherMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def encode(self, batch):
        return self.blocks[1](self.blocks[0](batch + self.offset))


@every
@distributed(2)
def test_any_method_may_be_used_more_than_once(world, strategy):
    def loss(model, batch):
        with torch.no_grad():
            target = model.encode(-batch)
        return F.mse_loss(model.encode(model.encode(batch)), target) + model.offset.square().sum()

    compare(world, strategy, OtherMethods, loss, features(2, 3, 4, 2, 1), 3)


def normed(momentum):
    shared = nn.BatchNorm1d(WIDTH, momentum=momentum)
    frozen = nn.BatchNorm1d(WIDTH, momentum=momentum).eval()
    last = nn.BatchNorm1d(WIDTH, momentum=0.3)
    return nn.Sequential(Block(), shared, Block(), shared, frozen, nn.Tanh(), last, Block())


@both
@pytest.mark.parametrize("momentum", [0.1, 1.0, None])
@distributed(2, 3)
def test_batch_norm_statistics_come_out_as_on_one_process(world, strategy, momentum):
    def loss(model, batch):  # One layer runs once more for some batches.
        return energy(model, model[1](batch) if len(batch) == 3 else batch)

    compare(world, strategy, lambda: normed(momentum), loss, features(4, 3, 5, 6, 3, 4), 5)


@distributed(2)
def test_sparse_gradients(world):
    def build():
        return nn.Sequential(nn.Embedding(9, WIDTH, sparse=True), Block())

    def optimize(model):
        return torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3)

    with torch.sparse.check_sparse_tensor_invariants():
        compare(
            world, DDP(), build, energy, list(torch.arange(10).remainder(7).split(2)), 2, optimize
        )


@distributed(2)
def test_channels_last_and_mixed_dtypes(world):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
            self.phase = nn.Parameter(torch.randn(3))

        def to(self, dtype):
            self.conv.to(dtype)
            self.phase = nn.Parameter(torch.polar(torch.ones(3), self.phase.data).cdouble())
            return self

        def forward(self, batch):
            return (self.conv(batch.view(-1, 2, 2, 2)).flatten(1) * self.phase).real

    compare(world, DDP(), Mixed, energy, features(2, 3, 4), 2)


@both
@distributed(2)
def test_several_optimizers_that_already_have_state(world, strategy):
    batches = features(2, 3, 4, 2)

    def start():
        model = seeded(lambda: nn.Sequential(Block(), Block()))
        optimizers = [
            torch.optim.Adam(model[0].parameters(), 0.05, eps=1e-3),
            torch.optim.SGD(model[1].parameters(), 0.05, momentum=0.9),
        ]
        schedulers = [torch.optim.lr_scheduler.StepLR(one, 1, 0.5) for one in optimizers]
        plain_step(model, optimizers + schedulers, batches[:1])
        return model, optimizers, schedulers

    def plain_step(model, steppers, window):
        plain_backward(lambda batch: energy(model, batch), window)
        for stepper in steppers:
            stepper.step()
        model.zero_grad()

    plain, optimizers, schedulers = start()
    for window in windows(batches, 2):
        plain_step(plain, optimizers + schedulers, window)
    model, optimizers, schedulers = start()
    engine = Engine(world, model, optimizers, schedulers, strategy=strategy)
    for step in steps_of(world, batches, 2):
        engine.backward(lambda batch: energy(model, batch), step)
        engine.step()
    assert_weights(world, engine, plain)


@both
@distributed(2)
def test_layers_may_be_unfrozen_during_the_run(world, strategy):
    def build():
        return nn.Sequential(Block().requires_grad_(False), Block())

    plain, model, batches = seeded(build), seeded(build), features(2, 3, 4, 2, 3, 2)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    engine = Engine(world, model, torch.optim.SGD(model.parameters(), 0.1), strategy=strategy)
    for step, window in zip(steps_of(world, batches, 2), windows(batches, 2), strict=True):
        plain_backward(lambda batch: energy(plain, batch), window)
        optimizer.step()
        optimizer.zero_grad()
        engine.backward(lambda batch: energy(model, batch), step)
        engine.step()
        for one in (plain, model):
            one[0].requires_grad_(step.index == 0)
    assert_weights(world, engine, plain)


def whole_gradients(model):
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]


@every
@distributed(1, 2)
def test_each_backward_adds_its_own_mean(world, strategy):
    plain, model = (seeded(lambda: nn.Sequential(Block(), Block())) for _ in range(2))
    engine = Engine(world, model, torch.optim.SGD(model.parameters(), 1.0), strategy=strategy)
    for window in (features(2, 3, 4), features(5)):
        plain_backward(lambda batch: energy(plain, batch), window)
        engine.backward(lambda batch: energy(model, batch), world.split(window))
        assert_same(whole_gradients(model), whole_gradients(plain))
    for one in (plain, model):
        one[0].up.weight.grad = None
        one[0].up.bias.grad = 2 * one[0].up.bias.grad
        one[1].up.bias.grad.zero_()
    norm = nn.utils.get_total_norm([p.grad for p in plain.parameters() if p.grad is not None])
    torch.optim.SGD(plain.parameters(), 1.0).step()
    assert_same(engine.step().grad_norm, norm)
    assert_weights(world, engine, plain)
    assert all(parameter.grad is None for parameter in model.parameters())


@distributed(1, 2, 3)
def test_a_schedule_gives_the_same_rates(world):
    def rates(train):
        model = seeded(Block)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        return [optimizer.param_groups[0]["lr"] for _ in train(model, optimizer, scheduler)]

    def plain(model, optimizer, scheduler):
        return ((optimizer.step(), scheduler.step()) for _ in range(12))

    def ours(model, optimizer, scheduler):
        engine = Engine(world, model, optimizer, scheduler)
        for step in steps_of(world, features(*[2] * 18), 6, epochs=4):
            engine.backward(lambda batch: energy(model, batch), step)
            yield engine.step()

    assert rates(ours) == rates(plain)


def generator():
    return nn.Sequential(Block(), nn.BatchNorm1d(WIDTH), Block())


def critic():
    return nn.Sequential(Block(), nn.BatchNorm1d(WIDTH), Block(), nn.Linear(WIDTH, 1))


@pytest.mark.parametrize("kinds", [(DDP, DDP), (DDP, FSDP), (FSDP, DDP), (FSDP, FSDP)], ids=str)
@distributed(2, 3)
def test_a_gan_whose_losses_pass_through_each_other(world, kinds):
    batches = features(4, 3, 5, 4, 3)

    def start():
        models = seeded(generator), seeded(critic, seed=1)
        fake, judge = models
        losses = (
            lambda real: F.softplus(-judge(fake(real.sin()))).mean(),
            lambda real: F.softplus(judge(fake(real.sin()))).mean() - judge(real).tanh().mean(),
        )
        return models, [torch.optim.SGD(model.parameters(), 0.1) for model in models], losses

    plain, optimizers, losses = start()
    for window in windows(batches, 4):
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            plain_backward(loss, window)
            optimizer.step()
    models, optimizers, losses = start()
    engines = [
        Engine(world, model, optimizer, strategy=kind())
        for model, optimizer, kind in zip(models, optimizers, kinds, strict=True)
    ]
    for step in steps_of(world, batches, 4):
        for engine, loss in zip(engines, losses, strict=True):
            engine.backward(loss, step)
            engine.step()
            assert all(p.grad is None for model in models for p in model.parameters())
    for engine, model in zip(engines, plain, strict=True):
        assert_weights(world, engine, model)


@pytest.mark.parametrize("strategy", [DDP(), DDP(sync_each_batch=True, bucket_mb=0.0005)], ids=str)
@distributed(2, 3)
def test_a_student_of_a_sharded_teacher(world, strategy):
    plain_teacher = seeded(lambda: nn.Sequential(Block(), Block(), nn.Linear(WIDTH, WIDTH)), seed=5)
    teacher = copy.deepcopy(plain_teacher)
    Engine(world, teacher, strategy=FSDP())
    students = []

    def loss(model, batch):
        students.append(model)
        with torch.no_grad():
            target = (plain_teacher if model is students[0] else teacher)(batch)
        return F.mse_loss(model(batch), target)

    compare(world, strategy, generator, loss, features(4, 3, 5, 4), 3)
    assert len(students) == 4 + -(-3 // world.size) + 1, "idle processes ran a stand-in"


@distributed(2)
def test_no_dummy_batch_runs_unless_the_function_runs_a_sharded_model(world):
    Engine(world, seeded(generator), strategy=FSDP())
    model, calls = seeded(Block), []
    engine = Engine(world, model)
    engine.backward(lambda batch: calls.append(1) or energy(model, batch), world.split(features(2)))
    list(engine.predict(calls.append, features(2)))
    assert len(calls) == (2 if world.is_main else 0)


@both
@distributed(2, 3)
def test_dropout_follows_the_batch(world, strategy):
    def train(group, predicts):
        paceline.seed(group, 4)
        model = nn.Sequential(Block(), nn.Dropout(0.5), Block()).double()
        engine = Engine(group, model, torch.optim.SGD(model.parameters(), 0.1), strategy=strategy)
        before, losses = torch.get_rng_state(), []
        for step in steps_of(group, features(3) * 5, 4):
            if predicts:
                list(
                    engine.predict(
                        lambda batch: model(batch + torch.randn_like(batch)), features(2)
                    )
                )
            losses += [engine.backward(lambda b: energy(model, b), step).loss for _ in range(2)]
            engine.step()
        assert torch.equal(torch.get_rng_state(), before)
        return losses

    alone = train(world.alone, predicts=False)
    assert alone[0] != alone[1], "a repeated call draws afresh"
    assert_same(train(world, predicts=True), alone)


@both
@distributed(2)
def test_other_buffers_follow_the_main_process(world, strategy):
    class Remembering(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.tensor(False))
            self.register_buffer("last", torch.zeros(WIDTH))

        def forward(self, batch):
            self.seen, self.last = torch.tensor(world.is_main, device=batch.device), batch[0]
            return super().forward(batch)

    model, batches = seeded(Remembering), features(2, 2)
    engine = Engine(world, model, strategy=strategy)
    engine.backward(lambda batch: energy(model, batch), world.split(batches))
    assert_same([model.seen, model.last], [torch.tensor(True), features(2, 2)[0][0]], 0)
    assert_same(batches, features(2, 2), 0)


@distributed(2)
def test_a_model_that_only_an_idle_process_still_holds_is_left_alone(world):
    lingering = seeded(generator)
    Engine(world, lingering)
    if world.is_main:
        del lingering
    gc.collect()
    compare(world, FSDP(), generator, energy, features(3), 1)
