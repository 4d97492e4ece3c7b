import pytest
import torch

import paceline
from tests.harness import distributed


@distributed(1, 2, 4)
def test_neighbours_share_a_model_and_the_rest_get_other_batches(world):
    for size in (size for size in (1, 2, 4) if size <= world.size):
        grid = world.grid(tensor=size)
        first = world.rank - world.rank % size
        together = list(range(first, first + size))
        apart = list(range(world.rank % size, world.size, size))
        assert grid.world is world
        assert grid.tensor.gather([world.rank]) == together
        assert grid.data.gather([world.rank]) == apart
        assert grid.mesh["tensor"].mesh.tolist() == together
        assert grid.mesh["data"].mesh.tolist() == apart
        total = torch.tensor(world.rank, device=world.device)
        torch.distributed.all_reduce(total, group=grid.mesh.get_group("data"))
        assert total == sum(apart)
        assert world.grid(tensor=size).data is grid.data


@distributed(2)
def test_misuse_is_refused(world):
    for size in (0, 3, 2.0, True):
        with pytest.raises(ValueError, match=r"one of \[1, 2\]"):
            world.grid(tensor=size)
    with pytest.raises(paceline.OutOfStepError, match=r"grid\(tensor=2\)"):
        world.grid(tensor=1 + world.rank)
    with pytest.raises(TypeError, match=r"Pass grid\.data"):
        paceline.Steps(world.grid(), [1], batches_per_step=2)
