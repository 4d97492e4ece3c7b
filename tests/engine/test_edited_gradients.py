"""What users do to gradients between `backward` and `step`."""

import pytest
import torch

from paceline import DDP, Engine
from tests.engine.test_calls import trained
from tests.engine.test_exactness import assert_weights, energy, features, plain_backward
from tests.harness import distributed
from tests.reference import Block, seeded


@distributed(2)
def test_a_gradient_whose_data_was_replaced_is_summed_in_later_steps(world):
    (model, engine), plain = trained(world, clip_norm=0.05), seeded(Block)
    optimizer, batches = torch.optim.SGD(plain.parameters(), 0.01), features(2, 3)
    for _ in range(3):
        plain_backward(lambda batch: energy(plain, batch), batches)
        engine.backward(lambda batch: energy(model, batch), world.split(batches))
        for parameter in [*plain.parameters(), *model.parameters()]:
            parameter.grad.data = parameter.grad.data.clamp(-0.02, 0.02)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        engine.step()
    assert_weights(world, engine, plain)


@distributed(2)
def test_unfreezing_inside_the_loss_is_refused(world):
    model, engine = trained(world)
    model.up.requires_grad_(False)
    with pytest.raises(RuntimeError, match="unfroze a parameter"):
        engine.backward(lambda batch: energy(model.requires_grad_(), batch), features(2))


@pytest.mark.parametrize("strategy", [DDP(), DDP(shard_optimizer=True)], ids=["whole", "sharded"])
@distributed(1, 2)
def test_fused_adam_takes_a_gradient_with_other_strides(world, strategy):
    plain, model, batches = seeded(Block), seeded(Block), features(2, 3)
    optimizer = torch.optim.AdamW(plain.parameters(), 0.1, eps=1e-3, foreach=False)
    fused = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3)
    engine = Engine(world, model, fused, strategy=strategy)
    plain_backward(lambda batch: energy(plain, batch), batches)
    optimizer.step()
    engine.backward(lambda batch: energy(model, batch), world.split(batches))
    model.up.weight.grad = model.up.weight.grad.T.contiguous().T
    engine.step()
    assert_weights(world, engine, plain)
