"""Serve `import accelerate`, then run the `sitecustomize` that this one hides, if there is one."""

import importlib.machinery
import importlib.util
import os
import sys


def _install() -> None:
    from paceline.compat.shim import finder, startup
    from paceline.compat.utils import environment

    finder.install(exact=environment.flag(startup.EXACT))


def _run_hidden() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _install()
    finally:
        _run_hidden()
