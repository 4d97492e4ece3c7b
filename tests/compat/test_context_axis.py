"""`ParallelismConfig` with `cp_size` or `sp_size`."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, LinearLR
from torch.utils.data import DataLoader

from paceline import compat
from paceline.compat import Accelerator, ParallelismConfig
from tests.compat.support import Stream, assert_weights
from tests.compat.test_exact import exactly
from tests.decoder import Decoder, ragged_batches, scored
from tests.harness import distributed, run

BATCHES = ragged_batches()
PLAN = {f"blocks.*.{name}": "colwise" for name in ("query", "key", "value")}
ALONE = {"cp_size": 2}


def parts_for(count, **options):
    torch.manual_seed(0)
    model = Decoder(2).double()
    model._tp_plan = PLAN | {"blocks.*.out": "rowwise"}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = DataLoader(BATCHES[:count], 1, collate_fn=lambda one: one[0], **options)
    return model, optimizer, batches, LambdaLR(optimizer, lambda step: 0.9**step)


def accelerator_for(sizes, **options):
    plugin = compat.FullyShardedDataParallelPlugin(2) if "dp_shard_size" in sizes else None
    return Accelerator(parallelism_config=ParallelismConfig(**sizes), fsdp_plugin=plugin, **options)


def train(accelerator, model, optimizer, batches, scheduler):
    for batch in batches:
        split = accelerator.maybe_context_parallel([batch["tokens"], batch["labels"]], [1, 1])
        with accelerator.accumulate(model), split:
            accelerator.backward(scored(model, batch)[0])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def plainly(count, per_update, pace=1, epochs=1, **options):
    model, optimizer, batches, scheduler = parts_for(count, **options)
    for epoch in [list(batches) for _ in range(epochs)]:
        for step in (epoch[at : at + per_update] for at in range(0, count, per_update)):
            (sum(scored(model, batch)[0] for batch in step) / len(step)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(pace):
                scheduler.step()
    return model.state_dict()


def assert_trains_saves_and_gathers(sizes, folder):
    def on_each(world):
        accelerator = accelerator_for(sizes, gradient_accumulation_steps=2)
        data, tensor = accelerator.state.data_size, sizes.get("tp_size", 1)
        ranks = accelerator.data_parallel_rank, accelerator.context_parallel_rank
        assert ranks == divmod(world.rank // tensor, 2)
        axis = "cp" if "cp_size" in sizes else "sp"
        assert accelerator.torch_device_mesh[axis].get_local_rank() == ranks[1]
        train(accelerator, *accelerator.prepare(*parts_for(4)))
        accelerator.save_state(folder)
        accelerator = accelerator_for(sizes, gradient_accumulation_steps=2)
        model, *_ = parts = accelerator.prepare(*parts_for(4))
        accelerator.load_state(folder)
        train(accelerator, *parts)
        assert_weights(model, plainly(4, 2 * data, pace=data * tensor, epochs=2))

        for even, numbers in (True, range(7)), (False, range(5)), (True, Stream(range(7))):
            accelerator.even_batches = even
            batches = accelerator.prepare(DataLoader(numbers, 2))
            found = torch.cat([accelerator.gather_for_metrics(batch) for batch in batches])
            assert found.tolist() == list(numbers)

        with exactly():  # The last step has one batch, so a data axis gets a dummy.
            accelerator = accelerator_for(sizes, gradient_accumulation_steps=4 // data)
            model, *_ = parts = accelerator.prepare(*parts_for(5))
            train(accelerator, *parts)
            assert_weights(model, plainly(5, 4))

    run(ParallelismConfig(**sizes).total_size, on_each)


def test_training_saving_and_gathering(tmp_path):
    assert_trains_saves_and_gathers(ALONE, tmp_path)


@distributed(2)
def test_the_launchers_variables_keep_the_shuffle_and_the_seed_of_one_process(world):
    variables = {"accelerate_use_parallelism_config": "true", "parallelism_config_sp_size": 2}
    with compat.patch_environment(**variables):
        accelerator = Accelerator()
    model, *_ = parts = accelerator.prepare(*parts_for(3, shuffle=True))
    train(accelerator, *parts)
    parts = accelerator.prepare(accelerator.unwrap_model(model)), *parts[1:]
    train(accelerator, *parts)
    assert_weights(model, plainly(3, 1, epochs=2, shuffle=True))
    compat.set_seed(5, device_specific=True)
    assert torch.initial_seed() == 5
    compat.AcceleratorState._reset_state()


def warming(step, warmup):
    return min(1, step / warmup)


@pytest.mark.parametrize("exact", [False, True])
@distributed(2)
def test_a_schedule_that_counts_the_processes_gives_the_rates_of_one(world, exact):
    def rates(accelerator, optimizer, scheduler):
        optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
        return [optimizer.step() or scheduler.step() or scheduler.get_last_lr()[0] for _ in "ab"]

    with exactly() if exact else contextlib.nullcontext():
        accelerator, optimizer = accelerator_for(ALONE), parts_for(1)[1]
        total_steps = 4 * accelerator.num_processes
        scheduler = LinearLR(optimizer, 1, 0, total_steps)
        assert rates(accelerator, optimizer, scheduler) == pytest.approx([0.075, 0.05])
        accelerator, optimizer = accelerator_for(ALONE), parts_for(1)[1]
        warmup = 4 * accelerator.num_processes
        scheduler = LambdaLR(optimizer, functools.partial(warming, warmup=warmup))
        assert rates(accelerator, optimizer, scheduler) == pytest.approx([0.025, 0.05])


@distributed(2)
def test_what_cannot_be_right_is_refused(world):
    accelerator = accelerator_for(ALONE)
    model = accelerator.prepare(parts_for(1)[0])
    with pytest.raises(ValueError, match="called the model with different inputs"):
        model(torch.full((1, 8), world.rank, device=world.device))
    with pytest.raises(NotImplementedError, match="LocalSGD with cp_size"):
        compat.LocalSGD(accelerator, model, 2)
    with pytest.raises(ValueError, match="cannot take another layout"):
        Accelerator().prepare(model.module)
    Accelerator().prepare(copy.deepcopy(model.module))
    with pytest.raises(ValueError, match="cp_size=2 and sp_size=2 both"):
        accelerator_for({"cp_size": 2, "sp_size": 2})
    with pytest.raises(NotImplementedError, match="sp_size=2 under DeepSpeed"):
        accelerator_for({"sp_size": 2}, deepspeed_plugin=compat.DeepSpeedPlugin())
    with pytest.raises(ValueError, match="Both cp_size and DeepSpeed"):
        accelerator_for({"cp_size": 2}, deepspeed_plugin=compat.DeepSpeedPlugin())
