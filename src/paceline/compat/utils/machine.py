"""Questions about this machine: its ports and its kernel."""

import logging
import platform
import re
import socket

_LOOPBACK = "127.0.0.1"
_TORCHS_PORT = 29500


def is_port_in_use(port: int | None = None) -> bool:
    """Whether something on this machine listens there."""
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, _TORCHS_PORT if port is None else port)) == 0


def get_free_port() -> int:
    """A port that is free now. Another program may take it before you do."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])


def check_os_kernel() -> None:
    """Log a warning on a Linux kernel on which training is known to hang."""
    machine = platform.uname()
    version = re.match(r"(\d+)\.(\d+)", machine.release)
    if machine.system == "Linux" and version and (int(version[1]), int(version[2])) < (5, 5):
        logging.getLogger("accelerate.utils.other").warning(
            f"This is Linux {machine.release}, on which processes may hang. Use 5.5.0 or later."
        )
