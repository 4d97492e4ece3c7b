"""Training `tests.decoder` on a grid, beside a plain one-process loop."""

import contextlib
import warnings

import torch

import paceline
from paceline._torch.tensors import local, storage_id
from paceline.tensors.absent import is_absent
from tests.decoder import EXPERTS, Decoder, ragged_batches, scored
from tests.reference import assert_same, seeded, windows

PER_STEP, CLIP = 4, 0.5


def axes_of(layout):
    return {name: int(size) for name, size in (axis.split("=") for axis in layout.split(","))}


def optimizer_of(model):
    # A large eps keeps Adam from blowing up the rounding in gradients that are nearly zero.
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-2)


def plainly(model, batches, optimizer=None, skip=()):
    """Each step's loss and gradient norm."""
    optimizer, history = optimizer or optimizer_of(model), []
    for index, window in enumerate(windows(batches, PER_STEP)):
        parts = [part for part in (scored(model, batch) for batch in window) if part[1]]
        loss = sum(mean * count for mean, count in parts) / sum(count for _, count in parts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        history.append([loss.item(), norm.item()])
        if index not in skip:
            optimizer.step()
        optimizer.zero_grad()
    return history


class OnGrid:
    """`layout` is as in "pipeline=2,expert=2". A model for an expert axis gets four experts."""

    def __init__(
        self, world, layout, kind=paceline.DDP, *, build=None, optimizer=optimizer_of, **options
    ):
        axes = axes_of(layout)
        self.world, self.grid = world, world.grid(**axes)
        self.build = build or (lambda: Decoder(experts=4 * ("expert" in axes)))
        self.dtype = options.pop("dtype", torch.float64)
        own = {name: options.pop(name) for name in ("precision", "compile") if name in options}
        with torch.device(options.pop("device", "cpu")):
            self.model = self.plain(options.pop("seed", 0))
        self.optimizer = optimizer(self.model)
        strategy = kind(**{"expert_plan": EXPERTS} if "expert" in axes else {}, **options)
        self.engine = paceline.Engine(
            self.grid, self.model, self.optimizer, strategy=strategy, clip_norm=CLIP, seed=0, **own
        )

    def plain(self, seed=0):
        return seeded(self.build, self.dtype, seed)

    def loss(self, batch):
        return paceline.Loss(*scored(self.model, batch))

    def steps(self, batches=None, per_step=PER_STEP):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "batches_per_step")
            batches = ragged_batches() if batches is None else batches
            return paceline.Steps(self.grid.data, batches, batches_per_step=per_step, seed=0)

    def train(self, steps=None, loss=None):
        history = []
        for step in self.steps() if steps is None else steps:
            result = self.engine.backward(loss or self.loss, step)
            history.append([result.loss.item(), self.engine.step().grad_norm.item()])
        return history

    def assert_weights(self, want, limit=1e-10):
        got = self.engine.weights()
        if self.world.is_main:
            assert list(got) == list(want)
            assert_same(got, dict(want), limit)

    def assert_trains_plainly(self, batches=None, loss=None):
        plain, batches = self.plain(), batches or ragged_batches()
        assert_same(self.train(self.steps(batches), loss), plainly(plain, batches), 1e-9)
        self.assert_weights(plain.state_dict())
        return plain


def held_elements(tensors):
    """How many this rank has in memory."""
    return sum(local(one).numel() for one in tensors if not is_absent(one))


@contextlib.contextmanager
def saved_bytes(model):
    """Gives a dict, whose "most" is the peak of what autograd kept, apart from the weights."""
    weights = {storage_id(local(one)) for one in model.parameters() if not is_absent(one)}
    alive, found = set(), {"most": 0}

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            if not is_absent(tensor) and storage_id(tensor) not in weights:
                alive.add(self.place())
            found["most"] = max(found["most"], sum(dict(one[1:] for one in alive).values()))

        def place(self):
            return id(self), storage_id(self.tensor), self.tensor.untyped_storage().nbytes()

        def __del__(self):
            alive.discard(self.place())

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        yield found
