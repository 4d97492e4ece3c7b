"""Folders that Accelerate itself saved under FSDP, on two processes."""

import pytest
import torch
from safetensors.torch import load_file

from paceline import compat
from tests.compat.support import whole
from tests.harness import run
from tests.integration.compat.launching import on_accelerate

WHOLE_STATES = ("full 1", "full 2", "sharded 1", "flat 1", "sharded 2", "by rank")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return out, on_accelerate(2, "fsdp_folders.py", out)[0]


def resume(world, out, records, names):
    from tests.integration.compat.scripts import fsdp_folders as script

    for name in names:
        accelerator = compat.Accelerator(fsdp_plugin=compat.FullyShardedDataParallelPlugin())
        model = script.with_adapter(script.network(0)) if name == "adapter" else script.network(1)
        model, optimizer = accelerator.prepare(model, script.optimizer_for(model, 5.0))
        if name == "adapter":  # As Trainer does.
            compat.load_fsdp_model(None, accelerator, model, out / name, adapter_only=True)
            compat.load_fsdp_optimizer(None, accelerator, optimizer, model, out / name)
        else:
            accelerator.load_state(out / name)
        torch.testing.assert_close(whole(model), records[name][0], rtol=0, atol=0)
        accelerator.backward(script.loss_of(model, accelerator.device))
        optimizer.step()
        torch.testing.assert_close(whole(model), records[name][1], rtol=0, atol=1e-9)


@pytest.mark.parametrize(("processes", "more"), [(1, ()), (2, ("adapter",)), (3, ())])
def test_the_next_update_is_accelerates(saved, processes, more):
    run(processes, resume, *saved, WHOLE_STATES + more, fresh=True)


def test_merging(saved, tmp_path):
    def merge(world):
        for name in ("sharded 1", "sharded 2"):
            compat.merge_fsdp_weights(out / name / "pytorch_model_fsdp_0", tmp_path / name)
        with pytest.raises(ValueError, match="cannot become a safetensors file"):
            compat.merge_fsdp_weights(out / "sharded 2/optimizer_0", tmp_path)
        compat.merge_fsdp_weights(out / "sharded 2/optimizer_0", tmp_path, False)

    out, records = saved
    run(1, merge)
    for name in ("sharded 1", "sharded 2"):
        merged = load_file(tmp_path / name / "model.safetensors")
        torch.testing.assert_close(merged, records[name][0], rtol=0, atol=0)
    moments, expected = map(
        torch.load, (tmp_path / "pytorch_model.bin", out / "full 2/optimizer.bin")
    )
    torch.testing.assert_close(moments["state"], expected["state"], rtol=0, atol=0)
