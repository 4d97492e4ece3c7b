import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from paceline import compat
from paceline.cli import main
from paceline.compat import Accelerator
from tests.compat.support import Stream, assert_weights, loader, loss_of, network, whole
from tests.harness import distributed, run


class Counter:
    def __init__(self):
        self.batches = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def training(folder, *, seed, save_at=None, resume=False, sharded=False, stream=False, **options):
    """Three shuffled epochs with dropout. Gives the weights, and the batches after the save."""
    accelerator = Accelerator(
        fsdp_plugin=compat.FullyShardedDataParallelPlugin(fsdp_version=2) if sharded else None,
        dataloader_config=compat.DataLoaderConfiguration(**options),
    )
    model = nn.Sequential(nn.Dropout(0.2), network(seed))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    batches = loader(16, shuffle=True)
    if stream:
        batches = torch.utils.data.DataLoader(Stream(batches.dataset), 2)
    model, optimizer, scheduler, batches = accelerator.prepare(model, optimizer, scheduler, batches)
    accelerator.register_for_checkpointing(counter := Counter())
    if resume:
        accelerator.load_state(folder)
    per_epoch, seen = 8 // accelerator.num_processes, []
    first_epoch, skip = divmod(counter.batches, per_epoch)
    for epoch in range(first_epoch, 3):
        skips = epoch == first_epoch and not accelerator.use_stateful_dataloader
        for batch in accelerator.skip_first_batches(batches, skip) if skips else batches:
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            counter.batches += 1
            seen.append(batch[1].tolist())
            if counter.batches == save_at:
                accelerator.save_state(folder)
                seen.clear()
    return whole(model), seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_seedable_sampler": True},
        {"dispatch_batches": True},
        {"sharded": True},
        {"use_stateful_dataloader": True},
        {"use_stateful_dataloader": True, "stream": True},
        {"use_stateful_dataloader": True, "stream": True, "dispatch_batches": False},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
@distributed(1, 2)
def test_a_resumed_run_is_the_unbroken_one(world, tmp_path, options):
    per_epoch = 8 // world.size
    for save_at in (per_epoch + 1, per_epoch):
        weights, seen = training(tmp_path / "state", seed=0, save_at=save_at, **options)
        resumed, seen_again = training(tmp_path / "state", seed=5, resume=True, **options)
        assert seen_again == seen
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def simple(value, **options):
    accelerator = Accelerator(**options)
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), value)
    nn.init.constant_(model.weight, value)
    return accelerator, *accelerator.prepare(model, optimizer)


def loaded(world, folder, **options):
    accelerator, model, optimizer = simple(0.0, **options)
    accelerator.load_state(folder)
    return model.weight.item(), optimizer.param_groups[0]["lr"]


@distributed(2)
def test_the_folder_has_accelerates_files_and_keeps_the_scripts(world, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model_1.safetensors").write_text("of an earlier run")
    simple(1.0)[0].save_state(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [
        *("model.safetensors", "notes.txt", "optimizer.bin"),
        *("random_states_0.pkl", "random_states_1.pkl"),
    ]


@distributed(2)
def test_the_main_process_may_save_alone(world, tmp_path):
    accelerator = simple(1.0)[0]
    accelerator._handover._grace = 0
    if world.is_main:
        accelerator.save_state(tmp_path / "state")
    accelerator.wait_for_everyone()
    if world.is_main:
        assert accelerator.load_state(tmp_path / "state") is None
    else:
        with pytest.warns(UserWarning, match="no random_states_1.pkl"):
            accelerator.load_state(tmp_path / "state")
    accelerator.save_state(tmp_path / "state")
    assert (tmp_path / "state/random_states_1.pkl").exists() or world.is_main


@pytest.mark.parametrize("automatic", [False, True])
def test_a_kill_at_any_point_leaves_one_whole_state(tmp_path, automatic):
    def settings(folder):
        if not automatic:
            return folder, {}
        project = compat.ProjectConfiguration(str(folder), None, True, total_limit=1)
        return None, {"project_config": project}

    def save_twice(world, folder, fatal):
        target, options = settings(folder)
        accelerator, model, optimizer = simple(1.0, **options)
        accelerator.save_state(target)
        model.weight.data.fill_(2.0)
        optimizer.param_groups[0]["lr"] = 2.0
        if os.fork():
            return os.wait()[1]
        calls = iter(range(fatal))
        for name in ("rename", "replace", "link", "unlink"):
            real = getattr(os, name)

            def call(*args, real=real, **kwargs):
                return os._exit(1) if next(calls, None) is None else real(*args, **kwargs)

            setattr(os, name, call)
        try:
            accelerator.save_state(target)
        finally:
            os._exit(0)

    def kill_everywhere(world):
        outcomes = []
        for fatal in range(100):
            was_killed = save_twice(world, tmp_path / str(fatal), fatal)
            target, options = settings(tmp_path / str(fatal))
            outcomes.append(loaded(world, target, **options))
            if not was_killed:
                return outcomes
        raise AssertionError("The save never finished.")

    [outcomes] = run(1, kill_everywhere, init={"device": "cpu"})
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {(1.0, 1.0), (2.0, 2.0)}


@distributed(1, 2)
def test_automatic_names_go_on_after_a_restart(world, tmp_path):
    def project():
        return compat.ProjectConfiguration(str(tmp_path), None, True, total_limit=2)

    accelerator = simple(1.0, project_config=project())[0]
    for _ in range(3):
        accelerator.save_state()
    accelerator = simple(2.0, project_config=project())[0]
    accelerator.load_state()
    accelerator.save_state()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_2", "checkpoint_3"]


@distributed(2)
def test_hooks_take_over_a_model(world, tmp_path):
    accelerator, model, _ = simple(1.0)

    def save(models, weights, folder):
        accelerator.wait_for_everyone()
        torch.save(weights.pop(), os.path.join(folder, f"own-{world.rank}.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(f"{folder}/own-{world.rank}.pt"))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    accelerator.save_state(tmp_path / "state")
    model.weight.data.zero_()
    accelerator.load_state(tmp_path / "state")
    assert model.weight.item() == 1
    assert not (tmp_path / "state/model.safetensors").exists()


@distributed(1)
def test_a_file_cannot_run_code_and_a_bad_one_changes_nothing(world, tmp_path):
    class Surprise:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    simple(1.0)[0].save_state(tmp_path / "state")
    torch.save(Surprise(), tmp_path / "state/random_states_0.pkl")
    accelerator, model, _ = simple(2.0)
    with pytest.raises(ValueError, match=r"random_states_0\.pkl is damaged, or holds objects"):
        accelerator.load_state(tmp_path / "state")
    assert not (tmp_path / "ran").exists()
    assert model.weight.item() == 2


@pytest.mark.parametrize("sharded", [False, True])
@distributed(2)
def test_save_model_writes_shards_that_fill_an_empty_model(world, tmp_path, sharded):
    def tied():
        model = network()
        model[1][0].weight = model[0][0].weight
        return model

    plugin = compat.FullyShardedDataParallelPlugin(fsdp_version=2) if sharded else None
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = accelerator.prepare(tied())
    for safe, name in ((True, "model.safetensors"), (False, "pytorch_model.bin")):
        accelerator.save_model(model, tmp_path / name, 150, safe_serialization=safe)
        accelerator.wait_for_everyone()
        assert (tmp_path / name / f"{name}.index.json").exists()
        with compat.init_empty_weights():
            empty = tied()
        assert all(parameter.is_meta for parameter in empty.parameters())
        compat.load_checkpoint_and_dispatch(empty, tmp_path / name, device_map={"": "cpu"})
        assert_weights(empty, tied().state_dict())
        assert empty[1][0].weight is empty[0][0].weight


def test_a_sharded_state_loads_on_another_count_and_exports(tmp_path):
    def sharded(seed):
        accelerator = Accelerator(fsdp_plugin=compat.FullyShardedDataParallelPlugin())
        model = network(seed)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step(accelerator, model, optimizer):
        batch = [part.to(accelerator.device) for part in next(iter(loader(2)))]
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        return whole(model)

    def save(world):
        accelerator, *others = sharded(0)
        saved = step(accelerator, *others)
        accelerator.save_state(tmp_path / "state")
        return saved, step(accelerator, *others)

    def resume(world):
        accelerator, *others = sharded(1)
        accelerator.load_state(tmp_path / "state")
        return step(accelerator, *others)

    (saved, later), _ = run(2, save)
    for count in (1, 3):
        torch.testing.assert_close(run(count, resume)[0], later, rtol=0, atol=1e-10)
    assert (
        main(["export", str(tmp_path / "state/pytorch_model_fsdp_0"), str(tmp_path / "out")]) == 0
    )
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), saved)


@distributed(3, machines=2)
def test_each_machine_may_save_to_its_own_disk(world, tmp_path):
    disk = tmp_path / f"machine-{world.rank // 2}"
    project = compat.ProjectConfiguration(save_on_each_node=True)
    simple(1.0, project_config=project)[0].save_state(disk)
    assert loaded(world, disk) == (1.0, 1.0)
    assert len(list(disk.glob("random_states_*"))) == world.node.size


def test_save_names_the_tied_keys_that_it_leaves_out(tmp_path, caplog):
    from paceline.compat.checkpoint.files import save

    weight = torch.ones(2)
    save({"a": weight, "b": weight}, tmp_path / "w.safetensors", safe_serialization=True)
    assert "b share memory with other tensors" in caplog.text
