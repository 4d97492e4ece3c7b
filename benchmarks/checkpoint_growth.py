"""How the time and memory of saving, loading and exporting grow with the state's size.

    python benchmarks/checkpoint_growth.py [--megabytes 100 300 1000] [--processes 2]

The state is a replicated stack of 20 MB layers. Times are medians of five rounds after a first;
loading and exporting read from the page cache. Memory is how far the main process's peak resident
size rose above where it stood before (Linux only). It covers all rounds, except for exporting,
which a process does only once. The last line is JSON.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import paceline

LAYER_MEGABYTES = 20
ROUNDS = 5


def megabytes_of(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.6


def measured(
    world, name: str, work: Callable[[], object], afterwards=lambda: None, *, once: bool = False
) -> dict:
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, times, peaks = megabytes_of("VmRSS"), [], []
    for _ in range(1 + ROUNDS):
        world.barrier()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        afterwards()
        peaks.append(megabytes_of("VmHWM") - before)
    return {
        f"{name}_ms": round(1000 * statistics.median(times[1:]), 1),
        f"{name}_mb": round(peaks[0] if once else peaks[-1]),
    }


def measure(megabytes: int, folder: Path) -> dict:
    import torch.distributed.checkpoint  # So that no round pays for importing it.

    from paceline.checkpoint.export import stored_weights
    from paceline.checkpoint.format.weight_files import write_weights
    from paceline.checkpoint.weights import open_checkpoint

    world = paceline.init(device="cpu")
    paceline.seed(world, 0)
    layers = range(megabytes // LAYER_MEGABYTES)
    model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2500, bias=False) for _ in layers))
    checkpoints = paceline.Checkpoints(world, folder / "run", {"model": model})

    def export() -> None:
        write_weights(folder / "out", stored_weights(open_checkpoint(folder / "run")), None)

    figures = {"megabytes": len(layers) * LAYER_MEGABYTES}
    figures |= measured(world, "stall", lambda: checkpoints.save(0), checkpoints.wait)
    figures |= measured(world, "write", lambda: (checkpoints.save(0), checkpoints.wait()))
    figures |= measured(world, "load", checkpoints.load)
    return figures | (measured(world.alone, "export", export, once=True) if world.is_main else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rows = []
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            by_rank = paceline.launch(
                measure, megabytes, Path(folder), processes=arguments.processes
            )
        rows.append(by_rank[0])
        print("  ".join(f"{name} {value}" for name, value in rows[-1].items()), flush=True)
    print(json.dumps({"processes": arguments.processes, "sizes": rows}))


if __name__ == "__main__":
    main()
