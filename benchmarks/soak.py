"""Kill, freeze and bring back an elastic job's machines at random, and compare the result.

    python benchmarks/soak.py [--events 100] [--silence 4] [--seed 0] [--etcd HOST:PORT]

Each machine is a launcher on this host. The script never saves by itself. The status is 1 unless
the job ends with the bits of an unbroken run on one process.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

LEAST, MOST = 2, 4
STEP_SECONDS = 0.2
OVERLAP = 0.15  # The share of events that the next one follows before the job has recovered.
PATIENCE = 300


class Update(NamedTuple):
    step: int
    round: int
    rank: int
    size: int
    machine: int
    time: float


def train(folder, length=None):
    """Until the file "enough" appears, or else as the reference, for `length` steps."""
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import paceline
    from paceline.group import membership

    world = paceline.init(device="cpu")
    paceline.seed(world, 0)
    data = TensorDataset(torch.randn(101, 8), torch.randint(3, (101,)))
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.GELU(), nn.Linear(32, 3))
    engine = paceline.Engine(world, model, torch.optim.AdamW(model.parameters()), bitwise=True)
    loader = DataLoader(data, 4, shuffle=True)
    steps = paceline.Steps(world, loader, batches_per_step=6, max_steps=10**6)
    if length is None:
        state = {"engine": engine, "steps": steps}
        paceline.Checkpoints(world, folder / "state", state, save_on_failure=True).load()
    stop = paceline.Stop(world, signals=())
    for step in steps:
        if step.index == length or (length is None and (folder / "enough").exists()):
            stop.request()
        if stop.agreed():
            break
        engine.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), step)
        engine.step()
        if length is None:
            where = membership.current().round, world.rank, world.size, os.environ["MACHINE"]
            with open(folder / "updates", "a") as log:
                log.write(" ".join(map(str, [step.index, *where, time.time()])) + "\n")
            time.sleep(STEP_SECONDS)
    result = step.index, engine.weights()
    if world.is_main and length is None:
        torch.save(result, folder / "result")
    return result


class Job:
    def __init__(self, folder, rendezvous, silence):
        self.folder = folder
        self.up, self.frozen = {}, {}
        self.updates = []
        self._flags = [f"--machines={LEAST}:{MOST}", f"--rendezvous={rendezvous}"]
        self._flags += ["-n1", f"--silence={silence}"]
        self._read = 0
        (folder / "updates").touch()

    def kill(self, machine):
        signal_all(launcher := self.up.pop(machine), signal.SIGKILL)
        launcher.wait()

    def freeze(self, machine):
        self.frozen[machine] = self.up.pop(machine)
        signal_all(self.frozen[machine], signal.SIGSTOP)

    def bring_back(self, machine):
        if machine in self.frozen:
            self.up[machine] = self.frozen.pop(machine)
            signal_all(self.up[machine], signal.SIGCONT)
            return
        command = [sys.executable, "-m", "paceline", "launch", *self._flags]
        with open(self.folder / f"machine-{machine}.log", "a") as log:
            self.up[machine] = subprocess.Popen(
                [*command, __file__, "--train", self.folder],
                env=os.environ | {"MACHINE": str(machine), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def read_updates(self):
        with open(self.folder / "updates") as log:
            log.seek(self._read)
            lines = log.read().split("\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        self.updates += [Update(*map(int, row[:5]), float(row[5])) for row in map(str.split, lines)]

    def await_recovery(self, since):
        """When every machine that is up, and no other, has made an update after `since`."""
        while time.time() < since + PATIENCE:
            self.read_updates()
            first = defaultdict(dict)
            for one in self.updates:
                if one.time > since and one.size == len(self.up):
                    first[one.round].setdefault(one.machine, one.time)
            for times in first.values():
                if times.keys() == self.up.keys():
                    return max(times.values())
            if any(launcher.poll() is not None for launcher in self.up.values()):
                sys.exit(f"A launcher ended. The logs are in {self.folder}.")
            time.sleep(0.1)
        sys.exit(f"The job did not recover in {PATIENCE} s. The logs are in {self.folder}.")

    def first_machine(self):
        return next(one.machine for one in reversed(self.updates) if one.rank == 0)

    def close(self):
        for launcher in [*self.up.values(), *self.frozen.values()]:
            if launcher.poll() is None:
                signal_all(launcher, signal.SIGKILL)


def signal_all(launcher, number):
    """As when the power fails or the kernel stalls: no process has time to tell another."""
    launcher.send_signal(signal.SIGSTOP)
    for child in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(child), number)
    launcher.send_signal(number)


def disturb(job, events, draw):
    """How often each kind of event came, and the pauses of those that came alone."""
    counts, pauses, was_steady = Counter(), defaultdict(list), True
    for number in range(1, events + 1):
        down = [machine for machine in range(MOST) if machine not in job.up]
        if down and (len(job.up) == LEAST or draw.random() < 0.5):
            machine, act = draw.choice(down), job.bring_back
            kind = "thaw" if machine in job.frozen else "new launcher"
        else:
            machine, act = draw.choice(sorted(job.up)), draw.choice([job.kill, job.freeze])
            kind = act.__name__
            counts["losses of rank 0"] += was_steady and machine == job.first_machine()
        counts[kind] += 1
        act(machine)
        acted_at, is_steady = time.time(), draw.random() > OVERLAP or number == events
        words = "the next event comes at once"
        if is_steady:
            pause = job.await_recovery(acted_at) - acted_at
            pauses[kind] += [pause] * was_steady
            words = f"{len(job.up)} machines at step {job.updates[-1].step} after {pause:.1f} s"
        print(f"{number:3}: {kind}, machine {machine}: {words}", flush=True)
        was_steady = is_steady
        time.sleep(draw.uniform(0, 1.5))
    return counts, pauses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--silence", type=float, default=4.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--etcd", metavar="HOST:PORT", help="meet there, and not in a folder")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train)
        return
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are in {folder}.", flush=True)
    place = f"etcd://{options.etcd}/{folder.name}" if options.etcd else folder / "rendezvous"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with contextlib.closing(Job(folder, place, options.silence)) as job:
        for machine in range(MOST):
            job.bring_back(machine)
        job.await_recovery(time.time())
        counts, pauses = disturb(job, options.events, random.Random(options.seed))
        (folder / "enough").touch()
        if any(launcher.wait(PATIENCE) for launcher in job.up.values()):
            sys.exit("The job failed.")
        job.read_updates()
    report(job, counts, pauses)


def report(job, counts, pauses):
    import torch

    length, got = torch.load(job.folder / "result")
    _, wanted = train(job.folder, length)
    is_same = all(torch.equal(wanted[key], got[key]) for key in wanted)
    made = {(one.round, one.step) for one in job.updates}
    print(", ".join(f"{kind}: {count}" for kind, count in sorted(counts.items())))
    for kind, seconds in sorted(pauses.items()):
        if seconds:
            median, longest = statistics.median(seconds), max(seconds)
            print(f"From a {kind} to the next update: median {median:.1f} s, most {longest:.1f} s")
    print(f"{length} steps, {len(made) - len({step for _, step in made})} done twice")
    print(f"The weights {'are' if is_same else 'are NOT'} the unbroken run's, bit for bit.")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
