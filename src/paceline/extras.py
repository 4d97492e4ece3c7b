"""Import an optional package, or say how to install it."""

import functools
import importlib
from importlib import metadata
from types import ModuleType

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def require(module: str, *, extra: str, package: str | None = None) -> ModuleType:
    """Import `module`, which Paceline's `extra` installs as `package` (by default, its own name).

    Raises ImportError, with the install command, where it is missing or too old.
    """
    top = module.partition(".")[0]
    name, listed = str(canonicalize_name(package or top)), _requirements(extra)
    if name not in listed:
        listed = {name: Requirement(package or top)}
    wanted = listed[name]
    packages = " ".join(f"'{one.name}{one.specifier}'" for one in listed.values())
    fix = f"Run: pip install {packages} (Paceline's [{extra}] extra)"
    installed = _installed_version(wanted.name, top)
    if installed is not None and not wanted.specifier.contains(installed, prereleases=True):
        raise ImportError(f"{wanted.name} {installed} is too old: need {wanted.specifier}. {fix}")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there; one of its own dependencies is not.
        raise ImportError(f"This needs {wanted.name}, which is not installed. {fix}") from None


@functools.cache
def _requirements(extra: str) -> dict[str, Requirement]:
    """The extra's lines in pyproject.toml; a source tree that was never installed has none."""
    try:
        lines = map(Requirement, metadata.requires("paceline") or [])
    except metadata.PackageNotFoundError:
        return {}
    chosen = (line for line in lines if line.marker and line.marker.evaluate({"extra": extra}))
    return {canonicalize_name(line.name): line for line in chosen}


def _installed_version(*names: str) -> str | None:
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
