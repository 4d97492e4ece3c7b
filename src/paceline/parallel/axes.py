"""A rank's groups, by what their ranks do together."""

from typing import NamedTuple, Self

from paceline.group import Communicator, Grid, Group, comm_of
from paceline.group.subgroups import along


class Axes(NamedTuple):
    """
    Attributes:
        grid: all of the engine's ranks.
        world: those that hold any part of a back end's model. Inside a pipeline, one stage's.
        data: those that get different batches.
        gradient: those whose gradients are summed: `data` and `context`.
        replica: those that get the same batches: `tensor`, `context` and `pipeline`.
    """

    grid: Communicator
    world: Communicator
    data: Communicator
    gradient: Communicator
    replica: Communicator
    tensor: Communicator
    context: Communicator
    pipeline: Communicator
    expert: Communicator

    @classmethod
    def of(cls, layout: Group | Grid) -> Self:
        """Every rank calls it."""
        if not isinstance(layout, Grid):
            comm = comm_of(layout)
            return cls(comm, comm, comm, comm, *[comm.alone] * 5)
        world, data, tensor = map(comm_of, (layout.world, layout.data, layout.tensor))
        others = map(comm_of, (layout.context, layout.pipeline, layout.expert))
        axes = cls(world, world, data, data, tensor, tensor, *others)
        if axes.context.size == axes.pipeline.size == 1:
            return axes
        shape = axes.shape
        return axes._replace(
            gradient=along(world, shape, 1, 2), replica=along(world, shape, 0, 2, 3)
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The grid's ranks lie in rows of this shape."""
        return self.pipeline.size, self.data.size, self.context.size, self.tensor.size

    def beyond_tensor(self) -> str:
        """The other axes that split a model, as `grid` takes them. Empty where there is none."""
        sizes = {name: getattr(self, name).size for name in ("context", "pipeline", "expert")}
        return ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
