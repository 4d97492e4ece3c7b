"""State with DTensors beside the model's, and folders that torch itself wrote."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import paceline
from paceline import compat
from paceline.checkpoint.format.torch_folders import TorchReader, read_folder
from paceline.compat import Accelerator
from tests.compat.support import assert_weights, network, whole
from tests.harness import attempt, distributed, run


class Average:
    def __init__(self, model, updates=0):
        self.values = [parameter.detach().clone() for parameter in model.parameters()]
        self.updates = updates

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def sharded(seed):
    accelerator = Accelerator(fsdp_plugin=compat.FullyShardedDataParallelPlugin(fsdp_version=2))
    model = accelerator.prepare(network(seed))
    accelerator.register_for_checkpointing(average := Average(model, seed))
    return accelerator, model, average


def assert_average(average, model, seed):
    """It has that seed's values, laid out as the parameters are."""
    assert average.updates == seed
    triples = zip(average.values, model.parameters(), network(seed).parameters(), strict=True)
    for value, parameter, expected in triples:
        assert getattr(value, "placements", None) == getattr(parameter, "placements", None)
        found = value.full_tensor() if hasattr(value, "full_tensor") else value
        assert torch.equal(found.cpu(), expected)


def test_a_registered_average_resumes_on_any_count(tmp_path):
    def save(world, seed):
        sharded(seed)[0].save_state(tmp_path)

    def resume(world, seed):
        accelerator, model, average = sharded(0)
        accelerator.load_state(tmp_path)
        assert_average(average, model, seed)

    # Into one folder, so that each save must replace the other kind of file.
    for seed, counts in {1: (2, 1, 2, 3), 2: (1, 2), 3: (3, 2)}.items():
        run(counts[0], save, seed)
        assert len(list(tmp_path.glob("custom_checkpoint_*"))) == 1
        for count in counts[1:]:
            run(count, resume, seed)


@distributed(2)
def test_a_sharded_module_that_is_only_registered(world, tmp_path):
    saving, loading = Accelerator(), Accelerator()
    saving.register_for_checkpointing(sharded(1)[1])
    loading.register_for_checkpointing(model := sharded(0)[1])
    saving.save_state(tmp_path)
    loading.load_state(tmp_path)
    assert_weights(model, network(1).state_dict())


@distributed(2)
def test_a_file_with_one_ranks_shards_is_refused_and_changes_nothing(world, tmp_path):
    accelerator, _, average = sharded(1)
    accelerator.save_state(tmp_path)
    if world.is_main:  # As Accelerate writes it, and the first release did.
        torch.save(average.state_dict(), tmp_path / "custom_checkpoint_0.pkl")
    accelerator.wait_for_everyone()
    accelerator, model, _ = sharded(0)
    with pytest.raises(ValueError, match=r"holds only a part of \['values'\]\[0\]"):
        accelerator.load_state(tmp_path)
    assert_weights(model, network(0).state_dict())


@distributed(2)
def test_a_state_dict_may_make_calls_together(world, tmp_path):
    class Total:
        def state_dict(self):
            return accelerator.reduce(torch.ones(1, device=accelerator.device)).item()

        def load_state_dict(self, state):
            self.loaded = state

    accelerator = Accelerator()
    accelerator.register_for_checkpointing(total := Total())
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert total.loaded == 2


@distributed(2)
def test_single_files_get_whole_tensors(world, tmp_path):
    accelerator, model, average = sharded(1)
    accelerator.save(model.state_dict(), tmp_path / "model.safetensors", safe_serialization=True)
    compat.save_custom_state(average, tmp_path, 3)
    accelerator.wait_for_everyone()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), whole(network(1)))
    _, model, average = sharded(0)
    compat.load_custom_state(average, tmp_path, 3)
    assert_average(average, model, 1)


def test_the_main_process_cannot_save_dtensors_alone(tmp_path):
    def save(world):
        accelerator, model, _ = sharded(0)
        if world.is_main:
            accelerator.save(model.state_dict(), tmp_path / "model.pt")
        accelerator.wait_for_everyone()

    errors = attempt(2, save, fresh=True)
    assert all(isinstance(error, paceline.OutOfStepError) for error in errors)
    assert "every process must call" in str(errors[0])
    assert not os.listdir(tmp_path)


@distributed(2)
def test_merging_a_folder_of_ours(world, tmp_path):
    sharded(1)[0].save_state(tmp_path / "state")
    with pytest.raises(ValueError, match=r"Give .*pytorch_model_fsdp_0"):
        compat.merge_fsdp_weights(tmp_path / "state", tmp_path)
    compat.merge_fsdp_weights(shards := tmp_path / "state/pytorch_model_fsdp_0", tmp_path)
    compat.merge_fsdp_weights(shards, tmp_path, False, remove_checkpoint_dir=True)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), whole(network(1)))
    torch.testing.assert_close(torch.load(tmp_path / "pytorch_model.bin"), whole(network(1)))
    assert not shards.exists()


@distributed(1, 2)
def test_the_functions_behind_save_state(world, tmp_path):
    def parts(seed):
        model = network(seed)
        optimizer = torch.optim.SGD(model.parameters(), seed + 1)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, seed + 1)

    model, optimizer, scheduler = parts(1)
    for _ in range(2):
        states = [model.state_dict()]
        compat.save_accelerator_state(tmp_path, states, [optimizer], [scheduler], [], world.rank, 7)
    expected = torch.rand(1)
    compat.wait_for_everyone()
    model, optimizer, scheduler = parts(0)
    found = compat.load_accelerator_state(
        tmp_path, [model], [optimizer], [scheduler], [], world.rank
    )
    assert torch.rand(1) == expected
    assert (found, optimizer.param_groups[0]["lr"], scheduler.step_size) == ({"step": 7}, 2, 2)
    assert_weights(model, network(1).state_dict())


def test_cleaning_a_state_dict():
    weight = torch.ones(2, 3)
    state = {"a": weight, "b": weight.detach(), "turned": weight.T, "note": "text"}
    cleaned = compat.clean_state_dict_for_safetensors(state)
    assert list(cleaned) == ["a", "turned", "note"]
    assert cleaned["turned"].is_contiguous()


def test_torchs_shards_load_on_another_count(tmp_path):
    def save(world):
        state = {"model": sharded(1)[1].state_dict()}
        dcp.save(state, checkpoint_id=tmp_path / "pytorch_model_fsdp_0")

    def load(world):
        accelerator, model, _ = sharded(0)
        compat.load_fsdp_model(None, accelerator, model, tmp_path)
        assert_weights(model, network(1).state_dict())
        other = accelerator.prepare(nn.Sequential(nn.Linear(2, 2)))
        with pytest.raises(ValueError, match=r"does not fit this run\. model has other keys"):
            compat.load_fsdp_model(None, accelerator, other, tmp_path)

    run(2, save)
    run(3, load)


class Surprise:
    def __init__(self, folder):
        self.mark = str(folder / "ran")

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def saved_by_torch(state, folder):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def test_a_torch_folder_is_read_as_it_was_saved(tmp_path):
    tensors = [torch.tensor(2), torch.ones(0, 2), torch.arange(6).view(2, 3).T.bfloat16()]
    state = {"a.b": {"tensors": tensors, "groups": [{"betas": (0.9, None), "params": ["x"]}]}}
    reader = TorchReader(tmp_path, read_folder(saved_by_torch(state, tmp_path)))
    tree = reader.tree("a.b")
    assert tree["groups"] == state["a.b"]["groups"]
    torch.testing.assert_close(
        [reader.read(reader.stored(one)) for one in tree["tensors"]], tensors
    )


def test_a_torch_folder_cannot_run_code(tmp_path):
    saved_by_torch({"value": Surprise(tmp_path)}, tmp_path)
    with pytest.raises(ValueError, match="value is damaged, or holds objects"):
        read_folder(tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Surprise(tmp_path)))
    with pytest.raises(ValueError, match=r"it asks for \w+\.mkdir"):
        read_folder(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (".metadata", lambda raw: raw[:-20], "is damaged"),
        (".metadata", lambda raw: pickle.dumps([1]), "is damaged"),
        (".metadata", lambda raw: raw.replace(b"__0_0.distcp", b"../_0.distcp"), "is outside"),
        ("__0_0.distcp", lambda raw: raw[:-20], "bytes in place of"),
    ],
)
def test_a_damaged_torch_folder(tmp_path, name, change, words):
    path = saved_by_torch({"weight": torch.ones(2)}, tmp_path) / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=words):
        read_folder(tmp_path)
