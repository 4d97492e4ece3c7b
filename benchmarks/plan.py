"""`paceline plan` against real runs of the same script.

    python benchmarks/plan.py [--processes 2 4] [--length 1024]

It trains the tiny models of examples/large_model.py in float32 over gloo, with four batches for
each copy of the model. Real memory is how far the resident size of a stage's first process rose
above where it stood before the model was built. Real traffic is what its sockets sent in the second
step (Linux only). Each ratio is the plan's figure over the real one. The last line is JSON.
"""

import argparse
import contextlib
import gc
import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from fsdp_memory import Rise, return_freed_memory

import paceline

SCRIPT = Path(__file__).parents[1] / "examples" / "large_model.py"
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
LAYOUTS = {
    2: [
        "--strategy ddp",
        "--strategy fsdp",
        "--strategy ddp --context 2",
        "--strategy ddp --pipeline 2",
        "--strategy ddp --expert 2 --model tiny-moe",
    ],
    4: [
        "--strategy fsdp --strategy.sync_each_batch",
        "--strategy fsdp --tensor 2",
        "--strategy ddp --pipeline 2 --context 2",
        "--strategy fsdp --pipeline 2 --strategy.activation_checkpointing",
    ],
}


def flags_of(layout, processes, length):
    sizes = re.findall(r"--(?:tensor|context|pipeline) (\d+)", layout)
    batches = 4 * processes // math.prod(map(int, sizes))
    common = f"--model tiny --precision null --length {length} --batches-per-step {batches}"
    return f"{common} {layout}".split()


def planned(flags, processes):
    """The peak and the traffic of each stage."""
    command = [sys.executable, "-m", "paceline", "plan", "-n", str(processes), SCRIPT, *flags]
    text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    rows = (re.search(f"^{name}.*", text, re.M)[0] for name in ("Peak memory", "Sent in a step"))
    found = [re.findall(r"([\d.]+) (\w?B)", row) for row in rows]
    return list(zip(*([float(n) * UNITS[unit] for n, unit in row] for row in found), strict=True))


def bytes_sent():
    total = 0
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(number, socket.AF_INET, 1) as one:
            info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
            total += int.from_bytes(info[120:128], "little")  # tcpi_bytes_acked
    return total


def measured(flags):
    sys.path.insert(0, str(SCRIPT.parent))
    from large_model import Settings, train

    return_freed_memory()
    world = paceline.init(device="cpu", backend="gloo")
    list(train(world, paceline.config.parse(Settings, [*flags, "--steps", "1"])))  # Loads the code.
    gc.collect()
    rise, steps = Rise(), train(world, paceline.config.parse(Settings, flags))
    next(steps)
    before = bytes_sent()
    next(steps)
    world.barrier()
    return rise.peak() * 1e6, bytes_sent() - before


def compare(layout, processes, length):
    flags = flags_of(layout, processes, length)
    plan, real = planned(flags, processes), paceline.launch(measured, flags, processes=processes)
    pairs = list(zip(plan, real[:: processes // len(plan)], strict=True))
    return {
        "processes": processes,
        "layout": layout,
        "real_mb": [round(found[0] / 1e6) for _, found in pairs],
        "memory": [round(ours[0] / found[0], 2) for ours, found in pairs],
        "traffic": [round(ours[1] / found[1], 2) for ours, found in pairs],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4], choices=LAYOUTS)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--only", metavar="FLAGS", help="one layout, as the script's flags")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    runs = []
    for processes in options.processes:
        for layout in [options.only] if options.only else LAYOUTS[processes]:
            runs.append(compare(layout, processes, options.length))
            print(runs[-1], flush=True)
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
