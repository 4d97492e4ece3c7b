"""`precision="fp8"` and `compile=True`, which change how a model computes and not what it holds."""

from paceline.model.compile import check_compilable, compile_blocks
from paceline.model.float8 import convert_to_float8
from paceline.model.precision import FLOAT8
from paceline.parallel.backend import Setup


def accelerate(setup: Setup) -> None:
    """Each back end calls it once, before it shards. It does not communicate.

    The model keeps its modules, parameters, hooks and keys, and may be on any device.
    """
    if setup.compile:
        check_compilable(setup.model)
    if setup.precision in FLOAT8:
        emulate = setup.precision == "fp8-emulated"
        convert_to_float8(setup.model, emulate=emulate, split_over=setup.tensor_size)
    if setup.compile:
        compile_blocks(setup.model)
