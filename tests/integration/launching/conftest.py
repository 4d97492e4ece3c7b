"""Two machines as network namespaces, and a real etcd."""

import contextlib
import shutil
import subprocess

import pytest

from paceline.launching.elastic.etcd import EtcdPlace
from tests.launching.commands import finished, free_port, started


def enter(holder):
    return ("nsenter", "--preserve-credentials", "-U", "-n", "-u", "-t", holder.process.pid)


@pytest.fixture
def namespaces():
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("it needs iproute2 and user namespaces")


@pytest.fixture
def hosts(tmp_path, namespaces):
    """What to put before a command, to run it on each."""
    hold = ("sh", "-c", "echo up; exec sleep 900")
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(started("unshare", "-rnu", *hold, folder=tmp_path))
        first.wait_until(lambda: first.output)
        second = started(*enter(first), "unshare", "-nu", *hold, folder=tmp_path)
        second = stack.enter_context(second)
        second.wait_until(lambda: second.output)
        cable = f"ip link add eth0 type veth peer name eth0 netns {second.process.pid}"
        finished(*enter(first), *cable.split(), folder=tmp_path)
        for number, holder in enumerate([first, second], 1):
            # As on Debian, the host's name resolves to loopback.
            setup = f"hostname 127.0.1.{number}; ip addr add 192.0.2.{number}/24 dev eth0"
            setup += "; ip link set lo up; ip link set eth0 up"
            finished(*enter(holder), "sh", "-ec", setup, folder=tmp_path)
        yield enter(first), enter(second)


@pytest.fixture
def etcd(tmp_path):
    """Its command, with the port of its clients in `port`."""
    port = free_port()
    clients, peers = (f"http://127.0.0.1:{one}" for one in (port, free_port()))
    flags = [f"--{name}-client-urls={clients}" for name in ("listen", "advertise")]
    flags += [f"--{name}-peer-urls={peers}" for name in ("listen", "initial-advertise")]
    flags += [f"--initial-cluster=default={peers}", "--data-dir=etcd"]

    def answers():
        with contextlib.suppress(OSError):
            return EtcdPlace("127.0.0.1", port, "any").read("key")

    with started("etcd", *flags, folder=tmp_path) as server:
        server.wait_until(answers)
        server.port = port
        yield server
