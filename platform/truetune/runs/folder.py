"""The run folder's layout."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from truetune.errors import InputError, StorageError, first_line
from truetune.storage.lease import Held
from truetune.storage.location import AnyPath, Location

FORMAT_VERSION = 1  # of the folder as a whole: its layout, its JSON files and its logs


@dataclass(frozen=True)
class RunFolder:
    path: Location

    @property
    def record(self) -> Location:
        return self.path / "run.json"

    @property
    def summary(self) -> Location:
        return self.path / "summary.json"

    @property
    def failure(self) -> Location:
        return self.path / "failure.json"

    @property
    def rejections(self) -> Location:
        return self.path / "rejections.jsonl"

    @property
    def logs(self) -> Location:
        return self.path / "logs"

    @property
    def checkpoints(self) -> Location:
        return self.path / "checkpoints"

    @property
    def start(self) -> Location:
        return self.path / "start"

    @property
    def adapter(self) -> Location:
        return self.path / "adapter"

    @property
    def model(self) -> Location:
        return self.path / "model"

    def scratch(self, purpose: str) -> Location:
        """A place for unfinished work. Its next user clears whatever a crash left there."""
        return self.path / f".{purpose}.partial"

    def attempt_logs(self, attempt: int) -> Location:
        return self.logs / f"attempt-{attempt:03d}"

    def last_attempt(self) -> int:
        return max((_numbers(path) or [0])[0] for path in [self.logs, *self.logs.glob("attempt-*")])

    def log_files(self) -> list[Location]:
        """By attempt, then by worker and part, then the controller's."""
        files = [path for path in self.logs.glob("attempt-*/[!.]*") if path.name.endswith((".jsonl", ".log"))]
        return sorted(
            files, key=lambda path: (_numbers(path.parent), "controller" in path.name, _numbers(path), path.name)
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other commands out, for no longer than its holder lives."""
        other = "or set another output."
        with ExitStack() as stack:
            try:
                stack.enter_context(self.path.lock(keep_if=self.record.name))
            except Held:
                raise InputError(f"{self.path}: another command is using this run. Wait for it, {other}") from None
            except StorageError as error:
                raise InputError(str(error)) from None
            except OSError as error:
                raise InputError(f"{self.path}: can't be written ({error.strerror}). Fix that, {other}") from None
            yield


def _numbers(path: Location) -> list[int]:
    return [int(digits) for digits in re.findall(r"-([0-9]+)", path.name)]


def write_json(path: Location, value: dict[str, Any]) -> None:
    path.write_atomically((json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: AnyPath) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: can't be read ({first_line(error)}). Restore it from a copy.") from None
