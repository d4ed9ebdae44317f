"""Remembers on each machine which parity checks have passed, so that the next run of a model can skip its own."""

import functools
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import cached_assets_path

from truetune.storage import usage
from truetune.storage.local import LocalPath

FORMAT_VERSION = 1
CHECKED_CODE = ("compat.py", "distributed/*.py", "kernels/**/*.py", "kernels/c/*.c", "model/**/*.py")


@dataclass(frozen=True)
class PassedCheck:
    """A record that a parity check passed: an empty file in the cache, named by a hash of the check's conditions."""

    name: str

    @staticmethod
    def of(*conditions: object) -> "PassedCheck":
        """Returns the record for these conditions, whether or not it exists yet.

        `conditions` identify the model and the environment. The hash also covers our own source code and the versions
        of torch, transformers and PEFT.
        """
        libraries = [version(name) for name in ("torch", "transformers", "peft")]
        text = json.dumps([conditions, libraries, _code()], default=repr)
        return PassedCheck(f"v{FORMAT_VERSION}-{hashlib.sha256(text.encode()).hexdigest()[:32]}")

    def exists(self) -> bool:
        """Returns whether the check has passed on this machine. An unreadable cache counts as no."""
        with suppress(OSError):
            return self._path.exists()
        return False

    def record(self) -> None:
        """Records that the check passed, if the cache can be written."""
        with suppress(OSError):  # a read-only cache only costs time
            self._path.touch()

    @property
    def _path(self) -> Path:
        folder = cached_assets_path("truetune", "parity", "passed")
        usage.use(LocalPath(folder))
        return folder / self.name


@functools.cache
def _code() -> list[str]:
    """Returns the text of each source file that the check's result depends on."""
    package = Path(__file__).parents[2]
    return [path.read_text("utf-8") for pattern in CHECKED_CODE for path in sorted(package.glob(pattern))]
