"""Generating with gpt2 offloaded to disk, on Paceline and on Accelerate itself.

    python benchmarks/offload.py [--rounds 5] [--tokens 32] [--cold]

Each round starts one new process for each library, and they take turns at going first. The ratios
are Paceline's figure divided by Accelerate's in the same round. `--cold` drops the checkpoint from
the page cache before every token, as if the model did not fit into memory (Linux only).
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

LIBRARIES = ("paceline", "accelerate")


def forget(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(library, folder, tokens, cold):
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

    def generate(count):
        prompt = torch.arange(100, 116)[None]
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **lengths)

    generate(2)
    began = time.perf_counter()
    text = generate(tokens)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return {"ms a token": 1000 * seconds / tokens, "peak MB": megabytes, "text": text.tolist()}


def compare(rounds):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    found = {library: [] for library in LIBRARIES}
    for number in range(rounds):
        for library in LIBRARIES[:: -1 if number % 2 else 1]:
            command = [sys.executable, __file__, *sys.argv[1:], "--one", library, folder]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900)
            found[library].append(json.loads(done.stdout.splitlines()[-1]))
    ours, theirs = found.values()
    assert all(one["text"] == theirs[0]["text"] for one in ours), "They generate different tokens."
    for figure in ("ms a token", "peak MB"):
        medians = [statistics.median(one[figure] for one in runs) for runs in (ours, theirs)]
        ratios = [a[figure] / b[figure] for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{figure}: Paceline {medians[0]:.1f}, Accelerate {medians[1]:.1f}, ratio "
            f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one, options.tokens, options.cold)))
    else:
        compare(options.rounds)
