"""A rendezvous in etcd, through the JSON gateway of its v3 API.

torch's own back end speaks the v2 API, which is off by default since etcd 3.4.
"""

import base64
import http.client
import json
from typing import Any

from paceline.launching.elastic.place import Place

_SECONDS = 5.0


class EtcdPlace(Place):
    def __init__(self, host: str, port: int, name: str) -> None:
        self._host = host
        self._port = port
        self._name = name
        self._idle: list[http.client.HTTPConnection] = []

    def read(self, key: str) -> tuple[bytes, int]:
        for found in self._post("range", key=self._key(key)).get("kvs", ()):
            return base64.b64decode(found.get("value", "")), int(found["mod_revision"])
        return b"", 0

    def replace(self, key: str, value: bytes, version: int) -> bool:
        name = self._key(key)
        same = {"key": name, "target": "MOD", "result": "EQUAL", "mod_revision": str(version)}
        put = {"request_put": {"key": name, "value": base64.b64encode(value).decode()}}
        return bool(self._post("txn", compare=[same], success=[put]).get("succeeded"))

    def remove(self, key: str) -> None:
        self._post("deleterange", key=self._key(key), range_end=self._key(key, "0"))

    def _key(self, key: str, end: str = "/") -> str:
        """Each ends with a slash, and "0" is the character after it."""
        return base64.b64encode(f"/paceline/{self._name}/{key}{end}".encode()).decode()

    def _post(self, call: str, **request: object) -> dict[str, Any]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = http.client.HTTPConnection(self._host, self._port, timeout=_SECONDS)
        try:
            connection.request("POST", f"/v3/kv/{call}", json.dumps(request).encode())
            body = connection.getresponse().read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise ConnectionError(getattr(error, "strerror", None) or repr(error)) from None
        self._idle.append(connection)
        try:
            answer = json.loads(body)
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or "header" not in answer:
            words = body[:200].decode(errors="replace").strip()
            raise ConnectionError(f"it answered {words!r}, and must be etcd 3.4 or later")
        return answer
