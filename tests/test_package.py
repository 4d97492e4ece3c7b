import subprocess
import sys

import pytest

import paceline
from paceline import extras


def test_importing_paceline_imports_no_torch():
    code = "import sys, paceline; paceline.config; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Accelerator"):
        paceline.Accelerator  # noqa: B018


def test_a_missing_package_gives_the_install_command():
    with pytest.raises(ImportError, match=r"pip install 'no_such_package'.*\[fp8\]"):
        extras.require("no_such_package.part", extra="fp8")


def test_a_package_that_is_too_old_gives_the_install_command(tmp_path, monkeypatch):
    folder = tmp_path / "torchao-0.1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: torchao\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"torchao 0.1 is too old.*pip install 'torchao>=0.18'"):
        extras.require("torchao", extra="fp8")
