"""Generating with gpt2 offloaded to disk, on Paceline and on Accelerate itself.

    python benchmarks/offload.py [--starts 3] [--rounds 8] [--tokens 8] [--cold]

Each library has a process of its own, and they take turns at generating, so that both meet the same
load. A ratio is Paceline's figure divided by Accelerate's: the time of one round, or the peak
memory of one start. `--cold` drops the checkpoint from the page cache before every token, as if the
model did not fit into memory (Linux only).
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

TIME, MEMORY = "ms a token", "peak MB"


def forget(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def serve(library, folder, tokens, cold):
    """Generates once for each line of input."""
    if library == "paceline":
        import paceline.compat

        paceline.compat.install()
    import accelerate
    import torch
    import transformers

    assert accelerate.dispatch_model.__module__.partition(".")[0] == library
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": "disk"})
    assert all(parameter.is_meta for parameter in model.parameters())
    if cold:
        model.register_forward_pre_hook(lambda *_: forget(Path(folder, "model.safetensors")))

    prompt = torch.arange(100, 116)[None]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    for _ in sys.stdin:
        began = time.perf_counter()
        text = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        milliseconds = 1000 * (time.perf_counter() - began) / tokens
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        print(
            json.dumps({TIME: milliseconds, MEMORY: megabytes, "text": text.tolist()}), flush=True
        )


def ask(process):
    print(file=process.stdin, flush=True)
    return json.loads(next(line for line in process.stdout if line.startswith("{")))


def one_start(folder, rounds):
    """Both libraries' figures for each round. A first round warms up."""
    command = [sys.executable, __file__, *sys.argv[1:], "--one"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "paceline", folder], **pipes) as ours,
        subprocess.Popen([*command, "accelerate", folder], **pipes) as theirs,
    ):
        found = []
        for number in range(rounds + 1):
            order = -1 if number % 2 else 1
            found.append([ask(process) for process in (ours, theirs)[::order]][::order])
    assert all(a["text"] == b["text"] for a, b in found), "They generate different tokens."
    return found[1:]


def report(figure, pairs):
    medians = [statistics.median(pair[side][figure] for pair in pairs) for side in (0, 1)]
    ratios = [ours[figure] / theirs[figure] for ours, theirs in pairs]
    print(
        f"{figure}: Paceline {medians[0]:.1f}, Accelerate {medians[1]:.1f}, ratio "
        f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    )


def compare(starts, rounds):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    folder = snapshot_download("openai-community/gpt2", allow_patterns=files)
    found = [one_start(folder, rounds) for _ in range(starts)]
    report(TIME, [pair for pairs in found for pair in pairs])
    report(MEMORY, [pairs[-1] for pairs in found])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        serve(*given.one, given.tokens, given.cold)
    else:
        compare(given.starts, given.rounds)
