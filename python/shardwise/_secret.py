"""Unpickling runs code, so a pickle from another machine must be signed with the job's secret."""

import hashlib
import hmac
import os

from . import _core
from .errors import ArgumentError, PeerError

_DIGEST_BYTES = hashlib.sha256().digest_size


class Signer:
    """Signs and verifies the pickles of one communicator. On one machine it does nothing."""

    def __init__(self, comm: _core.Communicator) -> None:
        self._is_needed = comm.interface is not None
        self._secret = os.environb.get(b"SHARDWISE_TOKEN", b"").strip()

    @property
    def is_trusted(self) -> bool:
        return not self._is_needed or bool(self._secret)

    def require_trust(self, cause: str) -> None:
        if not self.is_trusted:
            raise ArgumentError(
                f"{cause}, and the job spans machines. Set SHARDWISE_TOKEN to the same long random "
                "text on all of them, so that no other process can have its code run here."
            )

    def sign(self, data: bytes) -> bytes:
        return data + self._digest(data) if self._is_needed else data

    def unverified(self, signed: bytes) -> bytes:
        return signed[:-_DIGEST_BYTES] if self._is_needed else signed

    def verified(self, signed: bytes) -> bytes:
        if not self._is_needed:
            return signed
        data, digest = self.unverified(signed), signed[-_DIGEST_BYTES:]
        if not self._secret or not hmac.compare_digest(digest, self._digest(data)):
            raise PeerError("a message from another rank is not signed with SHARDWISE_TOKEN")
        return data

    def _digest(self, data: bytes) -> bytes:
        key = hmac.digest(self._secret, b"pickles", "sha256")
        return hmac.digest(key, data, "sha256")
