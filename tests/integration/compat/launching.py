"""Run one script on Accelerate itself, or on Paceline."""

import os
import subprocess
import sys
from pathlib import Path

import torch

SCRIPTS = Path(__file__).parent / "scripts"
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}


def start(*command, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env=os.environ | QUIET | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done


def on_accelerate(processes, script, out, *arguments):
    """Its own launcher starts only one CPU process, so torchrun starts several."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", processes] * (processes > 1)
    if launcher:
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    start(*launcher, SCRIPTS / script, out, *arguments, ACCELERATE_USE_CPU="true")
    return records(out, processes, served=False)


def on_paceline(processes, script, out, *arguments, settings=""):
    (config := out / "launch.yaml").write_text(
        f"use_cpu: true\nnum_processes: {processes}\n{settings}"
    )
    launcher = ["-m", "paceline", "accelerate", "launch", "--config_file", config]
    start(*launcher, SCRIPTS / script, out, *arguments)
    return records(out, processes, served=True)


def records(out, processes, served):
    found = [torch.load(out / f"{rank}.pt") for rank in range(processes)]
    assert [one.pop("served by Paceline") for one in found] == [served] * processes
    return found


def differences(found, expected, tolerance=1e-5, path=""):
    """Where two records differ, as lines of text."""
    if isinstance(expected, dict) and isinstance(found, dict) and found.keys() == expected.keys():
        pairs = [(f"{path}/{key}", found[key], expected[key]) for key in expected]
    elif isinstance(expected, list | tuple) and type(found) is type(expected):
        if len(found) != len(expected):
            return [f"{path}: {found} instead of {expected}"]
        pairs = [
            (f"{path}[{n}]", *pair) for n, pair in enumerate(zip(found, expected, strict=True))
        ]
    else:
        return [] if _close(found, expected, tolerance) else [f"{path}: {found}, not {expected}"]
    return [line for at, *pair in pairs for line in differences(*pair, tolerance, at)[:3]]


def _close(found, expected, tolerance):
    if isinstance(expected, torch.Tensor) and isinstance(found, torch.Tensor):
        alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        return alike and torch.allclose(found, expected, rtol=tolerance, atol=tolerance)
    if isinstance(expected, float) and isinstance(found, float):
        return abs(found - expected) <= tolerance * abs(expected)
    return type(found) is type(expected) and found == expected
