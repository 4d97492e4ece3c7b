"""The order of the device's work, and the host's waits for it.

Kernels run at once. Copies to and from the host, and collectives, are put off for as long as a real
device could put them off: until a kernel or a host wait that is ordered after them. A clock says,
for each stream, how much of its work comes before some point.
"""

import contextlib
import sys
import threading
from collections import defaultdict
from pathlib import Path

import torch

from simdevice.build import extension

_C = extension()
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
_clocks = defaultdict(dict)  # By stream.
_done = {}  # What the host has waited for.
_for_kernels = []  # Each holds a stream, a place on it, and what is then to be done.
_for_host = []
_watchers = []
_under_way = []
_applying = {id(effects): threading.RLock() for effects in (_for_kernels, _for_host)}


@contextlib.contextmanager
def host_waits():
    """Gives a list, which gets a line for each wait. The device is idle when it begins."""
    wait_for_device()
    _watchers.append(found := [])
    try:
        yield found
    finally:
        _watchers.pop()


def record(stream):
    clock = _clocks[stream]
    clock[stream] = clock.get(stream, 0) + 1
    return dict(clock)


def order_after(stream, clock):
    _advance(_clocks[stream], clock)


def put_off(stream, effect, *, for_host=False):
    clock = record(stream)
    (_for_host if for_host else _for_kernels).append((stream, clock[stream], effect))
    _C.set_pending(bool(_for_kernels))
    return clock


def catch_up(stream):
    """Before a kernel. It blocks where a collective lacks a peer, as a full launch queue does."""
    _apply(_for_kernels, _clocks[stream])


def is_done(clock):
    return all(_done.get(stream, 0) >= place for stream, place in clock.items())


def wait(clock, why):
    if is_done(clock):
        return
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    for found in _watchers:
        found.append(f"{why} at {frame.f_code.co_filename}:{frame.f_lineno}")
    _apply(_for_kernels, clock)
    _advance(_done, clock)
    _apply(_for_host, clock)


def wait_for_stream(why):
    wait(record(_C.current_stream()), why)


def wait_for_device():
    wait({stream: record(stream)[stream] for stream in {0, *_clocks}}, "synchronize")


def copy(target, source, non_blocking):
    stream, on_host = _C.current_stream(), target if target.is_cpu else source
    if not (non_blocking and on_host.is_pinned()):
        wait_for_stream("a copy of pageable memory" if non_blocking else "a blocking copy")
        _C.host(target).copy_(_C.host(source))
    elif target.is_cpu:
        catch_up(stream)
        values = _C.host(source).clone()
        put_off(stream, lambda: target.copy_(values), for_host=True)
    else:
        sent = _bytes(source)

        def check():
            if not torch.equal(_bytes(source), sent):
                raise RuntimeError("Pinned memory was changed while the device was copying it.")

        put_off(stream, lambda: _C.host(target).copy_(source))
        put_off(stream, check, for_host=True)


def _bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _advance(clock, other):
    for stream, place in other.items():
        clock[stream] = max(clock.get(stream, 0), place)


def _apply(effects, clock):
    def due(some):
        return [one for one in some.copy() if one[1] <= clock.get(one[0], 0)]

    # Another thread that waits for the same work must block too, but not one that waits for less.
    if not (due(effects) or due(_under_way)):
        return
    with _applying[id(effects)]:
        for one in due(effects):
            _under_way.append(one)
            effects.remove(one)
            try:
                one[2]()
            finally:
                _under_way.remove(one)
        _C.set_pending(bool(_for_kernels))
