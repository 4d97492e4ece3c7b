"""Values that each transport would otherwise treat in a way of its own."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.harness import run

transports = pytest.mark.parametrize(("count", "machines"), [(2, 1), (3, 2)])


@transports
def test_a_broadcast_model_can_be_trained(count, machines):
    def check(world):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        model[1].bias.requires_grad_(False)
        model, points = world.broadcast((model, torch.ones(2, requires_grad=True)))
        kinds = [(type(one), one.requires_grad) for one in model.parameters()]
        assert kinds == [(nn.Parameter, True), (nn.Parameter, True), (nn.Parameter, False)]
        assert (type(points), points.requires_grad) == (torch.Tensor, True)

    run(count, check, machines=machines)


@transports
def test_reduce_keeps_nans_and_takes_short_integers(count, machines):
    def check(world):
        values = torch.ones(world.size + 1)
        values[world.rank] = torch.nan
        for op in ("min", "max"):
            assert world.reduce(values, op).isnan().tolist() == [True] * world.size + [False]
        for dtype in (np.int16, np.uint16, np.uint32):
            total = world.reduce(np.ones(2, dtype))
            assert (total.dtype, total.tolist()) == (dtype, [world.size] * 2)
        with pytest.raises(TypeError, match="to_dense"):
            world.reduce(torch.eye(2).to_sparse())

    run(count, check, machines=machines)
