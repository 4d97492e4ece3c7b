"""The plan as text: a table for each process, and the settings that cost the most."""

from collections.abc import Iterator, Sequence
from typing import get_args

from paceline.planning.figures import Figures, Kind

_LEFT_OUT = (
    "It leaves out the device's own context, NCCL's buffers, kernels' workspaces, what the "
    "allocator holds in reserve, and what compile saves."
)
_COSTLY = 0.2  # Of the peak, or of a step's time.


def report(stages: Sequence[Figures], processes: int) -> str:
    first, width = stages[0], processes // len(stages)
    grid = ", ".join(f"{name}={size}" for name, size in first.grid.items() if size > 1)
    spans = [(start, start + width - 1) for start in range(0, processes, width)]
    rows = [["Processes", *(str(a) if a == b else f"{a}-{b}" for a, b in spans)]]
    rows.append(["Peak memory", *(size_of(stage.total) for stage in stages)])
    for kind in get_args(Kind):
        if any(sizes := [stage.peak.get(kind, 0) for stage in stages]):
            rows.append([f"  {kind}", *map(size_of, sizes)])
    rows.append(["Sent in a step", *(size_of(sum(stage.sent.values())) for stage in stages)])
    for axis in first.grid:
        if any(sizes := [stage.sent.get(axis, 0) for stage in stages]):
            rows.append([f"  {axis} axis", *map(size_of, sizes)])
    name, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    table = ["  ".join([row[0].ljust(name), *map(str.rjust, row[1:], widths)]) for row in rows]
    title = f"{first.strategy} with {grid or 'one process'}, and batches_per_step={first.batches}."
    notes = [f"- {one}" for one in _advice(max(stages, key=lambda stage: stage.total))]
    return "\n".join([title, "", *table, "", *notes, f"This is a prediction. {_LEFT_OUT}"])


def size_of(count: float) -> str:
    units = (
        (unit, count / 1000**power) for power, unit in enumerate(("B", "kB", "MB", "GB", "TB"))
    )
    unit, value = next((one for one in units if one[1] < 999.5), ("PB", count / 1e15))
    return f"{value:.3g} {unit}"


def _advice(stage: Figures) -> Iterator[str]:
    """For the stage with the highest peak."""
    grid, peak, costly = stage.grid, stage.peak, _COSTLY * stage.total
    if stage.unsharded > costly / 2:
        yield (
            f"Each process holds {size_of(stage.unsharded)} of unsharded gradient between its "
            f"{stage.microbatches} microbatches. FSDP(sync_each_batch=True) shards it after each."
        )
    copies = grid["data"] * grid["context"]
    if stage.strategy == "DDP" and copies > grid["expert"]:
        state = sum(peak.get(kind, 0) for kind in ("weights", "gradients", "optimizer state"))
        if state > 2 * costly:
            yield (
                f"{size_of(state)} of weights, gradients and optimizer state are the same on many "
                "processes. FSDP() shards them."
            )
    if peak.get("activations", 0) > 2 * costly and not stage.recomputes:
        yield (
            f"Activations take {size_of(peak['activations'])}. With activation_checkpointing=True "
            "the blocks keep only their inputs."
        )
    if stage.largest_activation > costly / 2 and grid["context"] > 1:
        yield (
            f"One activation takes {size_of(stage.largest_activation)}. If it is the logits, "
            "paceline.sum_over_tokens splits them over the context axis."
        )
    waits = (grid["pipeline"] - 1) / (stage.microbatches + grid["pipeline"] - 1)
    if waits > _COSTLY:
        yield (
            f"With {stage.microbatches} microbatches, {grid['pipeline']} stages wait for "
            f"{waits:.0%} of each step. Use more and smaller batches."
        )
    if idle := -stage.batches % grid["data"]:
        yield (
            f"{idle} of the data axis's {grid['data']} processes lack their last batch. Make "
            f"batches_per_step a multiple of {grid['data']}, and give the script that much data."
        )
    if stage.updates < 2:
        yield "The script made only one update, so the peak may lack the optimizer's state."
    if stage.guessed:
        yield (
            f"The shapes that {', '.join(stage.guessed)} gave depend on values, which were not "
            "computed. The figures may be off."
        )
