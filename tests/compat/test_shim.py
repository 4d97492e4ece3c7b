"""Serving `import accelerate`, and the names behind it."""

import subprocess
import sys

import pytest

from paceline import compat
from paceline.compat.shim import finder, names, unsupported


def python(code, tmp_path):
    (script := tmp_path / "script.py").write_text(code)
    return subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)


def test_it_is_served_to_spawned_children_too_and_imports_no_torch(tmp_path):
    done = python(
        """
import importlib.metadata, multiprocessing, sys
if __name__ == "__main__":
    import paceline.compat
    paceline.compat.install()
    paceline.compat.install()
import accelerate.utils.constants
from accelerate.inference import prepare_pippy
from accelerate.commands.config.default import write_basic_config
from accelerate.utils import DistributedType

def report():
    print(importlib.metadata.metadata("accelerate")["Summary"], accelerate.__version__, flush=True)
    assert accelerate.utils.constants.FSDP_AUTO_WRAP_POLICY[0] == "TRANSFORMER_BASED_WRAP"
    assert DistributedType is sys.modules["paceline.compat"].DistributedType
    assert "torch" not in sys.modules

if __name__ == "__main__":
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    sys.exit(child.exitcode)
""",
        tmp_path,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["Paceline 1.16.0"] * 2


@pytest.mark.parametrize("package", ["accelerate", "transformers"])
def test_it_refuses_once_it_is_too_late(tmp_path, package):
    (tmp_path / f"{package}.py").touch()
    done = python(f"import {package}, paceline.compat; paceline.compat.install()", tmp_path)
    assert f"came after `import {package}`, which is too late" in done.stderr


def test_a_function_keeps_its_name_beside_the_module_that_has_it_too():
    utils = finder._Served("accelerate.utils")
    assert finder._Finder().find_spec("accelerate.utils.tqdm")
    utils.tqdm = finder._Served("accelerate.utils.tqdm")  # As importing it does.
    assert utils.tqdm is compat.tqdm


def test_every_supported_name_is_there():
    assert all(getattr(compat, name) is not None for name in names.HOMES)
    assert not unsupported.NAMES & names.HOMES.keys()
    assert not hasattr(compat, "no_such_name")


def test_an_unsupported_name_raises_only_when_used():
    class Hook(compat.AbstractTrainStep):
        pass

    assert not isinstance(object(), compat.MegatronEngine | None)
    for use in (Hook, compat.prepare_pippy, lambda: compat.SageMakerDistributedType.NO):
        with pytest.raises(NotImplementedError, match="not supported"):
            use()


def test_the_manual_lists_every_supported_name(pytestconfig):
    docs = pytestconfig.rootpath / "docs"
    page = "".join(one.read_text() for one in [*docs.glob("accelerate*"), docs / "big-models.md"])
    members = [name for name in dir(compat.Accelerator) if not name.startswith("_")]
    families = ("is_", "FSDP_", "FSDP2_")
    named = [name for name in names.HOMES if not (name.startswith(families) or "_NAME" in name)]
    assert not [name for name in (*named, *members) if f"`{name}`" not in page]
