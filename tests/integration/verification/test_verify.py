"""`paceline verify`, as users type it, on a script with one fault at a time."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from paceline.launching.cores import usable_cores
from paceline.verification.probes import install
from paceline.verification.records import Trace
from paceline.verification.runs import Run, verdict_of
from tests.harness import Died, attempt
from tests.launching.commands import finished, write

SCRIPT = Path(__file__).with_name("train.py")


def verify(folder, *words, status, options=(), script=SCRIPT):
    command = (sys.executable, "-m", "paceline", "verify", *options, script, *words)
    return finished(*command, folder=folder, status=status)


def judged(parent, word, updates, force_bitwise):
    """The same verdict from forked processes, since starting takes most of the command's time."""

    def record(world, folder):
        os.chdir(folder)
        sys.argv[1:] = [word]
        install(folder, updates, force_bitwise, may_resume=False)
        runpy.run_path(str(SCRIPT))

    runs = []
    for count in (1, 2):
        (folder := parent / str(count)).mkdir(parents=True)
        for outcome in attempt(count, record, folder, fresh=True):
            assert isinstance(outcome, Died | None), outcome
        runs.append(Run(Trace(folder, count, threads=1), failure=None))
    return verdict_of(*runs)


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return [(one, one.stat().st_mtime_ns, one.is_file() and one.read_bytes()) for one in paths]


def test_a_right_script_passes_and_is_ended_without_writing(tmp_path):
    output = verify(tmp_path, "fsdp", "unseeded", "last words", status=0, options=["-n", 3])
    assert "The runs on 1 process and on 3 processes agree bit for bit, for 5 updates." in output
    assert contents(tmp_path) == []


def test_a_runs_checkpoints_are_read_and_left_untouched(tmp_path):
    finished(sys.executable, SCRIPT, "ends early", folder=tmp_path)
    before = contents(tmp_path)
    output = verify(tmp_path, status=0, options=["--steps", 2])
    assert "for 2 updates after the checkpoint of step 1." in output
    assert contents(tmp_path) == before
    finished(sys.executable, SCRIPT, folder=tmp_path)
    before = contents(tmp_path)
    assert "agree bit for bit, for 5 updates." in verify(tmp_path, "drawn seed", status=0)
    assert contents(tmp_path) == before


FAULTS = {
    "noisy batches": "other values as batch 1.*drawn in the loop's body",
    "noise beside": r"loss of batch 1 is .*drawn in the loop's body.*`noises\[0\]`",
    "sliced list": "batch 1 is another of the step's.*list of batches is sliced by rank",
    "one each": "number of batches is 1 on 1 process and 2 on 2.*list of batches is sliced",
    "sliced loader": "is 16 on 1 process and 8 on 2.*list of batches or the dataset is sliced",
    "own generator": "batch 1 comes from the loader.*its own random generator, `Samples.rng`",
    "state": r"loss of batch 1 is .*keeps state between its calls, in `state\['mean'\]`",
    "collective": r"loss of batch 0 is .*collective call, all_reduce at \S*train.py:\d+",
    "seeding": "loss of batch 1 is .*random draws differ",
    "counting hook": "gradient of 3.weight differs.*hook",
    "buffer": "the buffer seen differs after backward.*each batch changes it",
    "edited gradient": "gradient of 3.bias has changed since backward",
    "scaled rate": "lr in group 0 of the AdamW is 0.01 on 1 process and 0.02 on 2",
    "padded": "the model's shapes differ",
    "scaled accumulation": "number of backward calls so far is 1 on 1 process and 2 on 2",
    "ends early": "number of updates is 2 on 1 process and 3 on 2",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_names_the_cause(tmp_path, fault):
    status, output = judged(
        tmp_path, fault, 4 if fault == "ends early" else 2, force_bitwise=fault != "buffer"
    )
    assert status == 1
    where = "((at|in the update of|before) step 0|at update 1|at their end)"
    assert re.search(f"The runs part {where}.*{FAULTS[fault]}.*", output, re.S), output


def test_a_collective_that_idle_processes_never_join(tmp_path):
    output = verify(tmp_path, "collective", status=1, options=["-n", 3])
    assert "runs on 1 process, but fails on 3" in output and "collective call, all_reduce" in output


def test_what_has_no_same_bits_gets_a_tolerance(tmp_path):
    assert "agree to a tolerance of 0.001" in verify(tmp_path, "deepspeed", status=0)


def test_a_tolerance_passes_rounding_and_still_finds_a_fault(tmp_path):
    status, words = judged(tmp_path / "right", "compressed", 10, force_bitwise=False)
    assert status == 0 and "agree to a tolerance of 0.05" in words
    status, words = judged(tmp_path / "wrong", "state", 2, force_bitwise=False)
    assert status == 1 and "keeps state" in words


def test_a_grid_is_compared_along_its_data_axis(tmp_path):
    output = verify(tmp_path, "grid", status=0, options=["-n", 4, "--steps", 2])
    assert "The runs on 2 processes and on 4 processes agree bit for bit" in output
    assert "such as -n 4" in verify(tmp_path, "grid", status=3, options=["--steps", 1])


ON_AN_AXIS = """
import sys, torch, paceline
from tests.layouts import OnGrid

run, own = OnGrid(paceline.init(), sys.argv[1], paceline.FSDP), torch.Generator().manual_seed(0)
noise = lambda: torch.rand((), generator=own) if "generator" in sys.argv else 1
run.train(loss=lambda batch: run.loss(batch | {"factor": noise()}))
"""


@pytest.mark.parametrize(
    ("words", "status", "verdict"),
    [("expert=2", 0, "agree to a tolerance"), ("pipeline=2 generator", 1, "the loss of batch 1")],
)
def test_other_axes_are_compared_too(tmp_path, monkeypatch, words, status, verdict):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    script, options = write(tmp_path / "axis.py", ON_AN_AXIS), ["-n", 4, "--steps", 1]
    assert verdict in verify(
        tmp_path, *words.split(), status=status, options=options, script=script
    )


@pytest.mark.skipif(usable_cores() < 2, reason="it needs two threads")
def test_a_bitwise_script_must_keep_its_bits_with_pythons_threads(tmp_path):
    output = verify(tmp_path, "early sum", "bitwise", status=1)
    assert "the weight 3.bias differs as the step begins" in output
    assert "torch.set_num_threads(1) first" in output


@pytest.mark.parametrize(
    ("word", "verdict"), [("fails", "fails by itself"), ("fails on 1", "but fails on 2")]
)
def test_a_script_that_fails_gets_its_own_error(tmp_path, word, verdict):
    output = verify(tmp_path, word, status=3)
    assert (
        output.count("Traceback") == 1
        and 'KeyError: "the script\'s own"' in output
        and verdict in output
    )


def test_a_script_that_steps_its_optimizer_itself(tmp_path):
    assert judged(tmp_path, "own update", 3, force_bitwise=True) == (
        0,
        "The runs on 1 process and on 2 processes agree bit for bit, for 3 updates.",
    )


def test_a_script_without_an_engine_is_ended_and_not_passed(tmp_path):
    source = """
        import torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for _ in range(100):
            optimizer.step()
        torch.save(optimizer.state_dict(), "saved.pt")
    """
    assert "made no update" in verify(tmp_path, script=write(tmp_path / "a.py", source), status=3)
    assert not (tmp_path / "saved.pt").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [(["-n", 1], "give 2 or more"), (["--steps", 0], "give 1 or more"), (["no.py"], "no script")],
)
def test_bad_options(tmp_path, options, words):
    assert words in verify(tmp_path, status=2, options=options)
