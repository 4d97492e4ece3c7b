"""Import an optional package, or say how to install it."""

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
    wanted = _requirement(package or top, extra)
    fix = f"Run: pip install '{wanted.name}{wanted.specifier}' (part of Paceline's [{extra}] extra)"
    installed = _installed_version(wanted.name, top)
    if installed is not None and not wanted.specifier.contains(installed, prereleases=True):
        raise ImportError(f"{wanted.name} {installed} is too old: need {wanted.specifier}. {fix}")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there; one of its own dependencies is not.
        raise ImportError(f"This needs {wanted.name}, which is not installed. {fix}") from None


def _requirement(package: str, extra: str) -> Requirement:
    """The extra's line in pyproject.toml; a source tree that was never installed has none."""
    try:
        lines = metadata.requires("paceline") or []
    except metadata.PackageNotFoundError:
        lines = []
    for line in map(Requirement, lines):
        in_extra = line.marker is not None and line.marker.evaluate({"extra": extra})
        if in_extra and canonicalize_name(line.name) == canonicalize_name(package):
            return line
    return Requirement(package)


def _installed_version(*names: str) -> str | None:
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
