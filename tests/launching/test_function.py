"""`paceline.launch`."""

import threading

import pytest
import torch

import paceline


def test_results_come_back_by_rank_after_a_backward_pass():
    def double(weights):
        world = paceline.init(device="cpu")
        (weights * world.rank).sum().backward()
        return {"rank": world.rank, "total": world.reduce(weights.grad)}

    torch.ones(3, requires_grad=True).sum().backward()
    results = paceline.launch(double, torch.ones(1_000_000, requires_grad=True), processes=3)
    assert [result["rank"] for result in results] == [0, 1, 2]
    assert all(torch.equal(result["total"], torch.full((1_000_000,), 3.0)) for result in results)


def test_the_first_real_exception_is_raised_with_its_traceback():
    class Diverged(Exception):
        pass

    def fail():
        world = paceline.init(device="cpu")
        if world.rank == 1:
            raise Diverged("loss is nan")
        world.barrier()

    with pytest.raises(Diverged, match="loss is nan") as caught:
        paceline.launch(fail, processes=3)
    (note,) = caught.value.__notes__
    assert "Process 1 of 3 failed" in note
    assert f'File "{__file__}"' in note
    assert 'raise Diverged("loss is nan")' in note


def test_bad_arguments_start_nothing():
    with pytest.raises(TypeError, match=r"not launch\(train\(\*args\)\)"):
        paceline.launch(None)
    with pytest.raises(TypeError, match=r"cannot be sent.*lock"):
        paceline.launch(print, threading.Lock())
    with pytest.raises(ValueError, match="processes=0"):
        paceline.launch(print, processes=0)
