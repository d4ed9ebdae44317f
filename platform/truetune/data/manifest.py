"""Checks a manifest (a JSON Lines data file) against its pin (its SHA-256), and splits it into chunks of lines."""

import codecs
import functools
import hashlib
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from truetune.data.rows import Row, parse_row
from truetune.errors import ManifestError, quote
from truetune.job.hashes import joint_pin
from truetune.job.pins import manifest_at, unreadable
from truetune.job.schema import Data, ManifestPin, Split
from truetune.storage.location import AnyPath, Location

MAX_ROW_BYTES = 16 * 2**20
CHUNK_BYTES = 2**19


@dataclass(frozen=True)
class Chunk:
    """A range of whole lines that a task can read alone. It was hashed in the same pass as the whole file."""

    split: Split
    key: str  # such as data.train
    path: str  # as the job names it, for messages
    file: Location  # absolute, because tasks run in other directories
    start: int
    size: int
    first_line: int
    sha256: bytes
    folder: Location  # at which the paths of its images start

    def lines(self) -> list[bytes]:
        """Reads the chunk's lines, and raises if they have changed since the pin was checked."""
        try:
            with self.file.open("rb", buffering=0) as file:
                file.seek(self.start)
                content = file.read(self.size)
        except OSError as error:
            raise unreadable(f"{self.key}.path", self.path, error) from None
        if hashlib.sha256(content).digest() != self.sha256:
            raise ManifestError(
                f"{self.path}: changed after its pin was checked. Let whatever writes it finish, and run again."
            )
        if self.start == 0:
            content = content.removeprefix(codecs.BOM_UTF8)
        return content.removesuffix(b"\n").split(b"\n")


@dataclass(frozen=True)
class Manifest:
    key: str
    path: str
    file: Location
    sha256: str
    chunks: tuple[Chunk, ...]
    rows: int


@dataclass(frozen=True)
class Manifests:
    """A split's manifests, read as if they were one file. Its rows count from 0."""

    split: Split
    each: tuple[Manifest, ...]  # stage by stage; one that is in several stages comes only with its first
    places: dict[str, int]  # for each of the job's keys, such as data.train.0, its manifest's index in `each`
    stage_ends: tuple[int, ...]  # how many of `each` have come by the end of each stage

    def __str__(self) -> str:
        first, *others = self.each
        return f"{first.path} and {len(others)} more" if others else first.path

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for manifest in self.each for chunk in manifest.chunks]

    @property
    def sha256(self) -> str:
        return joint_pin([manifest.sha256 for manifest in self.each])

    def locate(self, row: int) -> tuple[Manifest, int]:
        """Returns the manifest that holds a row, and the row's line number in it."""
        for manifest in self.each:
            if row < manifest.rows:
                break
            row -= manifest.rows
        return manifest, row + 1

    def where(self, row: int) -> str:
        manifest, line = self.locate(row)
        return f"{manifest.path} line {line}"

    def parsed(self, rows: Iterable[int]) -> Iterator[Row]:
        """Reads and parses these rows. Rows in order read each chunk once."""
        read = functools.lru_cache(1)(Chunk.lines)
        for manifest, number in map(self.locate, rows):
            chunk = next(chunk for chunk in reversed(manifest.chunks) if chunk.first_line <= number)
            yield parse_row(read(chunk)[number - chunk.first_line], self.split, chunk.folder)


def open_manifests(data: Data, job_path: AnyPath) -> dict[Split, Manifests]:
    return {split: _open_split(split, data, job_path) for split in data.splits}


def _open_split(split: Split, data: Data, job_path: AnyPath) -> Manifests:
    each: list[Manifest] = []
    places, stage_ends = {}, []
    for stage in data.stages(split):
        of_earlier_stages = {manifest.sha256: place for place, manifest in enumerate(each)}
        for key, pin in stage.items():
            manifest = open_manifest(split, pin, job_path, key)
            places[key] = of_earlier_stages.pop(manifest.sha256, len(each))
            if places[key] == len(each):
                each.append(manifest)
        stage_ends.append(len(each))
    return Manifests(split, tuple(each), places, tuple(stage_ends))


def open_manifest(split: Split, pin: ManifestPin, job_path: AnyPath | None, key: str = "") -> Manifest:
    """Checks a file against its pin and finds its chunks. `job_path` is None if the pin isn't from a job file."""
    key = key or f"data.{split}"
    digest = hashlib.sha256()
    chunks = []
    start, line = 0, 1
    try:
        with (location := manifest_at(pin.path).resolve()).open("rb") as file:
            while content := file.read(CHUNK_BYTES):
                if not content.endswith(b"\n"):  # finish the last line, the only one that can be over the limit
                    content += file.readline(MAX_ROW_BYTES + 2)
                last_line_start = content.rfind(b"\n", 0, len(content) - 1) + 1
                if len(content[last_line_start:].rstrip(b"\r\n")) > MAX_ROW_BYTES:
                    line += content.count(b"\n", 0, last_line_start)
                    raise ManifestError(
                        f"{pin.path} line {line}: the row is over {MAX_ROW_BYTES // 2**20} MiB, the limit. "
                        "Shorten it, and check that each row has its own line."
                    )
                digest.update(content)
                sha256 = hashlib.sha256(content).digest()
                chunks.append(Chunk(split, key, pin.path, location, start, len(content), line, sha256, location.parent))
                start += len(content)
                line += content.count(b"\n") + (not content.endswith(b"\n"))
    except OSError as error:
        raise unreadable(f"{key}.path", pin.path, error) from None
    if not chunks:
        raise ManifestError(f"{pin.path}: the file is empty. A manifest needs at least one row.")
    _check_pin(key, pin, digest.hexdigest(), job_path)
    return Manifest(key, pin.path, location, digest.hexdigest(), tuple(chunks), line - 1)


def _check_pin(section: str, pin: ManifestPin, actual: str, job_path: AnyPath | None) -> None:
    key = f"{section}.sha256" if job_path else "sha256"
    command = f"`truetune pin {shlex.quote(str(job_path))}`, or pass {key}={actual}"
    command = command if job_path else f'again with sha256="{actual}"'
    if not pin.sha256:
        raise ManifestError(f"{pin.path}: has no pin ({key}). Run {command}.")
    if not re.fullmatch("[0-9a-f]{64}", pin.sha256):
        raise ManifestError(f"{pin.path}: its pin {quote(pin.sha256)} isn't 64 hex digits. Run {command}.")
    if pin.sha256 != actual:
        raise ManifestError(
            f"{pin.path}: its SHA-256 isn't the pinned {pin.sha256}, so this is not the data that the job "
            f"names. If the change is meant, run {command}."
        )
