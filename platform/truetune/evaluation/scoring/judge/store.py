"""Keeps a judge's scores in a folder or at a URI, a file for each. The first that is stored for a case stands."""

import hashlib
import json
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from filelock import FileLock

from truetune.evaluation.scoring.attempt import Score
from truetune.storage.local import LocalPath
from truetune.storage.location import Location

FORMAT_VERSION = 1
ABANDONED_AFTER_S = 30.0  # a claim that stands for so long is that of a worker that died

_jitter = random.SystemRandom()  # keeps workers apart, and leaves the seeded generator alone


@dataclass(frozen=True)
class ScoreStore:
    """A score's file is named by its `key`, a hash of the judge and the case. It has a checksum of key and content."""

    root: Location

    def read(self, key: str) -> Score | None:
        """Returns a stored score, or None if it is missing or damaged."""
        try:
            entry = json.loads(self._path(key).read_bytes())
            score = Score(entry["score"], entry["reason"])
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return None
        return score if entry == _entry(key, score) else None

    def settle(self, key: str, score: Score) -> Score:
        """Stores the score and returns it; or, if another worker has stored one meanwhile, returns that."""
        with self._sole_writer(key):
            if earlier := self.read(key):
                return earlier
            self._path(key).write_atomically(json.dumps(_entry(key, score)).encode() + b"\n")
        return score

    def _path(self, key: str) -> Location:
        return self.root / f"v{FORMAT_VERSION}" / key[:2] / f"{key}.json"

    def _sole_writer(self, key: str) -> AbstractContextManager[object]:
        if not isinstance(folder := self._path(key).parent, LocalPath):
            return _claimed(self.root / "claims", key)
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(str(folder / ".lock"), thread_local=False)


def _entry(key: str, score: Score) -> dict[str, Any]:
    checksum = hashlib.sha256(json.dumps([key, score.value, score.reason]).encode()).hexdigest()
    return {"format_version": FORMAT_VERSION, "score": score.value, "reason": score.reason, "sha256": checksum}


@contextmanager
def _claimed(folder: Location, key: str) -> Iterator[None]:
    """A lock for an object store, which has none. A writer puts down a claim, and goes on only if it sees no other."""
    first_seen: dict[str, float] = {}
    while True:
        own = folder / f"{key}.{uuid.uuid4().hex}"
        own.write_atomically(b"claimed")
        try:
            others = [claim.name for claim in folder.glob(f"{key}.*") if claim.name != own.name]
            if not others:
                yield
                return
        finally:
            own.unlink(missing_ok=True)
        for name in others:
            if time.monotonic() - first_seen.setdefault(name, time.monotonic()) > ABANDONED_AFTER_S:
                (folder / name).unlink(missing_ok=True)
        time.sleep(_jitter.uniform(0.05, 0.5))
