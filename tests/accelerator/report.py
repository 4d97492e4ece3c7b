"""What `make test-gpu` runs: tests and a benchmark on this machine's GPUs, and then a report.

It needs torch, pytest with pytest-timeout, hypothesis and Paceline's own dependencies. It uses no
network, and ends within 8 minutes. With the simulated device it is a rehearsal of itself.
"""

import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[2]
TESTS = {
    "tests/parallel/test_conformance.py": "conformance",
    "tests/accelerator/test_host_waits.py": "host waits",
    "tests/accelerator/test_late_checks.py": "late checks",
    "tests/accelerator/test_draws.py": "random draws",
    "tests/engine/test_bitwise.py": "the same bits",
}
_GRACE_SECONDS = 10


def main():
    if not torch.accelerator.is_available():
        sys.exit("torch finds no GPU here. `make rehearse-gpu` runs this on the simulated device.")
    kind, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
    is_rehearsal, began = kind.type == "sim", time.monotonic()
    backend = torch.distributed.get_default_backend_for_device(kind)
    lines = [f"Python {platform.python_version()}, torch {torch.__version__}, {count} x {kind}"]
    if is_rehearsal:
        lines.append("A rehearsal: no GPU ran, simccl stood in for gloo, and times mean nothing.")
    several = (
        ["--processes=2", "--share-gpu"],
        "2 processes sharing one GPU over gloo, whose own waits are not counted",
    )
    if count > 1:
        counts = ",".join(map(str, range(2, min(count, 3) + 1)))
        several = [f"--processes={counts}"], f"{counts} processes over {backend}"
    stages = [
        tests(["--processes=1"], f"1 process over {backend}", seconds=110),
        tests(*several, seconds=190),
        benchmark(count, is_rehearsal, seconds=140),
    ]
    lines += [line for _, found in stages for line in found]
    has_passed = all(passed for passed, _ in stages)
    verdict = f"{'PASSED' if has_passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
    print("", "=" * 80, *lines, verdict, sep="\n")
    sys.exit(not has_passed)


def tests(options, title, seconds):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.xml")
        arguments = ["-m", "pytest", "-q", "--tb=short", f"--junitxml={file}", *options, *TESTS]
        status, _ = python(arguments, seconds)
        cases = list(ElementTree.parse(file).iter("testcase")) if file.exists() else []
    lines = [f"{title}:" + (f" stopped after {seconds} s" if status is None else "")]
    has_passed = status == 0
    for path, topic in TESTS.items():
        module = path.removesuffix(".py").replace("/", ".")
        ran = [one for one in cases if one.get("classname") == module]
        ran = [one for one in ran if one.find("skipped") is None]
        failed = [one for one in ran if {"failure", "error"} & {part.tag for part in one}]
        lines.append(f"  {topic:<14} {len(ran) - len(failed)} passed, {len(failed)} failed")
        lines += [f"    {one.get('name')}" for one in failed[:5]]
        has_passed &= bool(ran)
    return has_passed, lines


def benchmark(count, is_rehearsal, seconds):
    launch = ["-m", "paceline", "launch", "-n", str(count), "benchmarks/gpu.py"]
    status, output = python([*launch, *["--tiny"] * is_rehearsal], seconds, capture=True)
    # NCCL may log to the same stream.
    results = [line for line in output.splitlines() if line.startswith('{"gpu"')]
    if status != 0 or not results:
        return False, [f"bf16 steps: {'out of time' if status is None else 'failed'}"]
    figures = json.loads(results[0])
    times = {name: statistics.median(rounds) for name, rounds in figures["milliseconds"].items()}
    lines = [f"bf16 steps of {figures['parameters'] / 1e6:.1f} M parameters on {figures['gpu']}:"]
    for name, milliseconds in times.items():
        ratio = milliseconds / times["tuned"]
        lines.append(f"  {name:<14} {milliseconds:8.1f} ms   {ratio:.2f} of tuned PyTorch's")
    return True, lines + [
        f"  {name:<14} skipped: {why}" for name, why in figures["skipped"].items()
    ]


def python(arguments, seconds, capture=False):
    """Its status, which is None if it ran out of time, and what it printed."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE if capture else None,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            output, _ = child.communicate(timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            child.send_signal(signal.SIGINT)  # pytest then writes what it has.
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
            if isinstance(error, KeyboardInterrupt):
                raise
            return None, ""
    return child.returncode, output


if __name__ == "__main__":
    main()
