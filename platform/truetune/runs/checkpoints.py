"""A run's checkpoints: one folder each, written whole, checked before use, and thinned out."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from truetune import atomic
from truetune.errors import InputError, first_line
from truetune.job.hashes import hash_files, mismatches
from truetune.runs.folder import RunFolder

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
KEEP_LAST = 3


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    run_id: str

    def path(self, step: int) -> Path:
        return self.folder.checkpoints / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """Of every checkpoint, whole or not, in order."""
        numbers = (path.name.removeprefix("step-") for path in self.folder.checkpoints.glob("step-*"))
        return sorted({step for step in map(int, filter(str.isdecimal, numbers)) if self.path(step).is_dir()})

    @contextmanager
    def new(self, step: int) -> Iterator[Path]:
        """Yields a folder whose files become the checkpoint if the block ends well."""
        self.folder.checkpoints.mkdir(exist_ok=True)
        with atomic.new_folder(self.path(step), self.folder.scratch("checkpoint")) as partial:
            yield partial
            index = {"format_version": FORMAT_VERSION, "run_id": self.run_id, "step": step}
            (partial / INDEX).write_text(json.dumps(index | {"sha256": hash_files(partial)}, indent=2))

    def thin_out(self, step: int, val_losses: Mapping[int, float]) -> None:
        """Keeps the last few up to `step`, and the one with the lowest validation loss."""
        steps = [other for other in self.steps() if other <= step]
        best = min(filter(val_losses.__contains__, steps), key=val_losses.__getitem__, default=None)
        for old in steps[:-KEEP_LAST]:
            if old != best:
                atomic.remove_folder(self.path(old), self.folder.scratch("checkpoint"))

    def newest(self, warn: Callable[[str], None]) -> int:
        """The step of the newest checkpoint that is whole, or 0. Later ones are set aside."""
        for step in reversed(self.steps()):
            if not (damage := self.damage(step)):
                return step
            warn(f"Passing over the damaged checkpoint {self.path(step)}: {damage}.")
            aside = self.folder.checkpoints / f"damaged-{self.path(step).name}"
            shutil.rmtree(aside, ignore_errors=True)
            self.path(step).rename(aside)
        return 0

    def damage(self, step: int) -> str | None:
        path = self.path(step)
        try:
            index = json.loads((path / INDEX).read_bytes())
            # To pass over a later release's checkpoint would be to overwrite it in the end.
            if index["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path / INDEX}: format_version is {index['format_version']}, but this release reads "
                    f"{FORMAT_VERSION}. Upgrade Truetune."
                )
            if (index["run_id"], index["step"]) != (self.run_id, step):
                return "it belongs to another run or step"
            return next(iter(mismatches(path, index["sha256"])), None)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            return f"its {INDEX} can't be read ({first_line(error)})"
