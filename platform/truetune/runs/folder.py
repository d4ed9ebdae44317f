"""The run folder's layout."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truetune import atomic
from truetune.errors import InputError, first_line

FORMAT_VERSION = 1  # of the folder as a whole: its layout, its JSON files and its logs


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def failure(self) -> Path:
        return self.path / "failure.json"

    @property
    def rejections(self) -> Path:
        return self.path / "rejections.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def scratch(self, purpose: str) -> Path:
        """A place for unfinished work. Its next user clears whatever a crash left there."""
        return self.path / f".{purpose}.partial"

    def attempt_logs(self, attempt: int) -> Path:
        return self.logs / f"attempt-{attempt:03d}"

    def last_attempt(self) -> int:
        return max((_number(path) for path in self.logs.glob("attempt-*")), default=0)

    def log_files(self) -> list[Path]:
        """By attempt, then by worker, then the controller's."""
        files = (path for path in self.logs.glob("attempt-*/[!.]*") if path.suffix in (".jsonl", ".log"))
        return sorted(files, key=lambda path: (_number(path.parent), path.stem == "controller", _number(path), path))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other commands out. The system frees the lock when its holder dies.

        It makes the folder, and takes it away again if no run was recorded there.
        """
        lock = FileLock(self.path / ".lock", blocking=False)
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{self.path}: another command is using this run. Wait for it, or set another output."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path}: can't be written ({error.strerror}). Fix that, or set another output."
            ) from None
        try:
            yield
        finally:
            if not self.record.exists():
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    for path in made:
                        path.rmdir()
            lock.release()


def _number(path: Path) -> int:
    digits = path.stem.rpartition("-")[2]
    return int(digits) if digits.isdecimal() else 0


def write_json(path: Path, value: dict[str, Any]) -> None:
    atomic.write_file(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: can't be read ({first_line(error)}). Restore it from a copy.") from None
