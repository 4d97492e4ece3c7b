"""Scripts drawn at random, each run in two parts on other layouts, against a plain loop.

For a longer search: pytest tests/engine/test_drawn_scripts.py --scripts 1000
"""

import tempfile
import warnings
from dataclasses import dataclass, replace

import torch
from hypothesis import Phase, assume, given, settings, strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import paceline
from paceline import DDP, FSDP
from tests.bits import assert_same_bits, bits_of
from tests.harness import run
from tests.optim.test_optimizers import OPTIMIZERS
from tests.reference import VOCAB, WIDTH, Block, assert_same, seeded, windows

KINDS = OPTIMIZERS | {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.5),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.05, eps=1e-3),
}
STRATEGIES = [
    DDP(),
    DDP(sync_each_batch=True, bucket_mb=0.0005),
    DDP(shard_optimizer=True),
    FSDP(),
    FSDP(sync_each_batch=True, reshard_after_forward=False),
    FSDP(units="blocks.*.up"),
]
IN_THE_MODEL = ["batch norm", "max_norm", "clamp", "experts", "unused", "scalar"]
IN_THE_LOOP = [
    "hook",
    "clip a list",
    "mask",
    "thaw",
    "momentum",
    "evaluate",
    "log norms",
    "clamp in the loss",
]
LOSSES = ["plain", "weight penalty", "adversarial", "gradient penalty", "reentrant", "frozen pass"]


@dataclass(frozen=True)
class Plan:
    features: frozenset
    loss: str
    optimizer: str
    sizes: tuple  # Of the batches.
    is_stream: bool
    per_step: int
    layouts: tuple  # Before and after the restart: the number of processes, and the strategy.
    stop: int
    saves: str


layouts = st.tuples(st.sampled_from([2, 3, 1]), st.sampled_from(STRATEGIES))
flags = {name: st.booleans() for name in IN_THE_MODEL + IN_THE_LOOP}
plans = st.builds(
    Plan,
    features=st.fixed_dictionaries(flags).map(lambda on: frozenset(filter(on.get, on))),
    loss=st.sampled_from(LOSSES),
    optimizer=st.sampled_from(list(KINDS)),
    sizes=st.lists(st.integers(3, 5), min_size=4, max_size=7).map(tuple),
    is_stream=st.booleans(),
    per_step=st.integers(1, 4),
    layouts=st.tuples(layouts, layouts),
    stop=st.integers(0, 3),
    saves=st.sampled_from(["last", "first", "before the update"]),
)


class Layer(Block):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.norm = nn.BatchNorm1d(WIDTH) if "batch norm" in features else nn.Identity()
        if "experts" in features:
            self.experts = nn.ModuleList(Block() for _ in range(2))
        if "unused" in features:
            self.spare = nn.Parameter(torch.ones(5, 3))

    def forward(self, hidden):
        if "clamp" in self.features:
            self.down.weight.data.clamp_(-0.2, 0.2)
        if "experts" in self.features:
            hidden = self.experts[len(hidden) % 2](hidden)
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, max_norm=1.0 if "max_norm" in features else None)
        self.blocks = nn.ModuleList(Layer(features) for _ in range(2))
        self.head = nn.Linear(WIDTH, 2)
        self.scale = nn.Parameter(torch.tensor(1.5)) if "scalar" in features else 1.0

    def forward(self, hidden, call=lambda block, hidden: block(hidden)):
        for block in self.blocks:
            hidden = call(block, hidden)
        return (self.scale * self.head(hidden) - 1).square().mean()


class Rows(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Drawn:
    def __init__(self, plan):
        self.plan, self.log, self.has = plan, {}, plan.features.__contains__
        self.model = model = seeded(lambda: Model(plan.features))
        self.batches = [torch.randperm(VOCAB)[:size] for size in plan.sizes]
        self.weights = list(model.parameters())
        self.backbone = list(model.blocks[0].parameters())
        self.optimizer = KINDS[plan.optimizer](self.weights)
        if self.has("hook"):
            model.blocks[1].up.weight.register_hook(lambda gradient: gradient.tril(2))
        if self.has("thaw"):
            model.blocks[0].requires_grad_(False)

    def loss(self, tokens):
        model, kind = self.model, self.plan.loss
        hidden = model.embed(tokens)
        if self.has("clamp in the loss"):
            model.blocks[1].up.bias.data.clamp_(-0.3, 0.3)
        if kind == "reentrant":
            return model(hidden, lambda block, x: checkpoint(block, x, use_reentrant=True))
        value = model(hidden)
        if kind == "weight penalty":
            return value + 0.01 * sum(weight.square().sum() for weight in self.backbone)
        if kind == "gradient penalty":
            return value + torch.autograd.grad(value, hidden, create_graph=True)[0].square().sum()
        if kind == "frozen pass":
            trained = [weight for weight in self.backbone if weight.requires_grad]
            model.blocks[0].requires_grad_(False)
            value = value * model(2 * hidden.detach()).detach()
            for weight in trained:
                weight.requires_grad = True
        if kind == "adversarial":
            (slope,) = torch.autograd.grad(value, hidden)
            return model(model.embed(tokens) + 0.1 * slope)
        return value

    def before_backward(self, index):
        if self.has("thaw") and index == 1:
            for weight in self.backbone:
                weight.requires_grad_(True)
        for block in self.model.blocks if self.has("momentum") else ():
            block.norm.momentum = 0.5 / (1 + index)

    def before_update(self, index):
        if self.has("clip a list"):
            nn.utils.clip_grad_norm_(self.weights, 0.5)
        if self.has("log norms"):
            self.log[index, "norm"] = self.model.blocks[1].up.weight.grad.norm().item()

    def after_update(self, index, predict):
        if self.has("mask"):
            self.model.blocks[1].up.weight.data[index % 2 :: 3] = 0
        if self.has("evaluate"):
            self.log[index, "scores"] = predict(self.score, self.batches[:3])

    def score(self, tokens):
        return sum(self.model(self.model.embed(tokens[:count])) for count in range(2, len(tokens)))

    def run_plainly(self):
        def predict(function, batches):
            self.model.eval()
            with torch.no_grad():
                found = list(map(function, batches))
            self.model.train()
            return found

        epoch = list(windows(self.batches, self.plan.per_step))
        for index, window in enumerate(2 * epoch):
            self.before_backward(index)
            for batch in window:
                (self.loss(batch) * len(batch) / sum(map(len, window))).backward()
            self.before_update(index)
            self.optimizer.step()
            self.model.zero_grad()
            self.after_update(index, predict)
        return dict(self.model.state_dict()), self.log

    def run(self, world, strategy, folder, stop, bitwise):
        plan = self.plan
        engine = paceline.Engine(
            world, self.model, self.optimizer, strategy=strategy, bitwise=bitwise
        )
        loader = DataLoader(Rows(self.batches), None) if plan.is_stream else self.batches
        steps = paceline.Steps(world, loader, batches_per_step=plan.per_step, epochs=2)
        checkpoints = paceline.Checkpoints(world, folder, {"engine": engine, "steps": steps})
        checkpoints.load()

        def stops(step, place):
            if (step.index, place) == (stop, plan.saves):
                checkpoints.save(stop)
                checkpoints.wait()
                return True
            return False

        for step in steps:
            if stops(step, "first"):
                break
            self.before_backward(step.index)
            engine.backward(self.loss, step)
            if stops(step, "before the update"):
                break
            self.before_update(step.index)
            engine.step()
            self.after_update(step.index, lambda *given: world.gather(engine.predict(*given)))
            if stops(step, "last"):
                break
        return engine.weights(), self.log


def part(world, plan, strategy, folder, stop, bitwise):
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "batches_per_step")
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
        return Drawn(plan).run(world, strategy, folder, stop, bitwise)


def in_parts(plan, parts, bitwise=False):
    logs = {}
    with tempfile.TemporaryDirectory() as folder:
        for (processes, strategy), stop in parts:
            weights, log = run(processes, part, plan, strategy, folder, stop, bitwise)[0]
            logs |= log
    return weights, logs


def is_chaotic(plan, want):
    """Whether the plain loop itself makes much of one rounding error."""
    nudged = Drawn(plan)
    for weight in nudged.weights:
        weight.data.mul_(1 + 2**-52)
    try:
        assert_same(nudged.run_plainly(), want, 1e-12)
    except AssertionError:
        return True
    return False


def test_a_drawn_script_gives_the_plain_loops_result(request):
    count = request.config.getoption("--scripts")

    @settings(max_examples=count, phases=[Phase.generate], report_multiple_bugs=False)
    @given(plans)
    def check(plan):
        want = Drawn(plan).run_plainly()
        assume(not is_chaotic(plan, want))
        assert_same(in_parts(plan, zip(plan.layouts, (plan.stop, None), strict=True)), want, 1e-9)

    check()


def test_a_drawn_script_gives_the_bits_of_one_process(request):
    count = request.config.getoption("--scripts") // 3

    @settings(max_examples=count, phases=[Phase.generate], report_multiple_bugs=False)
    @given(plans)
    def check(plan):
        plan = replace(plan, features=plan.features - {"max_norm"})  # It is refused.
        assume(not is_chaotic(plan, Drawn(plan).run_plainly()))  # It may overflow.
        want = in_parts(plan, [((1, DDP()), None)], bitwise=True)
        got = in_parts(plan, zip(plan.layouts, (plan.stop, None), strict=True), bitwise=True)
        assert_same_bits(bits_of(got), bits_of(want))

    check()
