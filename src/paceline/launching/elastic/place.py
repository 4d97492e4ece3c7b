"""Where an elastic job keeps what its machines share. It outlives any of them."""

from abc import ABC, abstractmethod

from paceline.group.signing import Signer


class Place(ABC):
    """Values with versions. A key is names joined by slashes. Any thread may call any method.

    Nothing here holds a lock, which a frozen machine would keep. Each method raises OSError where
    the place cannot be reached, and a `replace` that raises may or may not have happened.
    """

    @abstractmethod
    def read(self, key: str) -> tuple[bytes, int]:
        """The value and its version, which is 0 for a key that was never written."""

    @abstractmethod
    def replace(self, key: str, value: bytes, version: int) -> bool:
        """False if that is no longer the key's version. The value must not be empty."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """With all the keys below it. It is only for keys that nobody needs again."""


class SignedPlace(Place):
    """Its `read` raises `ForgeryError` for a value that was written without the job's secret."""

    def __init__(self, place: Place, signer: Signer) -> None:
        self._place = place
        self._signer = signer

    def read(self, key: str) -> tuple[bytes, int]:
        signed, version = self._place.read(key)
        if not version:
            return b"", 0
        return bytes(self._signer.derive(key).verified(memoryview(signed))), version

    def replace(self, key: str, value: bytes, version: int) -> bool:
        return self._place.replace(key, value + self._signer.derive(key).tag(value), version)

    def remove(self, key: str) -> None:
        self._place.remove(key)
