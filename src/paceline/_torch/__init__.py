"""Every risky use of torch's private API, and the versions of torch that were tested.

Each function here has a test in tests/_torch that fails when torch changes what it relies on. One
more test there refuses any other private name of torch's in the rest of the package.
"""

import warnings

import torch
from packaging.version import Version

NEWEST_TESTED = "2.14"


def warn_if_untested() -> None:
    if Version(torch.__version__).release[:2] > Version(NEWEST_TESTED).release:
        warnings.warn(
            f"Paceline was tested with torch up to {NEWEST_TESTED}, and this is "
            f"{torch.__version__}. It relies on internals of torch, mostly for FSDP, so compare a "
            f"short run with one process, or install 'torch=={NEWEST_TESTED}.*'.",
            stacklevel=3,
        )
