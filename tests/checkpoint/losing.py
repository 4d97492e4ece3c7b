"""A training script in which a rank can be killed at any point, and its unbroken run."""

import os
import re
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from tests.group.jobs import job
from tests.harness import run
from tests.launching.commands import wait_until

STEPS, LOST_IN = 8, 5


@dataclass(frozen=True)
class Script:
    strategy: str = "DDP()"
    engines: int = 1
    accumulates: int = 1
    evaluates: str = ""  # "first" in the body, "last", or "marked": last, after a mark.
    saves: tuple[int, ...] = ()
    has_metric: bool = False
    has_shards: bool = False
    prefetches: bool = False
    perturbs: bool = False  # One weight, through `.data`, before each backward.
    counts_on_main: bool = False
    stops: int | None = None  # It polls for a stop. The rank of this number asks in `LOST_IN`.
    bitwise: bool = True
    url: str = ""  # For the checkpoints, in place of the folder.


class Notes:
    """What a loop keeps for itself: it changes before `backward`, and after `step`."""

    def __init__(self, device):
        self.begun = self.evaluated = 0
        self.losses = []
        self.average = torch.zeros(100_000, device=device)  # Too large for a mark to copy.

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def train(world, folder, script, at=lambda point, index, checkpoints: None):
    """Gives the step that it resumed from, and all that the run ends with."""
    paceline.seed(world, 0)
    data = TensorDataset(torch.randn(90, 8), torch.randint(3, (90,)))
    loader, held_out = DataLoader(data, 4, shuffle=True), DataLoader(data, 10)
    if script.has_shards:
        batches = list(DataLoader(data, 3))
        loader = paceline.Shards(lambda index: iter(batches[index::3]), 3)
    layers = nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Linear
    arguments = (8, 96), (96,), (0.2,), (96, 3)
    models = [
        nn.Sequential(*(kind(*given) for kind, given in zip(layers, arguments, strict=True)))
        for _ in range(script.engines)
    ]
    engines, strategy = [], eval(f"paceline.{script.strategy}")
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        options = {"strategy": strategy, "bitwise": script.bitwise}
        engines.append(paceline.Engine(world, model, optimizer, scheduler, **options))
    steps = paceline.Steps(world, loader, batches_per_step=12, max_steps=STEPS)
    notes, seen, noise = Notes(world.device), paceline.metrics.Sum(), torch.Generator()
    state = {f"engine {number}": engine for number, engine in enumerate(engines)}
    state |= {"steps": steps, "notes": notes, "noise": noise}
    state |= {"seen": seen} if script.has_metric else {}
    place = script.url or folder / "run"
    checkpoints = paceline.Checkpoints(world, place, state, save_on_failure=True)
    resumed, stop = checkpoints.load(), paceline.Stop(world, signals=())

    def evaluate(index):
        def hits(batch):
            at("predict", index, checkpoints)
            return int((models[0](batch[0]).argmax(1) == batch[1]).sum())

        return sum(world.gather(engines[0].predict(hits, held_out)))

    def work(step):
        index = step.index
        notes.begun += world.is_main or not script.counts_on_main
        scale = 1 + torch.rand((), generator=noise).item() + torch.rand(()).item()
        if script.evaluates == "first":
            notes.evaluated += evaluate(index)
        if script.perturbs:
            models[0][0].weight.data[3, 3] += 0.5
        for number, (model, engine) in enumerate(zip(models, engines, strict=True)):

            def loss(batch, model=model, number=number):
                output = model(batch[0])
                at(f"loss {number}", index, checkpoints)
                return F.cross_entropy(output, batch[1]) * scale

            result = engine.backward(loss, step)
            at(f"backward {number}", index, checkpoints)
            if (index + 1) % script.accumulates == 0:
                engine.step()
            at(f"step {number}", index, checkpoints)
        seen.update(sum(int(batch[1].sum()) for batch in step.batches))
        if script.stops is not None:
            if (world.rank, index) == (script.stops, LOST_IN):
                stop.request()
            stop.agreed()
        notes.losses.append(result.loss.item())
        notes.average.data.mul_(0.9).add_(notes.losses[-1])
        if script.evaluates == "marked":
            checkpoints.mark(index)
            evaluate(index)
        if script.evaluates == "last":
            notes.evaluated += evaluate(index)
        if index in script.saves:
            at("save", index, checkpoints)
            checkpoints.save(index)
            at("write", index, checkpoints)
            checkpoints.wait()

    for step in _prefetched(steps) if script.prefetches else steps:
        work(step)
    at("end", STEPS, checkpoints)
    total = paceline.metrics.compute(world, {"seen": seen}) if script.has_metric else {}
    ended = {name: getattr(notes, name) for name in ("begun", "evaluated", "losses")}
    ended |= {"average": notes.average.cpu(), "weights": [one.weights() for one in engines]}
    return resumed, ended | {"seen": total}


def _prefetched(steps):
    steps = iter(steps)
    current = next(steps)
    for coming in steps:
        yield current
        current = coming
    yield current


def dying(world, folder, victims, point, index):
    """The victims die there once every rank has come that far, so that no race decides a test."""

    def at(here, now, checkpoints):
        if (here, now) != (point, index):
            return
        (folder / f"{world.rank}.came").touch()
        if world.rank in victims:
            assert checkpoints._rescuer._deposits.catch_up(60)
            wait_until(lambda: len(list(folder.glob("*.came"))) == world.size, 60)
            os.kill(os.getpid(), signal.SIGKILL)

    return at


def lose(folder, script, point, victims=(1,), index=LOST_IN, size=3, more="", **variables):
    """Run without a launcher until the victims die. Gives all that the survivors printed."""
    source = f"""
        from tests.checkpoint.losing import Path, Script, dying, train
        world = paceline.init()
        at = dying(world, folder := Path({str(folder)!r}), {victims}, {point!r}, {index})
    """
    last = f"train(world, folder, {script}, at)"
    with job(size, folder, source, more, last, **variables) as ranks:
        for victim in victims:
            ranks[victim].finish(-signal.SIGKILL)
        output = "".join(one.finish(1) for rank, one in enumerate(ranks) if rank not in victims)
    return re.sub(r"(?m)^\[rank\d\]:   .*\n", "", output)  # The tracebacks.


def assert_resumes(folder, script, step, processes=1):
    """From that step, and to the bits of a run that nothing has broken."""
    _, expected = run(processes, train, folder / "unbroken", replace(script, url=""))[0]
    resumed, found = run(processes, train, Path(folder), script)[0]
    assert resumed == step
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
