"""Proof that a message comes from someone who has the job's secret."""

import hmac

TAG_BYTES = 32


class ForgeryError(RuntimeError):
    """A message was not signed with the job's secret."""


class Signer:
    """Without a secret its tags are empty, and it lets every message through."""

    def __init__(self, secret: bytes | None = None) -> None:
        self._secret = secret

    def derive(self, purpose: str) -> "Signer":
        """One whose tags are worthless for any other purpose."""
        return Signer(self.tag(purpose.encode()) or None)

    def tag(self, message: bytes | memoryview) -> bytes:
        """What to send after the message."""
        return b"" if self._secret is None else hmac.digest(self._secret, message, "sha256")

    def proof(self, challenge: str) -> str:
        """A text that is the same for all who have this secret, and does not reveal it."""
        return self.derive("proof").tag(challenge.encode()).hex()

    def verified(self, signed: memoryview) -> memoryview:
        """The message without its tag."""
        if self._secret is None:
            return signed
        message, tag = signed[:-TAG_BYTES], signed[-TAG_BYTES:]
        if not hmac.compare_digest(self.tag(message), bytes(tag)):
            raise ForgeryError(
                "A message was not signed with the job's secret, so it was not read. Something "
                "other than the job's processes may be using its ports."
            )
        return message
