"""What every place for a rendezvous must do. The folder's tests and etcd's both run these."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.group.signing import ForgeryError, Signer
from paceline.launching.elastic.place import SignedPlace


def one_of_many_writers_wins(place):
    def count(_):
        for _ in range(25):
            value, version = place.read("count")
            while not place.replace("count", b"%d" % (int(value or 0) + 1), version):
                value, version = place.read("count")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(3)))
    assert place.read("count")[0] == b"75"


def a_writer_that_slept_long_loses(place):
    place.replace("key", b"first", 0)
    _, old = place.read("key")
    for number in range(40):
        assert place.replace("key", b"%d" % number, place.read("key")[1])
    assert not place.replace("key", b"stale", old)
    assert not place.replace("key", b"stale", 0)
    assert place.read("key")[0] == b"39"


def removal_spares_keys_that_only_begin_alike(place):
    keys = ["round-1/a", "round-1/b", "round-10/a"]
    assert all(place.replace(key, b"\x00\xff", 0) for key in keys)
    place.remove("round-1")
    assert [place.read(key)[0] for key in keys] == [b"", b"", b"\x00\xff"]
    assert place.read("round-1/a")[1] == 0


def a_signed_value_cannot_be_forged_or_moved(place):
    signed = SignedPlace(place, Signer(b"secret"))
    signed.replace("ours", b"value", 0)
    assert signed.read("ours")[0] == b"value"
    place.replace("moved", place.read("ours")[0], 0)
    place.replace("bare", b"value", 0)
    SignedPlace(place, Signer(b"other")).replace("theirs", b"value", 0)
    for key in ("moved", "bare", "theirs"):
        with pytest.raises(ForgeryError):
            signed.read(key)


each_rule = pytest.mark.parametrize(
    "rule",
    [
        one_of_many_writers_wins,
        a_writer_that_slept_long_loses,
        removal_spares_keys_that_only_begin_alike,
        a_signed_value_cannot_be_forged_or_moved,
    ],
)
