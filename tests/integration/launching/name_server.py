"""A name server on loopback that knows no name, and is silent while the file `outage` exists."""

import socket
from pathlib import Path

NO_SUCH_NAME = b"\x81\x83"

with socket.socket(type=socket.SOCK_DGRAM) as server:
    server.bind(("127.0.0.1", 53))
    print("up", flush=True)
    while True:
        query, asker = server.recvfrom(512)
        if not Path("outage").exists():
            server.sendto(query[:2] + NO_SUCH_NAME + query[4:], asker)
