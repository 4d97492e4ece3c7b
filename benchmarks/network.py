"""A training benchmark on two pretend machines, with 1 ms of delay each way.

    python benchmarks/network.py WORKLOAD [ARGUMENTS OF training.py]

Each machine is a network namespace with one process. Their only link is a pair of tunnels, whose
packets this process holds back and passes on, on the same cores. It needs Linux, iproute2 and user
namespaces. The last line is training.py's JSON.
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

DELAY = 0.001
ADDRESSES = ("192.0.2.1", "192.0.2.2")
TUNSETIFF, TUNNEL_WITHOUT_HEADER = 0x400454CA, 0x1001


def machine(number, descriptor, arguments):
    """In its namespace. It gives its end of the link to the parent, and then becomes a launcher."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", b"eth0", TUNNEL_WITHOUT_HEADER))
    setup = f"ip addr add {ADDRESSES[number]}/24 dev eth0; ip link set eth0 mtu 65000 up"
    subprocess.run(["sh", "-ec", f"{setup}; ip link set lo up"], check=True)
    socket.send_fds(socket.socket(fileno=descriptor), [b"."], [tunnel])
    flags = ["--machines", "2", "--machine-rank", str(number), "--address", ADDRESSES[0], "-n", "1"]
    script = str(Path(__file__).with_name("training.py"))
    command = [sys.executable, "-m", "paceline", "launch", *flags, script, *arguments]
    os.execve(sys.executable, command, os.environ | {"GLOO_SOCKET_IFNAME": "eth0"})


def relay(ends, machines):
    under_way = deque()
    while any(one.poll() is None for one in machines):
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else 0.2
        for end in select.select(ends, [], [], pause)[0]:
            other = ends[1 - ends.index(end)]
            under_way.append((time.monotonic() + DELAY, other, os.read(end, 1 << 16)))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])


def main():
    if sys.argv[1:2] == ["--machine"]:
        machine(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    ends, machines = [], []
    try:
        for number in range(2):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                own = "--machine", str(number), str(theirs.fileno())
                command = ["unshare", "-rn", sys.executable, __file__, *own, *sys.argv[1:]]
                machines.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
                ours.settimeout(30)
                ends += socket.recv_fds(ours, 1, 1)[1]
        relay(ends, machines)
    finally:
        for one in machines:
            one.terminate()
    sys.exit(max(abs(one.wait()) for one in machines))


if __name__ == "__main__":
    main()
