"""Keeps, in a run's `rollouts/`, all that came from outside: tools' results, replies, rewards and a server's samples.

An entry's key is a hash of all that it answers, so a resume or a replay finds just the entries that it would ask for.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from truetune.errors import InputError
from truetune.storage.location import Location

T = TypeVar("T")
FORMAT_VERSION = 1


class NotStored(InputError):
    """A replay came to something that its run has no record of."""


@dataclass
class _Page:
    """The entries that were made with one step's weights."""

    folder: Location
    entries: dict[str, Any]
    unwritten: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Journal:
    """With no `root` it keeps nothing. Any worker finds the entries that any other has written."""

    root: Location | None = None
    steps_done: Callable[[], int] = int
    kind: Literal["train", "val"] = "val"
    is_replay: bool = False  # if so, training may ask for nothing that isn't there
    _pages: dict[str, _Page] = field(default_factory=dict, compare=False)  # the latest of each kind
    _guard: Any = field(default=None, compare=False)

    def get_or_make(self, about: Sequence[object], make: Callable[[], T]) -> T:
        """Returns the entry for `about`, which is made if it isn't there. It is JSON, and so is an entry."""
        if not self.root:
            return make()
        key = hashlib.sha256(json.dumps(about, default=str).encode()).hexdigest()[:32]
        with self._guard:
            page = self._page()
        if key not in page.entries:
            if self.is_replay and self.kind == "train":
                raise NotStored(
                    f"at step {self.steps_done() + 1} the model did something that the run has no record of"
                )
            made = json.loads(json.dumps(make()))  # as a later reader will get it
            with self._guard:
                if key not in page.entries:
                    page.entries[key] = page.unwritten[key] = made
        return page.entries[key]

    def write(self) -> None:
        """Writes the new entries, into a file that is named by its hash."""
        if (page := self._pages.get(self.kind)) and page.unwritten:
            entries = dict(sorted(page.unwritten.items()))
            content = json.dumps({"format_version": FORMAT_VERSION, "entries": entries}).encode()
            (page.folder / _file_name(content)).write_atomically(content, shared=True)
            page.unwritten = {}

    def _page(self) -> _Page:
        assert self.root
        folder = self.root / folder_name(self.kind, self.steps_done())
        if self.kind not in self._pages or self._pages[self.kind].folder != folder:
            self._pages[self.kind] = _Page(folder, _read(folder))
        return self._pages[self.kind]

    @staticmethod
    def at(root: Location, steps_done: Callable[[], int], is_replay: bool) -> "Journal":
        return Journal(root, steps_done, "val", is_replay, {}, threading.Lock())


def folder_name(kind: str, steps_done: int) -> str:
    """A training step's folder has that step's number, and a validation's has the number of the step before it."""
    return f"step-{steps_done + 1:06d}" if kind == "train" else f"val-{steps_done:06d}"


def _file_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.json"


def _read(folder: Location) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for path in (folder / name for name in sorted(each.name for each in folder.glob("[!.]*.json"))):
        with suppress(FileNotFoundError):
            if path.name == _file_name(content := path.read_bytes()):  # or else it is damaged
                stored = json.loads(content)
                if stored["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{path}: was written by a later release. Upgrade Truetune.")
                entries = stored["entries"] | entries
    return entries
