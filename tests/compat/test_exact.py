"""`install(exact=True)`: hand-written loops give one result on any number of processes."""

import contextlib
import copy
import functools
import itertools
import math
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

from paceline import compat
from paceline.compat import Accelerator
from paceline.compat.shim import finder
from tests.compat.support import Stream, assert_weights, loader, loss_of, network, whole
from tests.harness import distributed, run

STEP = 6  # Batches, over all processes. Of 21 samples in twos, the second step has five.
FSDP = {"fsdp_plugin": compat.FullyShardedDataParallelPlugin(fsdp_version=2)}


@contextlib.contextmanager
def exactly(*allowed):
    """Any warning fails, unless it matches one of these."""
    sys.meta_path.append(installed := finder._Finder(exact=True))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "exact=True")
            for pattern in allowed:
                warnings.filterwarnings("ignore", pattern)
            compat.set_seed(0)
            yield
    finally:
        sys.meta_path.remove(installed)
        compat.AcceleratorState._reset_state()


def assert_alike(script, *args, counts=(2, 3)):
    """Every process of every count returns what a lone one does."""

    def call(world, *args):
        with exactly():
            return script(world, *args)

    [expected] = run(1, call, *args)
    for count in counts:
        for found in run(count, call, *args):
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-10, check_device=False)
    return expected


class Augmented(Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        row = torch.arange(4.0).double().add(index).sin() + 0.1 * torch.randn(4)
        return row, row.sum(0, keepdim=True).cos()


def noisy(norm=False):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh()) for _ in range(2)]
    first = [nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten()] * norm
    return nn.Sequential(*first, *blocks, nn.Linear(4, 1)).double()


def start(world, model, batches, **options):
    accelerator = Accelerator(**{"gradient_accumulation_steps": STEP // world.size} | options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return accelerator, *accelerator.prepare(model, optimizer, batches)


def train(accelerator, model, optimizer, batches, after=lambda: None):
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, (x + torch.randn_like(x), y)))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            after()


def evaluate(accelerator, model, batches):
    model.eval()
    with torch.no_grad():
        found = [accelerator.gather_for_metrics(model(x) - y) for x, y in batches]
    model.train()
    return torch.cat(found).cpu()


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "workers", "stream", "dispatched", "short"])
def test_training_and_evaluation_with_noise_everywhere(kind):
    def script(world):
        rows = list(loader(3 if kind == "short" else 21).dataset)
        data = {"stream": Stream(rows), "dispatched": Stream(rows), "short": rows}
        shuffled = {} if kind in data else {"shuffle": True, "num_workers": kind == "workers"}
        config = compat.DataLoaderConfiguration(dispatch_batches=kind == "dispatched")
        batches = DataLoader(data.get(kind, Augmented()), 2, **shuffled)
        options = {"dataloader_config": config} | (FSDP if kind == "fsdp" else {})
        accelerator, model, *_ = parts = start(world, noisy(norm=True), batches, **options)
        held_out, scores = accelerator.prepare(loader(7)), []
        for _ in range(2):
            train(*parts)
            scores.append(evaluate(accelerator, model, held_out))
        return whole(model), scores, torch.rand(1)

    assert assert_alike(script)[1][0].shape == (7, 1)


def plain_weights(per_step, divisor=None):
    model, batches = network(), list(loader(21))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in (batches[at : at + per_step] for at in range(0, len(batches), per_step)):
        (sum(loss_of(model, batch) for batch in step) / (divisor or len(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("options", [{}, FSDP], ids=["ddp", "fsdp"])
@distributed(1, 2, 3)
def test_a_short_step_is_a_true_mean(world, options):
    with exactly():
        accelerator, model, optimizer, batches = start(world, network(), loader(21), **options)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        assert_weights(model, plain_weights(STEP))


@pytest.mark.parametrize("per_step", [3, 6])
@distributed(1, 3)
def test_a_loop_that_accumulates_by_itself_keeps_its_divisor(world, per_step):
    with exactly():
        accelerator, model, optimizer, batches = start(
            world, network(), loader(21), gradient_accumulation_steps=1
        )
        rounds, length = per_step // world.size, len(batches)
        for count, batch in enumerate(batches, 1):
            loss = loss_of(model, batch)
            accelerator.backward(loss / rounds if rounds > 1 else loss)
            if count == length or count % rounds == 0:
                optimizer.step()
                optimizer.zero_grad()
        assert_weights(model, plain_weights(per_step, per_step))


@pytest.mark.parametrize("per_step", [3, 6])
def test_a_loop_that_reads_ahead_and_counts_its_tokens(per_step):
    def script(world):
        tokens = torch.randint(5, (21, 4), generator=torch.Generator().manual_seed(0))
        rows = [{"input": row, "labels": row.masked_fill(row == 0, -100)} for row in tokens]
        model = nn.Sequential(nn.Embedding(5, 6), nn.Dropout(0.3), nn.Linear(6, 5)).double()
        rounds = per_step // world.size
        accelerator, model, optimizer, batches = start(
            world, model, DataLoader(rows, 2), gradient_accumulation_steps=rounds
        )
        stream, counts = iter(batches), []
        while step := list(itertools.islice(stream, rounds)):
            counts.append(accelerator.gather(sum((one["labels"] >= 0).sum() for one in step)).sum())
            for batch in step:
                with accelerator.accumulate(model):
                    logits = model(batch["input"]).transpose(1, 2)
                    loss = nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
                    accelerator.backward(loss * per_step / counts[-1])
                    optimizer.step()
                    optimizer.zero_grad()
        assert sum(counts) == (tokens > 0).sum()
        return whole(model), counts

    assert_alike(script, counts=(3,))


def test_batches_that_are_fetched_early_or_skipped_keep_their_draws():
    def script(world, habit):
        batches = DataLoader(list(loader(24)), batch_size=None)  # It holds its tensors for good.
        accelerator, model, optimizer, batches = start(
            world, noisy(), batches, gradient_accumulation_steps=1
        )
        rounds, stream = STEP // world.size, iter(batches)
        if habit == "early":
            stream = (now for now, _ in itertools.pairwise(itertools.chain(stream, [None])))
        for count, batch in enumerate(stream):
            if count < rounds and habit == "skipping":
                continue
            accelerator.backward(loss_of(model, batch) / rounds)
            if count == rounds - 1:
                optimizer.zero_grad()
        optimizer.step()
        return whole(model)

    plain, *others = (assert_alike(script, one, counts=(2,)) for one in ("", "skipping", "early"))
    torch.testing.assert_close(others, [plain, plain], rtol=0, atol=1e-10)


def test_a_dummy_batch_reaches_no_parameter():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(1, 1).double() for _ in range(3))

        def forward(self, x):
            return self.heads[int(x)](x.double()).square().sum()

    def script(world, options):
        # The last step's dummy is a copy of its only batch, whose loss is not finite elsewhere.
        accelerator = Accelerator(gradient_accumulation_steps=2 // world.size, **options)
        model = Heads()
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader([0, 1, 2]))
        for x in batches:
            with accelerator.accumulate(model):
                is_dummy = world.rank == 1 and x == 2
                accelerator.backward(model(x - 2) * math.inf if is_dummy else model(x))
                optimizer.step()
                optimizer.zero_grad()
        return whole(model)

    unwrapped = compat.FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="NO_WRAP")
    for options in {}, {"fsdp_plugin": unwrapped}:
        assert_alike(script, options, counts=(2,))


def warmed(step, *, num_warmup_steps, num_training_steps):
    return min((step + 1) / num_warmup_steps, 1 - step / num_training_steps)


def counted_in_updates(accelerator, optimizer, *_):
    return lr_scheduler.CosineAnnealingLR(optimizer, 6)  # As many as one epoch's rounds, by chance.


def counted_when_prepared(accelerator, optimizer, _, prepared):
    in_epoch = math.ceil(len(prepared) / accelerator.gradient_accumulation_steps)
    return lr_scheduler.CosineAnnealingLR(optimizer, 3 * in_epoch)


def multiplied(accelerator, optimizer, *_):
    return lr_scheduler.CosineAnnealingLR(optimizer, 3 * accelerator.num_processes * 2)


def multiplied_for_a_function(accelerator, optimizer, *_):
    total = 6 * accelerator.num_processes
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)


def counted_in_samples(accelerator, optimizer, *_):
    total_batch_size = 2 * accelerator.gradient_accumulation_steps * accelerator.num_processes
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step * total_batch_size / 72)


def counted_unsharded(accelerator, optimizer, batches, _):
    """As transformers' examples do."""
    rule = functools.partial(
        warmed,
        num_warmup_steps=2 * accelerator.num_processes,
        num_training_steps=3 * math.ceil(batches / accelerator.gradient_accumulation_steps),
    )
    return lr_scheduler.LambdaLR(optimizer, rule)


@pytest.mark.parametrize(
    ("build", "last_rate"),
    [
        *((one, 0.025) for one in (counted_in_updates, counted_when_prepared, multiplied)),
        *((one, 0.1 / 3) for one in (multiplied_for_a_function, counted_in_samples)),
        (counted_unsharded, 0.1 / 3),
    ],
)
def test_a_schedule_gives_the_rates_of_one_process(tmp_path, build, last_rate):
    def script(world):
        warnings.filterwarnings("ignore", ".*length, 18, seems to .* It is taken as 6 updates")
        accelerator = Accelerator(gradient_accumulation_steps=STEP // world.size)
        model, batches = noisy(), loader(21)
        unsharded = len(batches) if build is counted_unsharded else None
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        _, optimizer, batches = parts = accelerator.prepare(model, optimizer, batches)
        schedule = accelerator.prepare(build(accelerator, optimizer, unsharded, batches))
        for _ in range(2):
            train(accelerator, *parts, after=schedule.step)
        accelerator.load_state(accelerator.save_state(tmp_path / str(world.size)))
        return whole(model), schedule.get_last_lr()

    assert assert_alike(script, counts=(3,))[1] == [pytest.approx(last_rate)]


def test_work_beside_an_uneven_last_batch_has_every_process():
    def script(world):
        accelerator, model, *_ = parts = start(world, noisy(), loader(21))
        held_out, seen = accelerator.prepare(DataLoader(range(6))), []

        def after():
            if accelerator.gradient_state.end_of_dataloader:
                seen.append(torch.randn(()))
                seen.append(accelerator.reduce(sum(one.sum() for one in held_out)))

        def split():
            if accelerator.gradient_state.end_of_dataloader:
                with accelerator.split_between_processes(list(range(6))) as own:
                    seen.append(torch.tensor(compat.gather_object(own)))

        train(*parts, after=after)
        train(*parts, after=split)
        return seen, whole(model)

    assert assert_alike(script, counts=(3,))[0][1] == 15


def test_an_iterator_that_rests_on_a_dummy_batch_takes_no_gradient_away():
    def script(world):
        accelerator, model, *_ = parts = start(world, noisy(), loader(24))
        held = iter(accelerator.prepare(loader(2)))
        with torch.no_grad():
            for x, _ in itertools.islice(held, 1):
                accelerator.gather(model(x))
        train(*parts)
        held.close()
        return whole(model)

    assert_alike(script, counts=(3,))


@distributed(3)
def test_a_collective_of_torchs_own_before_backward_and_a_copied_loader(world):
    with exactly():
        accelerator, model, _, batches = start(world, network(), loader(8))
        batches = copy.deepcopy(batches)
        assert len(batches) == 2
        for batch in batches:
            torch.distributed.all_reduce(count := torch.ones(1, device=world.device))
            accelerator.backward(loss_of(model, batch))
        assert count == 3


def test_fp16_skips_the_same_updates():
    def script(world):
        accelerator = Accelerator(
            mixed_precision="fp16", gradient_accumulation_steps=3 // world.size
        )
        model = nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches = DataLoader(torch.tensor([2.0, 8.0]).repeat_interleave(3)[:, None])
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        skipped = []
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).mean())
                optimizer.step()
                optimizer.zero_grad()
            skipped += [optimizer.step_was_skipped] * accelerator.sync_gradients
        return skipped

    assert assert_alike(script, counts=(3,)) == [False, True]


@pytest.mark.parametrize("stateful", [False, True])
def test_a_run_resumes_in_mid_epoch_on_another_count(tmp_path, stateful):
    def part(world, resumes, stops):
        with exactly(), warnings.catch_warnings(action="ignore"):
            config = compat.DataLoaderConfiguration(use_stateful_dataloader=stateful)
            batches = DataLoader(Augmented(), 2, shuffle=True)
            accelerator, model, optimizer, batches = start(
                world, noisy(), batches, dataloader_config=config
            )
            rounds = STEP // world.size
            if resumes:
                accelerator.load_state(tmp_path)
                rest = accelerator.skip_first_batches(batches, 0 if stateful else rounds)
                train(accelerator, model, optimizer, rest)
            for epoch in range(2 * resumes, 3):
                if stops and epoch == 1:
                    train(
                        accelerator,
                        model,
                        optimizer,
                        itertools.islice(held := iter(batches), rounds),
                    )
                    accelerator.save_state(tmp_path)
                    return held.close()
                train(accelerator, model, optimizer, batches)
            return whole(model)

    [expected] = run(1, part, False, False)
    run(2, part, False, True)
    torch.testing.assert_close(run(3, part, True, False)[0], expected, rtol=0, atol=1e-10)


def test_loaders_side_by_side_shuffle_apart_and_anew():
    def script(world):
        accelerator = Accelerator()
        pair = accelerator.prepare(*(DataLoader(range(12), 2, shuffle=True) for _ in "ab"))
        passes = [
            [accelerator.gather(torch.stack(x, 1)) for x in zip(*pair, strict=False)] for _ in "ab"
        ]
        return torch.stack([torch.cat(one) for one in passes]).cpu()

    orders = assert_alike(script).transpose(1, 2).flatten(0, 1).tolist()
    assert len(set(map(tuple, orders))) == 4


def test_an_optimizer_that_draws_keeps_the_replicas_alike():
    class Langevin(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(torch.randn_like(parameter) - parameter.grad, alpha=0.01)

    def script(world):
        accelerator, model = Accelerator(gradient_accumulation_steps=STEP // world.size), noisy()
        parts = accelerator.prepare(model, Langevin(model.parameters()), loader(21))
        train(accelerator, *parts)
        copy.deepcopy(parts[0])(torch.ones(2, 4, dtype=torch.float64, device=world.device))
        return whole(model)

    assert_alike(script, counts=(3,))


@distributed(2)
def test_what_cannot_hold_is_said(world):
    def warns(text):
        return pytest.warns(UserWarning, match=text) if world.is_main else contextlib.nullcontext()

    with exactly():
        with pytest.raises(ValueError, match="split_batches=True changes each process's batch"):
            Accelerator(split_batches=True).prepare(loader(8))
        sampler = torch.utils.data.DistributedSampler(range(8), 2, world.rank)
        with warns("split between the processes already"):
            Accelerator().prepare(DataLoader(range(8), sampler=sampler))

        plugin = compat.GradientAccumulationPlugin(num_steps=4, sync_with_dataloader=False)
        options = {"gradient_accumulation_steps": 1, "gradient_accumulation_plugin": plugin}
        accelerator, model, optimizer, batches = parts = start(
            world, noisy(norm=True), loader(10), **options
        )
        with warns("would fill it from the next epoch"):
            train(*parts)
        with warns("BatchNorm runs again after"):
            for batch in itertools.islice(batches, 1):
                for _ in range(2):
                    accelerator.backward(loss_of(model, batch))
        with warns("under LocalSGD"):
            compat.LocalSGD(accelerator, model, 2)
        with warns("outside any loop"):
            accelerator.backward(model(torch.randn(2, 4).double().to(world.device)).sum())
        with warns("BatchNorm's statistics changed without"):
            [model(x) for x, _ in batches]

        accelerator, model, optimizer, batches = start(
            world, network(), loader(21), gradient_accumulation_steps=1
        )
        with warns("divides this short step's loss by its own"):
            for count, batch in enumerate(batches):
                accelerator.backward(loss_of(model, batch) / (4 if count < 4 else len(batches) - 4))
                if count in (3, 5):
                    optimizer.step()

        total = 3 * len(unsharded := loader(21))
        early = lr_scheduler.LambdaLR(optimizer.optimizer, lambda step: 1 - step / total)
        with pytest.warns(UserWarning, match="seems to count the batches of a loader before"):
            _, early = accelerator.prepare(unsharded, early)
        assert early.steps_per_update == 2
