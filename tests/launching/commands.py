"""Running real launchers from tests, and watching what they leave behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

LAUNCH = (sys.executable, "-m", "paceline", "launch")


class Command:
    """A command under way. Its output goes to a file, which an orphan cannot hold open."""

    def __init__(self, arguments, folder, variables):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `started`)
        self.process = subprocess.Popen(
            [str(argument) for argument in arguments],
            cwd=folder,
            env={name: value for name, value in (os.environ | variables).items() if value},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            # A shell that runs the tests in the background has this ignored, as would the job.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 22, 0).decode()

    def finish(self, status=0):
        """Its output, once it has ended with that status."""
        assert self.process.wait(120) == status, self.output
        return self.output

    def wait_until(self, condition):
        def while_running():
            has_ended = self.process.poll() is not None
            found = condition()
            assert found or not has_ended, self.output
            return found

        return wait_until(while_running, 120)


@contextlib.contextmanager
def started(*arguments, folder, **variables):
    """Variables given as None are unset."""
    command = Command(arguments, folder, {"PYTHONUNBUFFERED": None} | variables)
    try:
        yield command
    finally:
        command.process.kill()
        command.process.wait()
        command._log.close()


def finished(*arguments, folder, status=0, **variables):
    with started(*arguments, folder=folder, **variables) as command:
        return command.finish(status)


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.01)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def descendants(pid):
    """Generation by generation, the oldest first."""
    children, found = {}, []
    for path in Path("/proc").glob("[0-9]*"):
        if status := _status(path.name):
            found.append((int(status[19]), int(path.name), int(status[1])))
    for _started_at, child, parent in sorted(found):
        children.setdefault(parent, []).append(child)
    found = list(children.get(pid, []))
    for child in found:
        found += children.get(child, [])
    return found


def is_running(pid):
    return state(pid) not in (None, "Z")


def state(pid):
    return (_status(pid) or [None])[0]


def listening_addresses(pids):
    """Of these processes' TCP sockets, as /proc/net spells them."""
    sockets = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(path))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.open()]
    listening = (row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets)
    return {row[1].partition(":")[0] for row in listening}


def _status(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return None
