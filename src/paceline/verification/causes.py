"""Why two runs part, and the cure, from what was seen where they first did."""

from collections.abc import Iterable

from paceline.verification.records import Collective, Forward

_MOST_NAMES = 4


def _explained(cause: str, cure: str) -> str:
    return f"Cause: {cause}.\nCure: {cure}."


SPLIT_LOADER = _explained(
    "the list of batches or the dataset is sliced by rank, or its batch size follows world.size",
    "give Steps all of the data, with one batch size. It divides the batches itself",
)
OWN_READING = _explained(
    "each process reads its own share of the data, so their number decides the order",
    "give Steps the whole loader, with reading='all' or 'main'",
)
STEP_SIZE = _explained(
    "the size of a step follows the number of processes",
    "update after a fixed number of batches. batches_per_step counts over all processes",
)
SLICED_LIST = _explained(
    "the list of batches is sliced by rank in a way that changes the step",
    "make one list for the whole step, whatever world.size is, and pass world.split(batches), "
    "or use Steps",
)
SHAPES = _explained(
    "the model's sizes follow the number of processes, as a vocabulary that is padded to it does",
    "give it fixed sizes. No strategy needs the data axis to divide them",
)
START = _explained(
    "the model starts from other values, which follow world.size or differ from run to run",
    "build it alike each time, after paceline.seed(world, 0)",
)
EARLY_THREADS = (
    "\nThe runs also began with other numbers of CPU threads, as they do when you start them. If "
    "the script computes data or weights before it builds the Engine, call "
    "torch.set_num_threads(1) first."
)
AMPLIFIED = (
    "\nThis script cannot run with bitwise=True, and the first update agreed. So the difference "
    "may also be rounding that training has amplified. Verify it under plain DDP to be sure."
)
GRADIENT = _explained(
    "the losses agree, so the backward pass or a hook on a gradient depends on the process, or on "
    "its earlier calls",
    "let it depend on its own gradient alone, or edit .grad after engine.backward",
)
BUFFER = _explained(
    "each batch changes it, and a process runs only its own batches",
    "return what the update needs, gather it, and update the buffer outside the loss function",
)
SETTINGS = _explained(
    "the optimizer's settings or their schedule follow the number of processes",
    "do not scale them by world.size. The step is the same on any number",
)
UPDATE = _explained(
    "the gradients agree, so the optimizer or clip_norm depends on the processes, as quantised "
    "shards and random draws do",
    "use one that depends on the gradient alone, or DDP, which runs it whole",
)
UNKNOWN = _explained(
    "none that this command can see. Every batch's loss agrees",
    "please report this script as a fault of Paceline's",
)
OTHER_LENGTH = _explained(
    "when the loop ends depends on the number of processes",
    "decide it from values that all processes share, such as step.index or Result.loss",
)
_NOISE = _explained(
    "random numbers are drawn in the loop's body, where a process draws for its own batches only",
    "draw the noise inside the loss function, where the draws follow the batch",
)


def of_loading(generators: list[str]) -> str:
    cure = (
        "draw from the global generators of torch, NumPy or random, which Paceline seeds for each "
        "batch, and give every process the same data"
    )
    if generators:
        return _explained(
            f"the dataset has its own random generator, {_listed(generators)}, which advances "
            "with the samples that its process loads",
            cure,
        )
    return _explained(
        "the dataset is sliced by rank, or has a generator or other state of its own", cure
    )


def of_batches(*, is_list: bool, drew: bool, has_steps: bool) -> str:
    """`has_steps`: the batches came from `Steps`, and so were alike before the loop's body."""
    if drew and (has_steps or not is_list):
        return _NOISE
    if has_steps or not is_list:
        return _explained(
            "the loop's body changes the batches, by a generator, a rank or state of its own",
            "change them inside the loss function, with the global random generators",
        )
    return f"{SLICED_LIST}\nOr else:\n{_NOISE}" if drew else SLICED_LIST


def of_edits(drew: bool) -> str:
    means = "by random numbers that differ between them" if drew else "by what its process has seen"
    return _explained(
        f"the loop's body changes it on each process {means}",
        "change it alike on all, from gathered values or a generator seeded by step.index",
    )


def of_collective(made: Collective) -> str:
    return _explained(
        f"the loss makes a collective call, {made.name} at {made.line}, which mixes the batches "
        "that happen to run side by side",
        "compute each batch's loss from that batch alone. Loss(value, weight) weighs the batches",
    )


def of_threads(counts: str) -> str:
    return _explained(
        f"the number of CPU threads is {counts}, and they round sums otherwise",
        "give torch.set_num_threads a fixed number",
    )


def of_loss(ours: Forward, theirs: Forward, step: Iterable[Forward], *, drew: bool) -> str:
    """`step` has all the calls of the function in this step, on few processes."""
    differing = [name for name, one in ours.variables.items() if theirs.variables.get(name) != one]
    changed = {name for one in (*step, theirs) for name in one.changed}
    shown = f"\nThese differ when it is called: {_listed(differing)}." if differing else ""
    if drew:  # A list of noise that the function uses up would look like its own state.
        kept = " The function may also keep state between calls." * bool(changed & set(differing))
        return _NOISE + shown + kept
    if kept_names := [name for name in differing if name in changed]:
        return _explained(
            f"the loss function keeps state between its calls, in {_listed(kept_names)}, and a "
            "process makes only its own calls",
            "return such values as Loss.output, and update the state outside the function. For "
            "random numbers, use the global generators",
        )
    if ours.draws != theirs.draws:
        cause = "the loss function's random draws differ: it seeds them, or draws by the process"
        return _explained(cause, "leave the seeding to Paceline, which does it for each batch")
    cause = "the loss depends on more than its batch and the model: on the rank, on world.size, "
    cause += "on state that is kept between calls, or on a collective"
    return _explained(cause, "compute it from the batch and the model alone") + shown


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(f"`{name}`" for name in names[:_MOST_NAMES]) + more


_FOR_ACCELERATE = {
    STEP_SIZE: _explained(
        "the size of a step follows the number of processes",
        "put accelerator.accumulate(model) around each batch's work, so that fewer processes can "
        "make up for it with gradient_accumulation_steps",
    ),
    GRADIENT: _explained(
        "the batches agree, so the loss depends on the process: it gathers from the others, draws "
        "from a generator of its own, keeps state, or is scaled by num_processes",
        "let each batch's loss depend on that batch and the global generators alone",
    ),
    SETTINGS: _explained(
        "the optimizer's settings or their schedule follow the number of processes",
        "do not scale the rate by num_processes, and build the schedule after prepare(), from the "
        "prepared loader's length",
    ),
}
_RAISED = (
    "\nOn fewer processes, this command raised accelerator.gradient_accumulation_steps to keep the "
    "step's size. A script that uses its own copy of that number should read it from there."
)
_LATE = "\nThe first update agreed, so it may also be rounding that training has amplified."


def for_accelerate(cause: str, is_raised: bool, *, is_late: bool) -> str:
    """In the words of a script that is written for Accelerate."""
    notes = _RAISED * (is_raised and cause in _FOR_ACCELERATE) + _LATE * is_late
    return _FOR_ACCELERATE.get(cause, cause) + notes
