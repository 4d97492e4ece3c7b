"""Kill a job that does nothing but save, at random moments, and load what it leaves.

    python benchmarks/kill_saves.py [--kills 200] [--seed 0]

Each round forks two processes. They load the folder that the last round left, check every element,
and save in a loop with keep=1; every other save replaces the step before it. SIGKILL then hits
one of them or both. A round is whole where it loads all of one save, and none older than the last
that `wait` returned from. The last line is JSON, and the exit status is 1 unless all were whole.
"""

import argparse
import itertools
import json
import logging
import multiprocessing.connection
import os
import random
import socket
import tempfile
import time
import warnings
from pathlib import Path

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Each survivor would report its loss.

import torch
import torch.distributed.checkpoint  # Once, here, and not in every forked process.

import paceline
from paceline import Checkpoints

PROCESSES = 2
FORK = multiprocessing.get_context("fork")


class Numbered:
    """8 MB in which every value tells which save it is from."""

    def __init__(self) -> None:
        self.number = -1

    def state_dict(self) -> dict:
        tensors = [torch.full((250_000,), self.number) for _ in range(4)]
        return {"number": self.number, "tensors": tensors}

    def load_state_dict(self, state: dict) -> None:
        self.number = state["number"]
        if len(state["tensors"]) != 4 or any((t != self.number).any() for t in state["tensors"]):
            raise AssertionError(f"Save {self.number} is mixed with another.")


def job(rank: int, port: int, folder: Path, finished, whole) -> None:
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": PROCESSES, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.set_num_threads(1)
    logging.disable()
    warnings.simplefilter("error")  # A damaged checkpoint is a failure, even if passed over.
    warnings.filterwarnings("ignore", "A save of step .* was begun but not finished")
    world, state = paceline.init(device="cpu", timeout=60), Numbered()
    checkpoints = Checkpoints(world, folder, {"state": state}, keep=1)
    step = checkpoints.load()
    if state.number < finished.value or step != (state.number // 2 if state.number >= 0 else None):
        raise AssertionError(f"Save {finished.value} had finished, but {state.number} was loaded.")
    world.barrier()
    try:
        for count in itertools.count():
            state.number += 1
            checkpoints.save(state.number // 2)
            if count == 0 and world.is_main:
                whole.send(True)
            checkpoints.wait()
            finished.value = state.number
    except RuntimeError:  # The other process was killed.
        os._exit(0)


def one_round(folder: Path, finished, draw: random.Random) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours, theirs = FORK.Pipe()
    processes = [
        FORK.Process(target=job, args=(rank, port, folder, finished, theirs))
        for rank in range(PROCESSES)
    ]
    for process in processes:
        process.start()
    whole = ours in multiprocessing.connection.wait([ours, *(p.sentinel for p in processes)], 60)
    time.sleep(draw.uniform(0, 0.1))
    victims = draw.choice([processes[:1], processes[1:], processes])
    for process in victims:
        process.kill()
    time.sleep(0.03)  # Lets a survivor do whatever it does about that.
    for process in processes:
        process.kill()
        process.join()
    return whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, finished = random.Random(arguments.seed), FORK.RawValue("q", -1)
    whole = mid_save = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if not one_round(folder, finished, draw):
            raise SystemExit("The first job did not start.")
        for _ in range(arguments.kills):
            mid_save += len(list(folder.glob("*step-*"))) > 1
            whole += one_round(folder, finished, draw)
    figures = {"kills": arguments.kills, "whole": whole, "left_work_half_done": mid_save}
    print(json.dumps(figures | {"saves": finished.value + 1}))
    raise SystemExit(whole != arguments.kills)


if __name__ == "__main__":
    main()
