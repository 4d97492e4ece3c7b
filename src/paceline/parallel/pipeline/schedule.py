"""The order of a stage's work: one forward pass, then one backward pass (1F1B)."""

from collections.abc import Iterator
from typing import Literal

Action = Literal[
    "receive activations",
    "forward",
    "send activations",
    "receive gradients",
    "backward",
    "send gradients",
]


def one_f_one_b(stage: int, stages: int, count: int) -> Iterator[tuple[Action, int]]:
    """Each action with its microbatch. A stage holds activations for `stages - stage` of them.

    NCCL runs a pair's transfers in the order of their calls, and a send waits for its receiver. So
    both ends keep one order: a stage takes the next activations before it returns a gradient.
    """
    ahead = stages - stage - 1

    def action(name: Action, index: int, is_due: bool = True) -> list[tuple[Action, int]]:
        return [(name, index)] if is_due and 0 <= index < count else []

    yield from action("receive activations", 0, stage > 0)
    for index in range(count + ahead):
        yield from action("forward", index)
        yield from action("send activations", index, ahead > 0)
        yield from action("receive gradients", index - ahead, ahead > 0)
        yield from action("backward", index - ahead)
        yield from action("receive activations", index + 1, stage > 0)
        yield from action("send gradients", index - ahead, stage > 0)
