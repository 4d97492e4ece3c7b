import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import torch

from tests.integration.examples.running import EXAMPLES, logged, run_example


def test_runner_digits_under_the_launcher(tmp_path):
    launch = [sys.executable, "-m", "paceline", "launch", "-n", "2", EXAMPLES / "runner_digits.py"]
    flags = ["--folder", tmp_path, "--batches_per_step", "2", "--epochs", "4"]
    done = subprocess.run([*launch, *flags], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "step 92/92" in done.stderr and "Warning" not in done.stderr
    assert logged(tmp_path, "eval/accuracy")[-1] > 0.96


def test_the_gan_is_the_same_alone_sharded_and_resumed(tmp_path):
    def train(processes, name, epochs, strategy):
        flags = "--folder", tmp_path / name, "--epochs", epochs, "--strategy", strategy
        run_example(processes, "gan.py", *flags, "--decay", 0.9, dtype=torch.float64)

    def pictures(name):
        paths = [tmp_path / name / each["image"] for each in logged(tmp_path / name, "digits")]
        return [np.array(PIL.Image.open(path), dtype=int) for path in paths]

    train(1, "a", 2, "ddp")
    train(2, "b", 1, "fsdp")
    train(2, "b", 2, "ddp")
    for name in "loss/critic", "loss/generator":
        assert logged(tmp_path / "b", name) == pytest.approx(logged(tmp_path / "a", name), abs=1e-8)
    first, second = pictures("a")
    assert np.abs(first - second).max() > 10  # The average follows the generator.
    assert np.array_equal(pictures("b"), [first, second])
