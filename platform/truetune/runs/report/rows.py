"""A run's rows as a person reads them: each with its prompt, its target and its place in the user's file."""

import io
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from truetune.data.images.pixels import data_url, decode, read_image
from truetune.data.manifest import open_manifests
from truetune.data.origins import origins_of
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError, canonical
from truetune.errors import InputError, refusing
from truetune.job.schema import Split
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.verification import recorded_job

THUMBNAIL = 192  # pixels on the longer side


@dataclass(frozen=True)
class ShownRow:
    row: Row
    split: Split
    place: str  # in the file that it was imported from, if this machine knows that, and else in its manifest

    @property
    def id(self) -> str:
        return self.row.id

    @cached_property
    def prompt(self) -> str:
        """The prompt; of a conversation, the message before its last answer; and nothing for plain text."""
        if chat := self.row.conversation:
            before = chat.messages if self.row.is_prompt else chat.last_prompt.messages
            return str(before[-1]["content"]) if before else ""
        return self.row.prompt or ""

    @cached_property
    def target(self) -> str:
        """The target; of a conversation, its last answer with any tool calls."""
        if not self.row.conversation or self.row.is_prompt:
            return self.row.target
        message = self.row.conversation.messages[len(self.row.conversation.last_prompt.messages)]
        return str(message["content"]) + (canonical(message["tool_calls"]).decode() if "tool_calls" in message else "")

    @cached_property
    def thumbnails(self) -> list[str]:
        """A small copy of each image that can still be read, as a data URL."""
        found = []
        for sha256, path in self.row.image_paths.items():
            with suppress(RowError):
                (image := decode(read_image(path, sha256), path)).thumbnail((THUMBNAIL, THUMBNAIL))
                image.save(file := io.BytesIO(), "JPEG", quality=80)
                found.append(data_url(file.getvalue(), "jpeg"))
        return found

    def described(self) -> dict[str, str]:
        return {"id": self.id, "split": self.split, "place": self.place, "prompt": self.prompt, "target": self.target}


def shown_rows(folder: RunFolder) -> Iterator[ShownRow]:
    """Yields the run's training rows and then its validation rows. Raises if a manifest is gone or has changed."""
    job = recorded_job(read_record(folder), folder)
    with refusing(f"{folder.path}: its data can't be read", "Restore the manifests that it trained on.", InputError):
        splits = open_manifests(job.data, folder.record)
    for split, manifests in splits.items():
        for manifest in manifests.each:
            origins = origins_of(manifest.sha256)
            for chunk in manifest.chunks:
                for number, line in enumerate(chunk.lines(), chunk.first_line):
                    if not (row := parse_row(line, None, chunk.folder)).is_forgotten:
                        yield ShownRow(row, split, origins.get(row.id) or f"{chunk.path} line {number}")


def row_of_example(example: str, rows: Container[str]) -> str:
    """Returns the id of the row that an example came from. A row's later examples are id#2 and so on."""
    return example if example in rows else example.rpartition("#")[0]
