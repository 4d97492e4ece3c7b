import signal
import threading

import pytest

import paceline
from tests.harness import distributed


def last_step(stop, at_step):
    for step in range(10):
        at_step(step)
        if stop.agreed():
            break
    return step


@distributed(1, 3)
def test_one_process_asks_and_all_leave_at_that_step(world):
    def at_step(step):
        if step == 4 and world.rank >= world.size // 2:
            stop.request(f"plateau on {world.rank}")
            stop.request("a later thought")

    with paceline.Stop(world) as stop:
        assert (stop.agreed(), stop.reason) == (False, None)
        assert last_step(stop, at_step) == 4
        assert (stop.agreed(), stop.reason) == (True, f"plateau on {world.size // 2}")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@distributed(3, machines=2)
def test_a_signal_to_one_process_asks_too(world, name):
    def at_step(step):
        if (step, world.rank) == (2, 2):
            signal.raise_signal(signal.Signals[name])

    with paceline.Stop(world) as stop:
        assert (last_step(stop, at_step), stop.reason) == (2, name)
    assert signal.getsignal(signal.Signals[name]) is signal.SIG_DFL


@distributed(1)
def test_earlier_handlers_still_run_and_come_back(world):
    heard = []
    earlier = signal.signal(signal.SIGUSR1, own := lambda number, frame: heard.append(number))
    with paceline.Stop(world) as outer, paceline.Stop(world) as inner:
        deaf = paceline.Stop(world, signals=())
        signal.raise_signal(signal.SIGUSR1)
        assert (outer.agreed(), inner.agreed(), deaf.agreed()) == (True, True, False)
    assert heard == [signal.SIGUSR1]
    assert signal.signal(signal.SIGUSR1, earlier) is own


@distributed(1)
def test_closing_out_of_order_gives_the_signal_back(world):
    first, second = paceline.Stop(world), paceline.Stop(world)
    first.close()
    signal.raise_signal(signal.SIGTERM)
    assert second.agreed()
    second.close()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@distributed(2)
def test_misuse_is_explained(world):
    def off_the_main_thread():
        with pytest.raises(RuntimeError, match=r"signals=\(\)"):
            paceline.Stop(world)
        made.append(paceline.Stop(world, signals=()))

    made = []
    (thread := threading.Thread(target=off_the_main_thread)).start()
    thread.join()
    (stop,) = made
    with pytest.raises(TypeError, match=r"stop\.agreed\(\)"):
        bool(stop)
    with pytest.raises(paceline.OutOfStepError, match=r"process 0: Stop\.agreed"):
        stop.agreed() if world.is_main else world.barrier()
