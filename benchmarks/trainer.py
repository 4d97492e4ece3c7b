"""Milliseconds for a step of transformers' Trainer, on `paceline.compat` and on Accelerate.

    python benchmarks/trainer.py [--processes 2] [--starts 5] [--rounds 3] [--transport gloo]

One script trains a GPT-2 of 3.7 M parameters under DDP on the CPU, with one thread a process. The
two libraries take turns to start it, and each start times several rounds of steps after one to warm
up. The last line is JSON: each library's mean step in every round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 20
SCRIPT = """
import json, sys, time
import torch, transformers

if sys.argv[4] == "gloo":
    import paceline
    paceline.init(device="cpu", backend="gloo")

folder, rounds, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
marks = []

class Clock(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if state.global_step % steps == 0:
            marks.append(time.perf_counter())

transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=2048, n_positions=32, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2048, (4096, 32))]
arguments = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    per_device_train_batch_size=4,
    max_steps=steps * (rounds + 1),
    ddp_find_unused_parameters=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
model = transformers.GPT2LMHeadModel(config)
loss = transformers.Trainer(model, arguments, None, rows, callbacks=[Clock()]).train().training_loss
if arguments.process_index == 0:
    times = [1000 * (end - start) / steps for start, end in zip(marks, marks[1:])]
    with open(f"{folder}/result.json", "w") as file:
        json.dump({"times": times, "loss": loss}, file)
"""


def launchers(processes):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return {
        "paceline": ["paceline", "accelerate", "launch", "--cpu", f"--num_processes={processes}"],
        # Accelerate's own launcher starts only one process on a CPU.
        "accelerate": ["torch.distributed.run", f"--nproc-per-node={processes}", *local],
    }


def measure(launcher, rounds, transport):
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        # An empty HF_HOME, so that no config file of the user's takes part.
        variables = {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true", "HF_HOME": folder}
        command = [sys.executable, "-m", *launcher, script, folder, str(rounds), str(STEPS)]
        command.append(transport)
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=300
        )
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(Path(folder, "result.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="in each start")
    parser.add_argument("--transport", choices=["gloo", "memory"], default="gloo")
    options = parser.parse_args()
    times, losses = {}, {}
    for _ in range(options.starts):
        for name, launcher in launchers(options.processes).items():
            result = measure(
                launcher, options.rounds, options.transport if name == "paceline" else "own"
            )
            times.setdefault(name, []).extend(result["times"])
            losses[name] = result["loss"]
    if abs(losses["paceline"] - losses["accelerate"]) > 1e-3:
        sys.exit(f"The two runs did different work. Their mean losses: {losses}")
    for name, found in times.items():
        print(f"{name:<12}{statistics.median(found):8.1f} ms a step")
    print(json.dumps({"processes": options.processes, "milliseconds": times}))


if __name__ == "__main__":
    main()
