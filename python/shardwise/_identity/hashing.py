"""The short hashes that a snapshot stores in place of values."""

import hashlib
from typing import Any


def hash_of(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def differing(saved: dict[str, str], own: dict[str, str]) -> str:
    """Returns the first few names whose hashes differ."""
    return ", ".join(sorted({name for name, _ in saved.items() ^ own.items()})[:5])
