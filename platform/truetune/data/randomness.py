"""All of a run's randomness: hashes of what it is for, with no generator that keeps a state."""

import hashlib

import numpy as np


def key(*parts: object) -> int:
    """Returns 64 bits that depend on the parts alone."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "big")


def digest(*parts: object) -> str:
    """Returns 32 hex digits that depend on the parts alone. Each part's `repr` must say all of it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def mix(positions: np.ndarray, start: int) -> np.ndarray:
    """Returns SplitMix64 at each position. It is one-to-one, so no two positions tie."""
    x = positions * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
