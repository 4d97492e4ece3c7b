"""Scripts under `bitwise=True`, whose results are compared bit for bit with a lone process's."""

import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_flatten_with_path

import paceline
from paceline import DDP, FSDP
from tests.reference import seeded

STRATEGIES = {"ddp": DDP(), "sharded": DDP(shard_optimizer=True), "fsdp": FSDP()}
WIDTH = 37  # No shard ends where a CPU's vector does.


class Block(nn.Module):
    def __init__(self, hidden=53):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, hidden):
        return hidden + self.down(self.drop(self.up(hidden).tanh()))


class Stack(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))  # FSDP leaves it whole.

    def forward(self, hidden, call=lambda block, hidden: block(hidden)):
        hidden = self.stem(hidden)
        for block in self.blocks:
            hidden = call(block, hidden)
        return self.scale * self.head(hidden)


class Trial:
    """Subclass it, and override what the script does otherwise than the usual one."""

    per_step = 5  # No number of processes divides it.
    count = 11  # So that the last step leaves all processes but one idle.
    dtype = torch.float32
    options = {"clip_norm": 0.5}  # noqa: RUF012

    def __init__(self, layout, strategy, **options):
        self.layout, self.log = layout, []
        self.data, self.world = getattr(layout, "data", layout), getattr(layout, "world", layout)
        self.model = seeded(self.build, self.dtype)
        self.optimizer = self.optimize()
        options = {"bitwise": True} | self.options | options
        self.engine = paceline.Engine(
            layout, self.model, self.optimizer, strategy=strategy, **options
        )
        with warnings.catch_warnings(action="ignore"):
            self.steps = paceline.Steps(
                self.data, self.batches(), batches_per_step=self.per_step, seed=3
            )

    def build(self):
        return Stack()

    def optimize(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01)

    def batches(self):
        generator = torch.Generator().manual_seed(1)
        sizes = [3 + number % 4 for number in range(self.count)]
        return [torch.randn(size, WIDTH, generator=generator).to(self.dtype) for size in sizes]

    def loss(self, batch):
        return (self.model(batch).float() - 1).square().mean()

    def train(self, step):
        result = self.engine.backward(self.loss, step)
        self.before_update()
        self.log += [result.loss, result.weight, self.engine.step().grad_norm]

    def before_update(self):
        pass

    def run(self):
        for step in self.steps:
            self.train(step)
        return self.bits()

    def bits(self):
        return bits_of({"weights": self.engine.weights(), "log": self.log})


def bits_of(tree):
    """Equal only where every bit is, a zero's sign included."""
    return {str(path): _bytes(leaf) for path, leaf in tree_flatten_with_path(tree)[0]}


def _bytes(leaf):
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)
    return leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_bits(got, want, what=""):
    differing = [key for key in want | got if got.get(key) != want.get(key)]
    assert not differing, f"{what}: {len(differing)} of {len(want)} differ: {differing[:4]}"


def assert_as_alone(world, trial, strategies=STRATEGIES, **options):
    """Each strategy on all of `world` gives the bits of DDP on one process."""
    want = trial(world.alone, DDP(), **options).run()
    for name, strategy in strategies.items():
        got = trial(world, strategy, **options).run()
        if world.is_main:
            assert_same_bits(got, want, f"{trial.__name__} under {name}")
