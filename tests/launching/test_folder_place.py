"""A rendezvous in a shared folder, and the secret in it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.launching.elastic.folder import FolderPlace
from paceline.launching.messages import LaunchError
from tests.launching.places import each_rule


@pytest.fixture
def place(tmp_path):
    return FolderPlace(str(tmp_path / "meet"))


@each_rule
def test_a_folder_is_a_place(place, rule):
    rule(place)


@pytest.mark.parametrize("writes", [1, 32, 33, 40])
def test_a_writer_that_freezes_just_before_it_publishes(place, monkeypatch, writes):
    """The others go on meanwhile, until the name that it is about to take is free again."""

    def late_link(*paths):
        monkeypatch.undo()
        for version in range(writes):
            assert place.replace("key", b"%d" % version, version)
        os.link(*paths)

    monkeypatch.setattr(os, "link", late_link)
    if writes > 32:
        with pytest.raises(OSError, match="changed too often"):
            place.replace("key", b"stale", 0)
    else:
        assert not place.replace("key", b"stale", 0)
    assert place.read("key") == (b"%d" % (writes - 1), writes)


def test_old_versions_take_little_room(place, tmp_path):
    for version in range(50):
        place.replace("key", bytes(100_000), version)
    sizes = [path.stat().st_size for path in (tmp_path / "meet/keys/key").iterdir()]
    assert (len(sizes), sum(sizes)) == (32, 100_000)


def test_launchers_that_start_at_once_get_one_private_secret(place, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (secret,) = set(pool.map(FolderPlace.secret, [place] * 4))
    assert secret != FolderPlace(str(tmp_path / "other")).secret()
    assert (tmp_path / "meet/secret").stat().st_mode & 0o777 == 0o600


def test_a_secret_that_others_can_read_is_refused(place, tmp_path):
    place.secret()
    (tmp_path / "meet/secret").chmod(0o644)
    with pytest.raises(LaunchError, match="has mode 644"):
        place.secret()


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LaunchError, match=r"file/meet cannot be used: Not a directory"):
        FolderPlace(str(tmp_path / "file/meet"))
