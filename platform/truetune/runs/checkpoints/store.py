"""A run's checkpoints: one folder each, written whole, checked before use, and thinned out.

On a disk, a checkpoint is renamed into place. In an object store it is written in place, and it is
a checkpoint from the moment its index is there.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError, first_line
from truetune.job.hashes import hash_files, mismatches
from truetune.runs.folder import RunFolder
from truetune.storage.location import Location

FORMAT_VERSION = 4  # 3 is the same without the step's key; 2, without files in several parts; 1, without sharded files
INDEX = "checkpoint.json"
KEEP_LAST = 3


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    run_id: str
    lasting: frozenset[int] = frozenset()  # the steps that are saved and kept for other runs to start from

    def path(self, step: int) -> Location:
        return self.folder.checkpoints / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """Returns the step of every checkpoint, damaged or not, in order."""
        return [step for step in self._folders() if self.path(step).is_committed(INDEX)]

    @contextmanager
    def new(self, step: int, group: Group = ALONE) -> Iterator[Path]:
        """Yields a folder for this worker's files. They become the checkpoint if no worker's block raises."""
        with self.path(step).shared_draft(self._scratch, INDEX, group.leads) as draft:
            group.wait()
            with (draft / f".worker-{group.rank}").scratch_folder() as own:
                yield own
                own_hashes = hash_files(own)
                draft.take_files(own)
            hashes = dict(group.gather(list(own_hashes.items())))
            if group.leads:
                index = {"format_version": FORMAT_VERSION, "run_id": self.run_id, "step": step, "sha256": hashes}
                (draft / INDEX).write_atomically(json.dumps(index, indent=2).encode())

    def thin_out(self, step: int, costs: Mapping[int, float], keeps_best: bool = False) -> None:
        """Deletes old checkpoints. It keeps the `lasting` ones, the last few up to `step`, and the best by `costs`.

        With `keeps_best`, also the best as of each of the last few, which a run that resumes from it may need.
        """
        # A role with only a prefix may be unable to remove a folder that it has emptied. Those cost no request here.
        filled = {path.parent.name for path in self.folder.checkpoints.glob("step-*/*")}
        folders = [other for other in self._folders() if other <= step and self.path(other).name in filled]
        steps = [other for other in folders if self.path(other).is_committed(INDEX)]
        best = [
            min((other for other in steps if other in costs and other <= last), key=costs.__getitem__, default=None)
            for last in steps[-KEEP_LAST if keeps_best else -1 :]
        ]
        for old in set(folders) - {
            *best,
            *steps[-KEEP_LAST:],
            *self.lasting.intersection(steps),
        }:  # with what a crash left unfinished
            self.path(old).discard(self._scratch, INDEX)

    def newest(
        self, warn: Callable[[str], None], group: Group = ALONE, needs: Callable[[int], int | None] = lambda step: None
    ) -> int:
        """Returns the step of the newest checkpoint that is whole, or 0. It sets later ones aside.

        `needs` names an earlier checkpoint without which a run can't end from a given one: that of its best step.
        """
        newest_first = self.steps()[::-1] if group.leads else []  # one worker lists them, so that all agree
        for step in group.gather(newest_first):
            damage = self.faults(step, group)
            if not damage and (needed := needs(step)) and needed != step and self.faults(needed, group):
                damage = [f"that of its best step, {needed}, is gone or damaged"]
            if not damage:
                return step
            if group.leads:
                warn(f"Passing over the damaged checkpoint {self.path(step)}: {damage[0]}.")
                self.path(step).rename_folder(f"damaged-{self.path(step).name}", INDEX)
        return 0

    def faults(self, step: int, group: Group) -> list[str]:
        """Returns what is wrong with a checkpoint. Every worker calls it, and checks a share."""
        return [fault for fault in group.gather([self.damage(step, group)]) if fault]

    def damage(self, step: int, group: Group = ALONE) -> str | None:
        """Returns what is wrong with this worker's share of a checkpoint's files, if anything."""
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
            share = sorted(index["sha256"].items())[group.rank :: group.size]
            return next(iter(mismatches(path, dict(share))), None)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            return f"its {INDEX} can't be read ({first_line(error)})"

    def _folders(self) -> list[int]:
        names = {path.name for path in self.folder.checkpoints.glob("step-*") if path.is_dir()}
        numbers = filter(str.isdecimal, (name.removeprefix("step-") for name in names))
        return sorted({step for step in map(int, numbers) if self.path(step).name in names})

    @property
    def _scratch(self) -> str:
        return str(self.folder.scratch("checkpoint"))
