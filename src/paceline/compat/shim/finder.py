"""Serve `import accelerate` in this process and in those that multiprocessing starts from it."""

import functools
import importlib
import multiprocessing.spawn
import os
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.compat.shim import names

VERSION = "1.16.0"

# sentence-transformers trains only if the Home-page names Hugging Face. It is that of the API.
_METADATA = f"""\
Metadata-Version: 2.1
Name: accelerate
Version: {VERSION}
Summary: Paceline
Home-page: https://huggingface.co/docs/accelerate

This is Paceline's implementation of the API that the home page documents. It is not Hugging Face's
package, and Hugging Face neither made nor supports it.
"""

_SUBMODULES = """
    accelerator big_modeling checkpointing commands commands.accelerate_cli commands.config
    commands.config.config_args commands.config.default commands.env commands.estimate
    commands.launch commands.merge commands.utils data_loader hooks inference launchers local_sgd
    logging memory_utils optimizer parallelism_config scheduler state tracking utils utils.ao
    utils.bnb utils.constants utils.dataclasses utils.deepspeed utils.environment utils.fsdp_utils
    utils.imports utils.launch utils.megatron_lm utils.memory utils.modeling utils.offload
    utils.operations utils.other utils.random utils.torch_xla utils.tqdm utils.transformer_engine
    utils.versions
"""
_MODULES = {"accelerate", *(f"accelerate.{name}" for name in _SUBMODULES.split())}

# Trainer pickles these into training_args.bin, which Accelerate itself must be able to open.
_PICKLED_AS = {
    "PartialState": "accelerate.state",
    "DistributedType": "accelerate.utils.dataclasses",
    "DeepSpeedPlugin": "accelerate.utils.dataclasses",
    "HfDeepSpeedConfig": "accelerate.utils.deepspeed",
    "ParallelismConfig": "accelerate.parallelism_config",
}


def install(exact: bool = False) -> None:
    """Make `import accelerate` give `paceline.compat`, whether or not Accelerate is installed.

    Call it before anything imports accelerate or transformers. With `exact`, training gives the
    same result on any number of processes. A later call can turn `exact` on, but not off.
    """
    if installed := _installed():
        installed.exact = installed.exact or exact
        return
    for package in ("accelerate", "transformers"):
        if package in sys.modules:
            raise RuntimeError(
                f"paceline.compat.install() came after `import {package}`, which is too late. "
                "Call it at the top of the script, or start with `paceline accelerate launch`."
            )
    sys.meta_path.insert(0, _Finder(exact))
    multiprocessing.spawn.get_preparation_data = functools.partial(
        _with_install, multiprocessing.spawn.get_preparation_data
    )


def is_installed() -> bool:
    return _installed() is not None


def is_exact() -> bool:
    """Whether `install(exact=True)` was called, here or in the process that spawned this one."""
    installed = _installed()
    return installed is not None and installed.exact


def _installed() -> "_Finder | None":
    return next((finder for finder in sys.meta_path if isinstance(finder, _Finder)), None)


class _InstallOnArrival:
    def __reduce__(self) -> tuple[Callable[[bool], None], tuple[bool]]:
        return install, (is_exact(),)


def _with_install(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A spawned child unpickles this before it imports the script again."""
    return prepare(name) | {"paceline": _InstallOnArrival()}


class _Finder(metadata.DistributionFinder):
    def __init__(self, exact: bool = False) -> None:
        self.exact = exact

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in _MODULES:
            return None
        loader: Any = self
        return ModuleSpec(fullname, loader, origin=__file__, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Served(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "accelerate":
            vars(module).update(__version__=VERSION, __file__=names.__file__)
        if module.__name__ == "accelerate.commands.accelerate_cli":  # The `accelerate` program's.
            commands = importlib.import_module("paceline.compat.commands")
            vars(module).update(main=lambda: commands.main(sys.argv[1:]))

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterable[metadata.Distribution]:
        wanted = context and context.name
        return [_Distribution()] if wanted and wanted.lower() == "accelerate" else []


class _Served(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if f"{self.__name__}.{name}" in _MODULES and name not in names.HOMES:
            return importlib.import_module(f"{self.__name__}.{name}")
        if name == "__all__":
            return sorted(names.HOMES)
        found = names.find(name, self.__name__)
        if name in _PICKLED_AS:
            found.__module__ = _PICKLED_AS[name]
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        # `utils.tqdm` stays the function once the module of that name is imported.
        if not (isinstance(value, _Served) and name in names.HOMES):
            super().__setattr__(name, value)


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path
