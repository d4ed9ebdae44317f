"""A teacher's answers, saved a batch at a time, so that `truetune data generate` goes on from where it stopped."""

import dataclasses
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

from truetune.data.rows import Row
from truetune.evaluation.task import Task
from truetune.model.sampling.contract import Answer, Episode
from truetune.storage.location import Location

FORMAT_VERSION = 2


@dataclass(frozen=True)
class SavedAnswers:
    """Each file holds the SHA-256 of its name and the rest, and then a batch's answers as JSON."""

    folder: Location

    @staticmethod
    def of(root: Location, teacher_pin: str, task: Task) -> "SavedAnswers":
        """The folder's name is a hash of all that decides an answer, but for its batch. Scorers decide none."""
        settings = dataclasses.asdict(dataclasses.replace(task, scorers=None, world=None))
        settings["world"] = task.world and [task.world.pins, task.world.settings.max_turns]
        name = hashlib.sha256(json.dumps([teacher_pin, settings]).encode()).hexdigest()[:16]
        return SavedAnswers(root / f"v{FORMAT_VERSION}-{name}")

    def read(self, batch: list[Row]) -> list[Answer] | None:
        """Returns a batch's answers, or None if they are missing or damaged."""
        with suppress(FileNotFoundError):
            checksum, _, content = (path := self._path(batch)).read_bytes().partition(b"\n")
            if checksum == _checksum(path.name, content):
                return [Answer(**each | {"episode": Episode(**each["episode"])}) for each in json.loads(content)]
        return None

    def write(self, batch: list[Row], answers: list[Answer]) -> None:
        kept = [{"tokens": each.tokens, "outputs": each.outputs, "episode": vars(each.episode)} for each in answers]
        path, content = self._path(batch), json.dumps(kept).encode()
        path.write_atomically(_checksum(path.name, content) + b"\n" + content, shared=True)

    def _path(self, batch: list[Row]) -> Location:
        """A batch is named by its rows, so rows that are added to a manifest's end cost only their own batches."""
        rows = json.dumps([(row.id, row.content_sha256) for row in batch])
        return self.folder / hashlib.sha256(rows.encode()).hexdigest()[:32]


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).hexdigest().encode()
