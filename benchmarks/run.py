"""Run the timed benchmarks, and write their tables into docs/performance.md and the README.

    make bench
    python benchmarks/run.py [SECTION ...]

It takes about 25 minutes, and nothing else may run on the machine meanwhile.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
README = HERE.parent / "README.md"
HEADLINES = {
    "`tiny`, 2": "A step of a tiny MLP",
    "`convnet`, 2": "A step of a small convolutional net",
    "`transformer`, 2": "A step of a 7.4 M transformer",
}
PAUSES = {
    "evaluating": "Evaluating and gathering 500 batches",
    "saving": "The stall of saving 403 MB",
}
STEPS = [
    ("tiny", 1),
    ("tiny", 2),
    ("convnet", 2),
    ("transformer", 2),
    ("accumulated", 2),
    ("distilgpt2", 2),
]
RIVALS = {
    "tuned": "Tuned DDP",
    "plain": "Plain DDP",
    "accelerate": "Accelerate",
    "fabric": "Fabric",
    "floor": "No communication",
}


def measure(script, *arguments, processes=None):
    launcher = ["-m", "paceline", "launch", "-n", str(processes)] if processes else []
    command = [sys.executable, *launcher, str(HERE / script), *arguments]
    print(script, *arguments, flush=True)
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=variables)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def ratios(ours, theirs):
    """Round by round, so that a slow moment of the machine weighs on both alike."""
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]


def with_spread(values):
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def milliseconds(values):
    middle = statistics.median(values)
    return f"{middle:,.0f} ms" if middle >= 100 else f"{middle:.3g} ms"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def steps_table(steps, shared):
    rows = [
        [name, milliseconds(times["paceline"])]
        + [with_spread(ratios(times["paceline"], times[rival])) for rival in RIVALS]
        + [beside_one(shared[name])[1] if name in shared else ""]
        for name, times in steps.items()
    ]
    return table(
        ["Workload, processes", "Paceline", *RIVALS.values(), "Tuned DDP, from shared memory"], rows
    )


def headline_table(steps, pauses):
    def beside(times, rival):
        return f"{statistics.median(ratios(times['paceline'], times[rival])):.2f}"

    rows = [
        [work, beside(steps[name], "accelerate"), beside(steps[name], "tuned")]
        for name, work in HEADLINES.items()
    ]
    rows += [[work, beside(pauses[name], "accelerate"), ""] for name, work in PAUSES.items()]
    return table(["Work", "Beside Accelerate", "Beside hand-tuned DDP"], rows)


def pauses_table(pauses):
    trainer = measure("trainer.py")["milliseconds"]
    seconds = measure("startup.py")["seconds"]
    start = [[1000 * one for one in seconds[name]] for name in ("paceline launch", "torchrun")]

    def beside_accelerate(times):
        return times["paceline"], times["accelerate"], "Accelerate"

    pairs = {
        **{work: beside_accelerate(pauses[name]) for name, work in PAUSES.items()},
        "From the command to the first update": (*start, "torchrun"),
        "A step of transformers' Trainer on `paceline.compat`": beside_accelerate(trainer),
    }
    rows = [
        [work, milliseconds(ours), rival, with_spread(ratios(ours, theirs))]
        for work, (ours, theirs, rival) in pairs.items()
    ]
    return table(["Work, on 2 processes", "Paceline", "Beside", "Ratio"], rows)


def bitwise_table():
    rows = [
        [
            f"{case['strategy']}, `{case['workload']}`",
            with_spread(ratios(case["bitwise_ms"], case["default_ms"])),
            f"{case['more_gradients']:+.2f}",
        ]
        for case in measure("bitwise.py")
    ]
    return table(["Strategy, workload", "Time, beside the default", "Memory, in gradients"], rows)


def growth_tables():
    growth, sizes = (
        measure("growth.py"),
        measure("checkpoint_growth.py", "--megabytes", "100", "1000"),
    )
    times = list(growth["milliseconds"].items())
    rows = [
        [small, large, f"{after / before:.1f}"]
        for (small, before), (large, after) in zip(times[::2], times[1::2], strict=True)
    ]
    small, large = sizes["sizes"]
    for verb, key in {"Writing": "write", "Loading": "load", "Exporting": "export"}.items():
        rows.append([f"{verb} 100 MB", "1 GB", f"{large[f'{key}_ms'] / small[f'{key}_ms']:.1f}"])
    memory = [
        [f"{size['megabytes']:,.0f} MB"]
        + [f"{size[f'{key}_mb']:.0f} MB" for key in ("stall", "load", "export")]
        for size in (small, large)
    ]
    counts = growth["collectives"]
    return {
        "growth": table(["From", "To", "Times as long"], rows),
        "memory": table(["State", "To save", "To load", "To export"], memory),
        "messages": table(
            ["Processes", *counts],
            [["Collectives in a step", *(f"{n:g}" for n in counts.values())]],
        ),
    }


def draw(steps, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "paceline", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    names = {"paceline": "Paceline"} | {key: RIVALS[key] for key in RIVALS if key != "floor"}
    colours = ["#0b6e4f", "#5b7c99", "#a9bccd", "#e0a030", "#9b7ab8"]
    for place, (key, label) in enumerate(names.items()):
        heights = [statistics.median(ratios(one[key], one["paceline"])) for one in steps.values()]
        positions = [column + (place - 2) * 0.17 for column in range(len(steps))]
        bars = axes.bar(positions, heights, 0.16, label=label, color=colours[place])
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(steps)), [name.replace("`", "") for name in steps])
    axes.set(xlabel="Workload, processes", ylabel="Time for a step, with Paceline as 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(name, text, path=PAGE):
    marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.S)
    page, found = marked.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text())
    if not found:
        sys.exit(f"{path} has no place marked {name}, for:\n{text}")
    path.write_text(page)


def step_times(workload, *more, processes=2):
    return measure("training.py", workload, *more, processes=processes)


def beside_one(times, ours="paceline", theirs="tuned"):
    return [milliseconds(times[ours]), with_spread(ratios(times[ours], times[theirs]))]


def write_steps():
    steps = {f"`{name}`, {count}": step_times(name, processes=count) for name, count in STEPS}
    shared = {
        f"`{name}`, {count}": step_times(name, "paceline", "tuned", "--transport=memory")
        for name, count in STEPS
        if count > 1
    }
    write("steps", steps_table(steps, shared))
    draw(steps, PAGE.with_suffix(".svg"))
    pauses = measure("pauses.py", processes=2)
    write("pauses", pauses_table(pauses))
    write("headline", headline_table(steps, pauses), README)


def write_sharded():
    pair = "paceline-fsdp", "fully_shard"
    rows = [
        [f"`{name}`", *beside_one(step_times(name, *pair, "--rounds=9"), *pair)]
        for name in ("transformer", "accumulated", "distilgpt2")
    ]
    write("sharded", table(["Workload", "Paceline", "Beside `fully_shard`"], rows))


def write_network():
    rows = [
        [f"`{name}`", *beside_one(measure("network.py", name, "paceline", "tuned", "--rounds=7"))]
        for name in ("tiny", "convnet", "transformer")
    ]
    write("network", table(["Workload", "Paceline", "Beside tuned DDP"], rows))


def write_processes():
    rows = []
    for count in 2, 4, 8:
        found = (
            step_times(name, "paceline", "tuned", "--rounds=5", processes=count)
            for name in ("tiny", "convnet")
        )
        rows.append([count, *(cell for times in found for cell in beside_one(times))])
    header = ["Processes", "`tiny`", "Beside tuned DDP", "`convnet`", "Beside tuned DDP"]
    write("processes", table(header, rows))


def write_growth():
    for name, text in growth_tables().items():
        write(name, text)


SECTIONS = {
    "steps": write_steps,
    "sharded": write_sharded,
    "network": write_network,
    "processes": write_processes,
    "bitwise": lambda: write("bitwise", bitwise_table()),
    "growth": write_growth,
}


def main():
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"There is no section {min(unknown)!r}. Name any of {', '.join(SECTIONS)}.")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
