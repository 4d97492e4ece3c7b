"""`ParallelismConfig` with `tp_size`."""

import pickle

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from paceline import compat
from paceline.compat import Accelerator, ParallelismConfig
from tests.compat.support import Stream, assert_weights, loader, loss_of, network, reference
from tests.compat.test_exact import exactly, plain_weights
from tests.compat.test_training import train
from tests.harness import distributed, run

LAYOUTS = {
    "alone": {"tp_size": 2},
    "with replicas": {"tp_size": 2, "dp_replicate_size": 2},
    "with shards": {"tp_size": 2, "dp_shard_size": 2},
}


def prepared(sizes, batches, **options):
    plugin = compat.FullyShardedDataParallelPlugin(2) if "dp_shard_size" in sizes else None
    config = ParallelismConfig(**sizes)
    accelerator = Accelerator(parallelism_config=config, fsdp_plugin=plugin, **options)
    model = network()
    model._tp_plan = {"0.0": "colwise", "1.0": "rowwise"}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return accelerator, *accelerator.prepare(model, optimizer, batches)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_saving_and_gathering(tmp_path, layout):
    def on_each(world):
        sizes, data = LAYOUTS[layout], world.size // 2
        accelerator, model, *_ = parts = prepared(sizes, loader(16), gradient_accumulation_steps=2)
        assert isinstance(model[0][0].weight, DTensor)
        ranks = accelerator.data_parallel_rank, accelerator.tensor_parallel_rank
        assert ranks == divmod(world.rank, 2)
        assert accelerator.torch_device_mesh["tp"].get_local_rank() == ranks[1]
        train(*parts, clip=0.3)
        accelerator.save_state(tmp_path)
        accelerator, model, *_ = parts = prepared(sizes, loader(16), gradient_accumulation_steps=2)
        accelerator.load_state(tmp_path)
        train(*parts, clip=0.3)
        expected = reference([*loader(16)] * 2, 2 * data, clip=0.3)
        assert_weights(model, expected)
        if weights := accelerator.get_state_dict(model):
            torch.testing.assert_close(weights, dict(expected))

        for even, numbers in (True, range(7)), (False, range(5)), (True, Stream(range(7))):
            accelerator.even_batches = even
            batches = accelerator.prepare(DataLoader(numbers, 2))
            found = torch.cat([accelerator.gather_for_metrics(batch) for batch in batches])
            assert found.tolist() == list(numbers)
        assert pickle.loads(pickle.dumps(accelerator.parallelism_config)).device_mesh is None

    run(2 if layout == "alone" else 4, on_each)


@pytest.mark.parametrize("layout", ["with replicas", "with shards"])
@distributed(4)
def test_it_keeps_the_promise_under_exact(world, layout):
    with exactly():
        parts = prepared(LAYOUTS[layout], loader(21), gradient_accumulation_steps=3)
        train(*parts)
        assert_weights(parts[1], plain_weights(6))


@distributed(2)
def test_clipping_some_of_the_parameters(world):
    accelerator, model, _, batches = prepared(LAYOUTS["alone"], loader(2))
    plain, found = network(), []
    for one, batch, backward, clip in [
        (model, *batches, accelerator.backward, accelerator.clip_grad_norm_),
        (plain, *loader(2), torch.Tensor.backward, torch.nn.utils.clip_grad_norm_),
    ]:
        backward(loss_of(one, batch))
        found.append((clip(one[1:].parameters(), 0.01, 1).item(), one[2].bias.grad.item()))
    assert found[0] == pytest.approx(found[1])


@distributed(2)
def test_layouts_that_cannot_be(world):
    with pytest.raises(ValueError, match="dp_shard_size=2 needs FSDP"):
        Accelerator(parallelism_config=ParallelismConfig(dp_shard_size=2)).prepare(network())
    with pytest.raises(ValueError, match="plan"):
        Accelerator(parallelism_config=ParallelismConfig(tp_size=2)).prepare(network())
