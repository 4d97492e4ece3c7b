"""With a secret, a rank unpickles only what another rank of its job has signed."""

import contextlib
import os

import pytest

import paceline
from paceline.environment import patched
from paceline.group import comm_of
from paceline.group.bootstrap.cluster import given_secret
from paceline.group.signing import ForgeryError, Signer

SECRET = "s" * 16


def leave_a_mark(folder):
    folder.mkdir(exist_ok=True)


class Marker:
    """Whoever unpickles it leaves a mark."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return leave_a_mark, (self.folder,)


def test_secrets(tmp_path):
    def job():
        rank = int(os.environ["RANK"])
        unshared = SECRET if rank else None
        with patched(PACELINE_SECRET=unshared), pytest.raises(ValueError, match="not share"):
            paceline.init(device="cpu")
        with patched(PACELINE_SECRET=SECRET):
            world = paceline.init(device="cpu")
        comm = comm_of(world)
        calls = [
            lambda value: comm.broadcast("test", value, 1),
            lambda value: comm.all_gather("test", value)[1],
            lambda value: world.gather([value], to="main")[1:],
        ]
        assert [call(rank) for call in calls] == [1, 1, [] if rank else [1]]
        comm.broadcast("test", Marker(tmp_path / "signed"), 1)
        assert world.gather(["only"] * rank) == ["only"]
        with pytest.raises(paceline.OutOfStepError, match="out of step"):
            world.barrier() if rank else world.gather([])
        for forger in (Signer(b"other"), Signer(SECRET.encode())):  # Neither has this start's key.
            for call in calls:
                if rank == 0:
                    with pytest.raises(ForgeryError):
                        call(None)
                    continue
                comm.context.signer = forger
                with contextlib.suppress(ForgeryError):  # It cannot check rank 0's part.
                    call(Marker(tmp_path / "forged"))

    paceline.launch(job, processes=2)
    assert [path.name for path in tmp_path.iterdir()] == ["signed"]


@pytest.mark.parametrize("text", ["hunter2", ""])
def test_a_short_secret_is_refused(text):
    with patched(PACELINE_SECRET=text), pytest.raises(ValueError, match=f"has {len(text)} char"):
        given_secret()
