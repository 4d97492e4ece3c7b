"""A real S3 server on loopback, SeaweedFS, and a relay to it that counts bytes and can stall."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time

import s3fs

from paceline import urls

BUCKET = "runs"
KEY, SECRET = "made-up-key", "made-up-secret"
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


def variables(port):
    """No client may look for keys, or for an endpoint, anywhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://localhost:{port}",  # By name, which needs a thread to resolve.
        "AWS_ENDPOINT_URL_S3": f"http://localhost:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # So that the retries under test are Paceline's.
        "NO_PROXY": "localhost,127.0.0.1",
    }


def use(port):
    """Point this process at the server."""
    os.environ.update(variables(port))
    urls._client.cache_clear()


class Server:
    def __init__(self, folder):
        self._folder = folder
        with contextlib.ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self._ports = {
                name: one.getsockname()[1] for name, one in zip(_PORTS, sockets, strict=True)
            }
        self.port = self._ports["s3.port"]
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self._storage = self._weed(
            "server",
            *(f"-{name}={port}" for name, port in self._ports.items() if name[:2] != "s3"),
            *("-ip=127.0.0.1", "-master.telemetry=false", f"-dir={folder}", "-volume.max=100"),
            *("-filer", f"-filer.localSocket={folder}/filer.sock"),
            *("-master.volumeSizeLimitMB=1000", "-volume.minFreeSpace=1MiB"),
        )

    def start(self):
        """The process that speaks S3. The storage behind it takes 15 seconds to start again."""
        folder, ports = self._folder, self._ports
        self._gateway = self._weed(
            "s3",
            *(f"-port={self.port}", f"-port.grpc={ports['s3.port.grpc']}", "-port.iceberg=0"),
            f"-filer=127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}",
            *(f"-config={folder}/users.json", f"-localSocket={folder}/s3.sock"),
        )

    def wait_until_ready(self):
        """Once it has a volume, it holds writes back until it has been up for 15 seconds."""
        use(self.port)
        deadline = time.monotonic() + 120
        while True:
            try:
                client = s3fs.S3FileSystem(skip_instance_cache=True)
                with contextlib.suppress(FileExistsError):
                    client.mkdir(BUCKET)
                for name in ("first", "second"):
                    client.pipe_file(f"{BUCKET}/{name}", b"x" * 2000)
                return
            except Exception as error:
                has_ended = any(one.poll() is not None for one in (self._gateway, self._storage))
                if time.monotonic() > deadline or has_ended:
                    raise RuntimeError((self._folder / "log").read_text()[-3000:]) from error
                time.sleep(0.2)

    def kill(self):
        self._gateway.kill()
        self._gateway.wait()

    def close(self):
        self.kill()
        self._storage.kill()
        self._storage.wait()

    def _weed(self, *words):
        with open(self._folder / "log", "a") as log:
            command = ["weed", *words, "-ip.bind=127.0.0.1"]
            return subprocess.Popen(command, cwd=self._folder, stderr=log, stdout=log)


class Relay:
    """With `limit`, it passes on that many more bytes to the server, and then sets `stalled`."""

    def __init__(self, server):
        self.uploaded = self.downloaded = 0
        self.limit, self.stalled = None, threading.Event()
        self._target, self._lock, self._links = ("127.0.0.1", server.port), threading.Lock(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def stall_after(self, count):
        self.limit = self.uploaded + count

    def cut(self):
        """Break every connection, and let new ones through."""
        self.limit = None
        self.stalled.clear()
        while self._links:
            with contextlib.suppress(OSError):
                self._links.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self.stop_listening()
        self._listener.close()

    def stop_listening(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            self._links += [client, server]
            answers = threading.Thread(target=self._pass, args=(server, client, False), daemon=True)
            answers.start()
            self._pass(client, server, True)
            answers.join()

    def _pass(self, source, target, is_up):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                with self._lock:
                    self.uploaded += len(data) * is_up
                    self.downloaded += len(data) * (not is_up)
                    if is_up and self.limit is not None and self.uploaded > self.limit:
                        self.stalled.set()
                        return
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
