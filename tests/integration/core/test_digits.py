import gzip
import importlib.util
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.reference import assert_same

EXAMPLE = Path(__file__).parents[3] / "examples" / "digits.py"


def digits(processes, *flags):
    launcher = ["-m", "paceline", "launch", "-n", str(processes)] if processes > 1 else []
    command = [sys.executable, *launcher, EXAMPLE, "--device", "cpu", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    last = done.stdout.splitlines()[-1]
    return map(int, re.fullmatch(r"Test accuracy: [\d.]+% \((\d+) of (\d+)\)", last).groups())


def test_the_demo_reaches_97_percent():
    right, tested = digits(2)
    assert tested == 360
    assert right / tested >= 0.97


def test_weights_and_statistics_agree_on_any_number_of_processes(tmp_path):
    for count in (1, 2, 3):
        digits(count, "--float64", "--epochs", "1", "--weights", tmp_path / str(count))
    alone = load_file(tmp_path / "1")
    assert alone["1.num_batches_tracked"] == 90
    for count in (2, 3):
        assert_same(load_file(tmp_path / str(count)), alone)


def write_mnist(folder, name=str, pack=bytes):
    for part, count in ("train", 20), ("t10k", 7):
        images = np.arange(count * 784).astype(np.uint8).reshape(count, 28, 28)
        for kind, values in ("images", images), ("labels", np.arange(count, dtype=np.uint8) % 10):
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            path = folder / name(f"{part}-{kind}-idx{values.ndim}-ubyte")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(header + values.tobytes()))


def read_mnist(folder):
    specification = importlib.util.spec_from_file_location("digits", EXAMPLE)
    example = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(example)
    return example.mnist(folder)


def test_training_on_mnist_files(tmp_path):
    write_mnist(tmp_path, lambda name: f"{name}.gz", gzip.compress)
    _, tested = digits(2, "--mnist", tmp_path, "--epochs", "4")
    assert tested == 7


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (lambda name: name.replace("-idx", ".idx"), bytes),
        (lambda name: f"{name}.gz", bytes),  # A browser may unpack it and keep the name.
        (lambda name: f"MNIST/raw/{name.upper()}", gzip.compress),
        (lambda name: f"{name}/{name}", bytes),
    ],
)
def test_mnist_as_people_have_it(tmp_path, name, pack):
    write_mnist(tmp_path / "clean")
    write_mnist(tmp_path / "theirs", name, pack)
    np.testing.assert_equal(read_mnist(tmp_path / "theirs"), read_mnist(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (lambda data: data[:-1], "not a whole IDX file"),
        (lambda data: gzip.compress(data)[:-9], "cannot be read"),
        (lambda data: b"<html>Not found</html>", "not a whole IDX file"),
        (lambda data: b"", "cannot be read"),
    ],
)
def test_a_broken_download_is_named(tmp_path, pack, words):
    write_mnist(tmp_path, pack=pack)
    with pytest.raises(SystemExit, match=f"train-images-idx3-ubyte .*{words}"):
        read_mnist(tmp_path)
