import copy
import warnings

import pytest
import torch
from torch import nn

from paceline import OutOfStepError, compat
from paceline.compat import Accelerator
from tests.compat.support import assert_weights, loader, loss_of, network, reference, whole
from tests.harness import attempt, distributed

STRATEGIES = pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])


def prepared(sharded, batches, seed=0, **options):
    plugin = compat.FullyShardedDataParallelPlugin(fsdp_version=2) if sharded else None
    accelerator = Accelerator(fsdp_plugin=plugin, **options)
    model = network(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return accelerator, *accelerator.prepare(model, optimizer, batches)


def train(accelerator, model, optimizer, batches, clip=None):
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()


@STRATEGIES
@pytest.mark.parametrize("each_batch", [False, True])
@distributed(1, 2)
def test_accumulation_and_clipping_match_a_plain_loop(world, sharded, each_batch):
    plugin = compat.GradientAccumulationPlugin(num_steps=2, sync_each_batch=each_batch)
    parts = prepared(sharded, loader(20), world.rank, gradient_accumulation_plugin=plugin)
    train(*parts, clip=0.3)
    assert_weights(parts[1], reference(loader(20), 2 * world.size, clip=0.3))


@STRATEGIES
@distributed(2)
def test_a_bare_backward_is_reduced_too(world, sharded):
    _, model, optimizer, batches = prepared(sharded, loader(12))
    for batch in batches:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert_weights(model, reference(loader(12), 2))


@STRATEGIES
@pytest.mark.parametrize("joined", [False, True])
@distributed(2, 3)
def test_uneven_batches_train_on_each_sample_once(world, sharded, joined):
    config = compat.DataLoaderConfiguration(even_batches=joined)
    accelerator, model, optimizer, batches = prepared(sharded, loader(13), dataloader_config=config)
    with accelerator.join_uneven_inputs([model], even_batches=False if joined else None):
        for _ in range(2):
            train(accelerator, model, optimizer, batches)
    epoch = list(loader(13))
    nothing = [(torch.zeros(1, 4).double(), None)] * (-len(epoch) % world.size)
    assert_weights(model, reference(2 * (epoch + nothing), world.size))


@distributed(2)
def test_a_loop_that_reads_ahead_is_told_that_the_dummy_batch_counts(world):
    config = compat.DataLoaderConfiguration(even_batches=False)
    accelerator, model, _, batches = prepared(False, loader(6), dataloader_config=config)
    stream = iter(batches)
    both = [next(stream), next(stream)]
    with pytest.warns(UserWarning, match="several batches at a time"):
        for batch in both:
            accelerator.backward(loss_of(model, batch))


@STRATEGIES
@distributed(2)
def test_two_models_under_one_accelerator(world, sharded):
    def play(prepare, backward, batches):
        first, second = network(1), nn.Sequential(nn.Linear(1, 1)).double()
        optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (first, second)]
        first, second, *optimizers = prepare(first, second, *optimizers)
        for inputs, _ in batches:
            made = first(inputs)
            for optimizer, shown in zip(optimizers[::-1], (made.detach(), made), strict=True):
                optimizer.zero_grad()
                backward(second(shown).square().mean())
                optimizer.step()
        return first, second

    accelerator = prepared(sharded, None)[0]
    found = play(accelerator.prepare, accelerator.backward, accelerator.prepare(loader(8)))
    expected = play(lambda *objects: objects, torch.Tensor.backward, loader(8, 4))
    for model, plain in zip(found, expected, strict=True):
        assert_weights(model, plain.state_dict())


@distributed(2)
def test_a_bare_backward_through_an_output_that_is_no_tensor(world):
    class Policy(nn.Linear):
        def forward(self, inputs):
            return torch.distributions.Normal(super().forward(inputs), 1.0)

    model = Accelerator().prepare(Policy(1, 1))
    for total in (2, 4):
        model(torch.tensor([1.0 + 2 * world.rank], device=world.device)).mean.backward()
        assert model.weight.grad == total


@distributed(2)
def test_unused_parameters_need_no_flag(world):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.ones(()) for _ in range(3))

        def forward(self):
            return self.weights[world.rank] * 4

    accelerator = Accelerator()
    model = accelerator.prepare(Branches())
    accelerator.backward(model())
    assert [weight.grad for weight in model.module.weights] == [2, 2, None]


@distributed(2)
def test_the_prepared_model_looks_like_ddps(world):
    accelerator, model, *_ = prepared(False, None, mixed_precision="bf16")
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert accelerator.unwrap_model(model) is model.module
    assert accelerator.prepare(model) is model
    assert all(key.startswith("module.") for key in model.state_dict())
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        parameter.detach().zero_()
    inputs = torch.ones(1, 4, device=world.device).double()
    assert twin(inputs) == 0 != model(inputs)


@distributed(2)
def test_an_optimizer_prepared_after_its_sharded_model(world):
    accelerator = prepared(True, None)[0]
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model = accelerator.prepare(model)
    train(accelerator, model, *accelerator.prepare(optimizer, loader(8)))
    assert_weights(model, reference(loader(8), 2))


@distributed(1)
def test_accelerators_keep_their_own_settings(world):
    half = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
    full = Accelerator()
    assert (half.gradient_accumulation_steps, full.gradient_accumulation_steps) == (4, 1)
    seen = []
    for accelerator in (half, full):
        model = accelerator.prepare(nn.Sequential(nn.Linear(2, 2)))
        model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        assert model(torch.ones(2, device=world.device)).dtype is torch.float32
        with accelerator.accumulate(model):
            seen.append(accelerator.sync_gradients)
    assert seen == [torch.bfloat16, False, torch.float32, True]


@STRATEGIES
@distributed(2)
def test_an_fp16_overflow_on_one_process_skips_the_step_on_all(world, sharded):
    scaling = compat.GradScalerKwargs(init_scale=8.0)
    accelerator = prepared(sharded, None, mixed_precision="fp16", kwargs_handlers=[scaling])[0]
    model = network().float()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    outcomes = []
    for factor in (float("inf") if world.rank else 1.0, 1.0):
        before = whole(model)["2.bias"]
        accelerator.backward(model(torch.ones(1, 4, device=world.device)).sum() * factor)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        changed = not torch.equal(before, whole(model)["2.bias"])
        outcomes.append((accelerator.optimizer_step_was_skipped, changed, *scheduler.get_last_lr()))
    assert outcomes == [(True, False, 0.1), (False, True, 0.025)]
    assert accelerator.scaler.get_scale() == 4


@distributed(2)
def test_local_sgd_averages_weights(world):
    accelerator = Accelerator()
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    seen = []
    with compat.LocalSGD(accelerator, model, local_sgd_steps=2) as local:
        for _ in range(3):
            accelerator.backward(model(torch.tensor([1.0 + 2 * world.rank], device=world.device)))
            optimizer.step()
            optimizer.zero_grad()
            local.step()
            seen.append(model.weight.item())
    assert seen == [[-1, -4, -5], [-3, -4, -7]][world.rank]
    assert model.weight.item() == -6


@distributed(2)
def test_a_healthy_loop_warns_of_nothing(world):
    with warnings.catch_warnings(action="error"):
        train(*prepared(False, loader(7), gradient_accumulation_steps=2), clip=1.0)


def test_a_process_that_skips_backward_is_named():
    def skip(world):
        accelerator, model, _, batches = prepared(False, loader(8))
        for number, batch in enumerate(batches):
            if (world.rank, number) != (1, 1):
                accelerator.backward(loss_of(model, batch))
        accelerator.wait_for_everyone()

    outcomes = attempt(2, skip, fresh=True, timeout=60)
    assert all(isinstance(outcome, OutOfStepError) for outcome in outcomes), outcomes


@distributed(2)
def test_the_prepared_model_has_ddps_attributes(world):
    handler = compat.DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=2)
    model = Accelerator(kwargs_handlers=[handler]).prepare(nn.BatchNorm1d(1))
    assert (model.find_unused_parameters, model.static_graph) == (True, False)
    assert (model.bucket_bytes_cap, model.process_group.size()) == (2**21, 2)
    assert (model.device_ids is None) == (world.device.type == "cpu")
    for model.broadcast_buffers in (False, True):
        model(torch.tensor([[0.0], [1 + world.rank]], device=world.device)).sum().backward()
        means = set(world.gather([model.module.running_mean.item()]))
        assert len(means) == (1 if model.broadcast_buffers else 2)


@distributed(2)
def test_debug_mode_names_the_shapes_that_differ(world):
    state, own = compat.PartialState(), torch.zeros(1 + world.rank, 2, 2 + world.rank)
    state.debug = True
    try:
        assert compat.pad_across_processes(own, dim=-1).shape[-1] == 3
        for call in compat.reduce, compat.broadcast, compat.pad_across_processes:
            with pytest.raises(compat.DistributedOperationException, match=r"1, 2, 2.*2, 2, 3"):
                call(own)
    finally:
        state.debug = False


@distributed(2)
def test_the_marks_that_libraries_set_and_read(world):
    accelerator, model, optimizer, batches = prepared(False, loader(8))
    schedule = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    assert all(one._is_accelerate_prepared for one in (model, optimizer, batches, schedule))
    optimizer._is_overflow = True
    schedule.step()
    assert schedule.get_last_lr() == [0.1]
    own = loader(8), network()
    for one in own:
        one._is_accelerate_prepared = True
    assert accelerator.prepare(*own) == own
    assert accelerator.prepare(twin := copy.deepcopy(model.module)) is not twin
