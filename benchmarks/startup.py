"""Seconds from the command to the first update, beside torchrun.

    python benchmarks/startup.py [--processes 2] [--repeats 11]

Each command trains a small MLP for one AdamW step, and the clock stops when the slowest process
has made it. The commands take turns, after one round that warms the file cache. The last line is
JSON: each command's seconds, and the ratio of Paceline's median to torchrun's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# An installed package has its bytecode, as torch does; the first round writes a checkout's.
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
SCRIPT = """
import os, sys, time
import torch
import torch.nn.functional as F

model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(32, 64), torch.randint(10, (32,))
{update}
with open(os.path.join(sys.argv[1], os.environ["RANK"]), "w") as file:
    file.write(repr(time.time()))
{finish}
"""
PLAIN = SCRIPT.format(
    update="""
torch.distributed.init_process_group("gloo")
F.cross_entropy(torch.nn.parallel.DistributedDataParallel(model)(batch[0]), batch[1]).backward()
optimizer.step()
""",
    finish="torch.distributed.barrier(); torch.distributed.destroy_process_group()",
)
PACELINE = SCRIPT.format(
    update="""
import paceline
engine = paceline.Engine(paceline.init(device="cpu"), model, optimizer)
engine.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), [batch])
engine.step()
""",
    finish="",
)


def commands(processes: int) -> dict[str, tuple[list[str], str]]:
    torchrun = ["torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    launch = ["paceline", "launch", "-n", str(processes)]
    return {
        "torchrun": (torchrun, PLAIN),
        "paceline launch": (launch, PACELINE),
        "paceline launch --no-preload": ([*launch, "--no-preload"], PACELINE),
    }


def seconds_to_first_update(launcher: list[str], source: str) -> float:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as stamps:
        script = Path(folder, "train.py")
        script.write_text(source)
        command = [sys.executable, "-m", *launcher, str(script), stamps]
        started = time.time()
        ran = subprocess.run(command, capture_output=True, text=True, timeout=300, env=VARIABLES)
        if ran.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{ran.stderr}")
        return max(float(stamp.read_text()) for stamp in Path(stamps).iterdir()) - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    contenders = commands(options.processes)
    rounds = [
        {name: seconds_to_first_update(*contender) for name, contender in contenders.items()}
        for _ in range(1 + options.repeats)
    ][1:]
    seconds = {name: [round(taken[name], 3) for taken in rounds] for name in contenders}
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:<30} {medians[name]:.2f} s ({min(times):.2f} to {max(times):.2f})")
    ratio = round(medians["paceline launch"] / medians["torchrun"], 3)
    print(json.dumps({"processes": options.processes, "seconds": seconds, "ratio": ratio}))


if __name__ == "__main__":
    main()
