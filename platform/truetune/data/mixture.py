"""Mixes manifests: how many examples of each an epoch takes, and which. Both are pure functions of the job."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from truetune.data.index import SplitIndex
from truetune.data.randomness import key, mix
from truetune.errors import InputError
from truetune.job.schema import Data, ManifestPin
from truetune.storage.location import locate

MAX_EPOCH = 10**8  # examples, where `repeat` makes more of them; the driver holds an epoch's order


@dataclass(frozen=True)
class Part:
    """One manifest's run of a split's slots. A slot is an example, or a forgotten row's placeholder."""

    name: str
    first: int
    count: int
    quota: int  # in an epoch

    def positions(self, epoch: int, seed: int | None) -> np.ndarray:
        """Returns its slots of an epoch. A part of a pass goes on where the last epoch's ended."""
        passes, rest = divmod(self.quota, self.count or 1)
        own = np.arange(self.count, dtype=np.uint64)
        cycle = (
            np.argsort(mix(own, key("mixture", seed, self.first)), kind="stable") if rest and seed is not None else own
        )
        extra = np.sort(cycle[((epoch - 1) * rest + np.arange(rest)) % (self.count or 1)])
        return self.first + np.concatenate([np.tile(own, passes), extra], dtype=np.int64, casting="unsafe")

    @property
    def epochs_to_cover(self) -> int:
        """How many epochs pass until no new example of it comes."""
        return -(-self.count // self.quota) if self.quota else 0


Stage = tuple[Part, ...]


def stages_of(index: SplitIndex, data: Data) -> tuple[Stage, ...]:
    """Returns each stage's parts. A quota is `repeat` times the slots, rounded half up, and not 0 unless that is."""
    split, counts = index.manifests.split, index.slot_counts
    names = dict(zip(data.splits[split], short_names(data, split), strict=True))

    def part(key: str, pin: ManifestPin) -> Part:
        place = index.manifests.places[key]
        quota = max(int(pin.repeat * counts[place] + 0.5), bool(pin.repeat and counts[place]))
        return Part(names[key], sum(counts[:place]), counts[place], quota)

    stages = []
    for pins in data.stages(split):
        stages.append(tuple(part(key, pin) for key, pin in pins.items()))
        if not (total := sum(part.quota for part in stages[-1])):
            raise InputError("data.train: with these values of repeat, an epoch has no examples. Raise one above 0.")
        if total > max(MAX_EPOCH, sum(counts)):
            raise InputError(
                f"data.train: repeat makes an epoch of {total:,} examples, and the limit is {MAX_EPOCH:,}. "
                "Lower each repeat by the same factor, and raise train.epochs."
            )
    return tuple(stages)


def short_names(data: Data, split: str) -> list[str]:
    """Returns each manifest's name in a metric: its file's, else its folder's, else its number."""
    paths = [
        PurePosixPath(str(locate(pin.path).absolute()))
        for each, pins in data.splits.items()
        if each == split
        for pin in pins.values()
    ]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths]):
        plain = [re.sub("[^a-z0-9]+", "_", name.lower())[:60].strip("_") for name in names]
        if all(plain) and len(set(plain)) == len(plain):
            return plain
    return [str(number) for number in range(len(paths))]
