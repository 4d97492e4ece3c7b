"""DDP's fields: the sharded optimizer, compression and the bucket size."""

import copy
import gc
import math
import time
from dataclasses import make_dataclass

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

import paceline
from paceline import DDP, FSDP
from paceline.group import OutOfStepError
from paceline.parallel.ddp.sharded_optimizer import SavedShare, Share
from tests.conformance import CHECKS, Run, Subject, batches_of, reference
from tests.harness import distributed, run
from tests.reference import WIDTH, Block, assert_same, seeded, windows

SHARDED = DDP(shard_optimizer=True)
TINY_BUCKETS = 1e-3


@pytest.mark.parametrize("check", CHECKS)
@distributed(2, 3)
def test_a_sharded_optimizer_conforms(world, check, tmp_path):
    check(Subject(world, DDP(shard_optimizer=True, bucket_mb=TINY_BUCKETS)), tmp_path)


@distributed(2, machines=2)
def test_a_sharded_optimizer_conforms_over_the_network(world, tmp_path):
    for check in CHECKS:
        check(Subject(world, SHARDED, torch.float32), tmp_path)


class Awkward(nn.Module):
    """Shares that end inside a row, another memory order, and tensors that stay whole."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 7, 3).to(memory_format=torch.channels_last)
        self.mix = nn.Linear(7, 19)
        self.turned = nn.Parameter(torch.randn(11, 19).t())
        self.gain = nn.Parameter(torch.tensor([1.5]))
        self.frozen = nn.Parameter(torch.randn(100), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(100))

    def forward(self, images):
        hidden = self.mix(self.conv(images).mean((2, 3))).tanh()
        return (hidden @ self.turned * self.gain - self.frozen[:11]).square().mean()


def images(count):
    generator = torch.Generator().manual_seed(0)
    return list(torch.randn(count, 2, 5, 4, 4, dtype=torch.float64, generator=generator))


def start(build=torch.optim.AdamW, device="cpu", **options):
    model = seeded(Awkward).to(device)
    return model, build(model.parameters(), **options)


def train_plainly(model, optimizer, batches):
    for window in windows(batches, 3):
        model(torch.cat(window).to(model.gain.device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def train(world, engine, model, batches):
    for window in windows(batches, 3):
        engine.backward(model, list(world.split(window)))
        engine.step()


@distributed(3)
def test_every_elementwise_optimizer_matches_the_plain_loop(world):
    class Renamed(torch.optim.AdamW):
        pass

    names = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    cases = [(getattr(torch.optim, name), {}) for name in names] + [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {"amsgrad": True, "foreach": True}),
        (Renamed, {}),
    ]
    for build, options in cases:
        plain, plain_optimizer = start(build, world.device, **options)
        train_plainly(plain, plain_optimizer, images(9))
        model, optimizer = start(build, **options)
        train(world, paceline.Engine(world, model, optimizer, strategy=SHARDED), model, images(9))
        assert_same(model.state_dict(), plain.state_dict())


@distributed(2, 3)
def test_the_state_is_divided_in_memory(world, tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(1000, 50), nn.Linear(50, 50))  # One tensor dominates.
        optimizer = torch.optim.AdamW(model.parameters())
        engine = paceline.Engine(world, model, optimizer, strategy=SHARDED)
        return model, optimizer, engine, paceline.Checkpoints(world, tmp_path, {"engine": engine})

    def held(optimizer):
        tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    model, optimizer, engine, checkpoints = build()
    engine.backward(lambda tokens: model(tokens).mean(), [torch.arange(4)])
    engine.step()
    share = 2 * sum(parameter.nbytes for parameter in model.parameters()) / world.size
    assert 0.99 * share < held(optimizer) < 1.01 * share
    checkpoints.save(0)
    checkpoints.wait()
    _, resumed, _, checkpoints = build()
    checkpoints.load()
    assert held(resumed) == held(optimizer)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((2, SHARDED), [(3, SHARDED), (1, SHARDED), (2, DDP()), (3, FSDP())]),
        ((2, FSDP()), [(3, SHARDED)]),
        ((1, DDP()), [(2, SHARDED)]),
    ],
)
def test_a_checkpoint_crosses_process_counts_and_strategies(first, then, tmp_path):
    def part(world, strategy, resumes):
        model, optimizer = start()
        if isinstance(strategy, FSDP):  # It takes contiguous parameters only.
            for parameter in model.parameters():
                parameter.data = parameter.data.contiguous()
        engine = paceline.Engine(world, model, optimizer, strategy=strategy)
        checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": engine})
        assert checkpoints.load() == (0 if resumes else None)
        train(world, engine, model, images(12)[6:] if resumes else images(12)[:6])
        if not resumes:
            checkpoints.save(0)
            checkpoints.wait()
        del checkpoints
        gc.collect()
        return engine.weights()

    plain, optimizer = start()
    train_plainly(plain, optimizer, images(12))
    run(first[0], part, first[1], False)
    for processes, strategy in then:
        assert_same(run(processes, part, strategy, True)[0], dict(plain.state_dict()))


@distributed(2)
def test_the_users_optimizer_keeps_working(world):
    """With earlier state, a later group, hooks, `zero_grad` and a step that the user takes."""
    batches = images(12)

    def script(begin):
        model = seeded(Awkward).to(world.device)
        optimizer = torch.optim.AdamW(model.conv.parameters())
        train_plainly(model, optimizer, batches[:3])
        model.zero_grad()
        seen = []
        optimizer.register_step_post_hook(lambda *_: seen.append(model.conv.weight.sum().item()))
        backward = begin(model, optimizer)
        optimizer.add_param_group({"params": model.mix.parameters(), "lr": 0.01})
        for window in windows(batches[3:], 3):
            backward(window)
            optimizer.step()
            optimizer.zero_grad()
            assert model.conv.weight.grad is None
            assert optimizer.param_groups[0]["params"][0] is model.conv.weight
        return model.state_dict(), seen

    def plainly(model, optimizer):
        return lambda window: model(torch.cat(window).to(world.device)).backward()

    def sharded(model, optimizer):
        engine = paceline.Engine(world, model, optimizer, strategy=SHARDED)
        return lambda window: engine.backward(model, list(world.split(window)))

    assert_same(script(sharded), script(plainly))


@distributed(2)
def test_the_optimizer_loads_a_whole_state_and_its_own(world):
    plain, plain_optimizer = start()
    train_plainly(plain, plain_optimizer, images(6)[:3])
    model, optimizer = start()
    engine = paceline.Engine(world, model, optimizer, strategy=SHARDED)
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    own = copy.deepcopy(engine.state_dict())
    train(world, engine, model, images(3))
    engine.load_state_dict(own)
    train(world, engine, model, images(6)[3:])
    train_plainly(plain, plain_optimizer, images(6)[3:])
    assert_same(model.state_dict(), plain.state_dict())

    theirs = world.gather([optimizer.state_dict()["state"][0]["exp_avg"].share])[1 - world.rank]
    foreign = optimizer.state_dict()
    foreign["state"][0]["exp_avg"].share = theirs
    with pytest.raises(ValueError, match="neither whole nor this process's share"):
        optimizer.load_state_dict(foreign)


@distributed(2)
def test_a_step_that_fails_leaves_the_optimizer_its_parameters(world):
    model, optimizer = start()
    engine = paceline.Engine(world, model, optimizer, strategy=SHARDED)
    optimizer.param_groups[0]["betas"] = None
    with pytest.raises(TypeError):
        train(world, engine, model, images(3))
    held = optimizer.param_groups[0]["params"]
    assert list(map(id, held)) == list(map(id, model.parameters()))
    with pytest.raises(TypeError, match="takes no closure"):
        optimizer.step(lambda: None)
    with pytest.raises(ValueError, match="An earlier Engine has sharded this AdamW"):
        paceline.Engine(world, model, optimizer)


@distributed(2)
def test_sparse_gradients_beside_a_sharded_optimizer(world):
    def script(group, strategy):
        model = seeded(lambda: nn.Sequential(nn.Embedding(20, 8, sparse=True), nn.Linear(8, 8)))
        optimizers = [
            torch.optim.SparseAdam(model[0].parameters()),
            torch.optim.AdamW(model[1].parameters()),
        ]
        engine = paceline.Engine(group, model, optimizers, strategy=strategy)
        for _ in range(2):
            batches = list(group.split(torch.arange(8).split(2)))
            engine.backward(lambda tokens: model(tokens).square().mean(), batches)
            engine.step()
        return model.state_dict()

    assert_same(script(world, SHARDED), script(world.alone, DDP()))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(2, 5), st.randoms())
def test_shares_cover_a_tensor_once_in_any_memory_order(shape, size, random):
    order = random.sample(range(len(shape)), len(shape))
    whole = torch.arange(1, math.prod(shape) + 1).view(shape).permute(order)
    shares = [Share.of(whole, rank, size, 16) for rank in range(size)]
    if whole.numel() < 16 * size:
        assert shares == [None] * size
        return
    rebuilt = torch.zeros(whole.shape, dtype=whole.dtype)
    for share in shares:
        assert torch.equal(share.view(whole), share.take(whole.contiguous()))
        for offsets, part in SavedShare(share, share.view(whole)).shards:
            shard = zip(offsets, part.shape, strict=True)
            rebuilt[tuple(slice(start, start + length) for start, length in shard)] += part
    assert torch.equal(rebuilt, whole)


@pytest.mark.parametrize("machines", [1, 2])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_compression_sums_in_that_dtype(name, dtype, machines):
    def gradients(world):
        model, plain = seeded(Awkward), seeded(Awkward)
        strategy = DDP(compression=name, bucket_mb=TINY_BUCKETS)
        engine = paceline.Engine(world, model, strategy=strategy)
        engine.backward(model, list(world.split(images(2))))
        halves = [torch.autograd.grad(plain(x) / 2, plain.conv.weight)[0] for x in images(2)]
        assert model.conv.weight.grad.dtype == torch.float64
        assert_same(model.conv.weight.grad, sum(half.to(dtype) for half in halves).double(), 0)
        for name_, parameter in model.named_parameters():
            if parameter.grad is not None:
                assert torch.equal(parameter.grad, parameter.grad.to(dtype).double()), name_
        assert model.unused.grad is None

    run(2, gradients, machines=machines)


class Compressed(Subject):
    limit = 4e-3


@pytest.mark.parametrize(
    "strategy",
    [
        DDP(compression="bf16", bucket_mb=TINY_BUCKETS),
        DDP(compression="fp16", shard_optimizer=True, sync_each_batch=True),
    ],
    ids=["bf16", "fp16"],
)
@distributed(3)
def test_compression_conforms_to_its_rounding(world, strategy, tmp_path):
    for check in CHECKS:
        check(Compressed(world, strategy, torch.float32), tmp_path)


@distributed(2)
def test_a_gradient_too_large_for_fp16_skips_the_update(world):
    subject, batches = Subject(world, DDP(compression="fp16")), batches_of(6)
    batches[0].append(1e9)
    training = Run(subject)
    with pytest.warns(RuntimeWarning, match="skipped"):
        training.train(training.steps(batches, 2))
        training.assert_weights(reference(subject, [])[0].state_dict(), limit=0)


@distributed(2)
def test_bucket_mb_sets_how_gradients_are_grouped(world):
    def buffers(bucket_mb):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))  # 0.25 MB each.
        engine = paceline.Engine(world, model, strategy=DDP(bucket_mb=bucket_mb))
        engine.backward(lambda x: model(x).mean(), [torch.ones(1, 256)])
        return len({p.grad.untyped_storage().data_ptr() for p in model.parameters()})

    assert [buffers(size) for size in (0.25, 0.5, 25)] == [4, 2, 1]


@distributed(2, fresh=True)
def test_processes_that_disagree_on_a_field_are_told(world):
    strategy = DDP(compression="bf16" if world.rank else None)
    with pytest.raises(OutOfStepError, match=r"(?s)compression=None.*compression='bf16'"):
        paceline.Engine(world, nn.Linear(2, 2), strategy=strategy)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("bucket_mb", size) for size in (0, -1, math.nan, math.inf, "25", True, None)],
        *[("compression", name) for name in ("int8", "BF16", True, torch.bfloat16, ["bf16"])],
        ("shard_optimizer", 1),
        ("sync_each_batch", "no"),
    ],
)
def test_a_bad_field_is_refused_when_built(field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{field}="):
        DDP(**{field: value})


@distributed(1, 2)
def test_settings_that_cannot_take_effect_are_refused(world):
    model = nn.Linear(8, 8, bias=False)
    with pytest.raises(ValueError, match="no optimizer"):
        paceline.Engine(world, model, strategy=SHARDED)
    with pytest.raises(ValueError, match=r"this model's are torch\.bfloat16"):
        paceline.Engine(world, model.bfloat16(), strategy=DDP(compression="fp16"))


def test_every_field_is_set_from_a_file_and_by_flags(tmp_path):
    settings = make_dataclass("Settings", [("strategy", paceline.Strategy, DDP())])
    path = tmp_path / "run.yaml"
    path.write_text(
        "strategy: {kind: ddp, sync_each_batch: true, bucket_mb: 8, shard_optimizer: true,\n"
        "           compression: bf16}\n"
    )
    want = DDP(sync_each_batch=True, bucket_mb=8, shard_optimizer=True, compression="bf16")
    assert paceline.config.load(settings, path).strategy == want
    flags = ["--strategy.compression", "fp16", "--strategy.bucket-mb", "0.5"]
    assert paceline.config.parse(settings, flags).strategy == DDP(compression="fp16", bucket_mb=0.5)


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        raise MemoryError("as when a GPU runs out")


@distributed(2, machines=2)
def test_sums_that_a_failed_backward_began_do_not_reach_the_next(world):
    model = seeded(lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))))
    engine = paceline.Engine(world, model, strategy=DDP(bucket_mb=1e-4))
    batch = torch.ones(1, 8, dtype=torch.float64)
    want = torch.autograd.grad(model(batch.to(world.device)).mean(), model.parameters())

    def failing(batch):
        return model[1:](FailsInBackward.apply(model[0](batch))).mean() * 100

    def late_on_one(batch):
        loss = failing(batch)
        loss.register_hook(lambda _: time.sleep(0.2 * world.rank))
        return loss

    steps = iter(paceline.Steps(world, [batch] * 6, batches_per_step=2))
    engine.backward(lambda x: model(x).mean(), next(steps))
    model.zero_grad()
    with pytest.raises(MemoryError):
        engine.backward(late_on_one, next(steps))
    engine.backward(lambda x: model(x).mean(), next(steps))
    assert_same(tuple(parameter.grad for parameter in model.parameters()), want)


@distributed(1, 2)
def test_activation_checkpointing_recomputes_each_block_and_changes_nothing(world):
    def gradients(strategy):
        layers = (nn.Sequential(Block(), nn.Dropout(0.5), nn.BatchNorm1d(WIDTH)) for _ in range(2))
        model, runs = seeded(lambda: nn.Sequential(*layers)), []
        model[0][0].up.register_forward_pre_hook(lambda *_: runs.append(None))
        engine = paceline.Engine(world, model, strategy=strategy)
        batch = torch.randn(4, WIDTH, dtype=torch.float64) + world.rank
        engine.backward(lambda rows: model(rows)[0].sum(), [batch])
        return len(runs), [one.grad for one in model.parameters()], list(model.buffers())

    (once, *want), (twice, *got) = map(gradients, (DDP(), DDP(activation_checkpointing=True)))
    assert (once, twice) == (1, 2)
    assert_same(got, want, 0)
    with pytest.raises(ValueError, match="repeats no block"):
        paceline.Engine(world, Block(), strategy=DDP(activation_checkpointing=True))
