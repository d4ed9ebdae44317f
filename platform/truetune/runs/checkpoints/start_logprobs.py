"""Each answer's log-probability under the model at its start, which DPO and IPO compare with.

The trainer computes them once, before it loads any checkpoint, and they are kept with the run. They are stored in
parts, and a part that is missing or damaged is computed again. A run that reuses another's steps takes the parts
that have the same key.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

from truetune.data.examples import Pack, Step
from truetune.data.randomness import digest
from truetune.runs.folder import RunFolder, write_json
from truetune.storage.location import Location
from truetune.train.trainer import Trainer

FORMAT_VERSION = 1
STEPS_PER_PART = 32
Logprobs = dict[str, list[float]]  # by a pair's id: of its chosen answer, and of its rejected one


@dataclass
class StartLogprobs:
    """The log-probabilities of one plan's pairs. A job whose method doesn't need them leaves it empty."""

    folder: RunFolder
    run_id: str
    name: str  # train, val, or mixed for a training plan with a mixture or with stages
    setup_key: str = ""  # with the examples of its steps, this names a part's content
    source: "StartLogprobs | None" = None  # another run's
    has_steps: bool = True  # whether the run has trained on its stored parts, and so must keep to them
    logprobs: Logprobs = field(default_factory=dict)

    def fill(
        self, trainer: Trainer, count: int, steps: Iterable[Step], on_part: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        """Loads or computes the pairs of `count` steps, in the packs that they have. Every worker calls it."""
        objective, group, parts = trainer.objective, trainer.group, range(-(-count // STEPS_PER_PART))
        stored = group.gather([self._read(part) for part in parts] if group.leads else [])
        for whole in filter(None, stored):
            self.logprobs |= whole
        if None not in stored:
            return
        for part, some in groupby(steps, lambda step: (step.number - 1) // STEPS_PER_PART):
            if stored[part] is not None:
                continue
            if group.leads and part == 0:
                on_part(0, len(parts))
            of_part = list(some)
            key = self.setup_key and digest(self.setup_key, [step.content for step in of_part])
            [logprobs] = group.gather(
                [self.source._read(part, key) if self.source and key else None] if group.leads else []
            )
            if logprobs is None:
                own = [
                    (example.id, pair)
                    for step in of_part
                    for examples, sums in trainer.apply(step, objective.summed_logprobs)
                    for example, pair in zip(examples, sums, strict=True)
                ]
                logprobs = dict(sorted(group.gather(own)))
            self.logprobs |= logprobs
            if group.leads:
                self._write(part, logprobs, key)
                on_part(part + 1, len(parts))

    def attached(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yields the steps with `start_logprobs` among each example's `loss_inputs`, if any were computed."""
        for step in steps:
            yield replace(step, packs=[self._attach(pack) for pack in step.packs]) if self.logprobs else step

    def _attach(self, pack: Pack) -> Pack:
        return replace(pack, examples=[x.with_inputs(start_logprobs=self.logprobs[x.id]) for x in pack.examples])

    def _path(self, part: int) -> Location:
        return self.folder.start_logprobs / f"{self.name}-{part:05d}.json"

    def _write(self, part: int, logprobs: Logprobs, key: str) -> None:
        text = json.dumps(logprobs)  # as a string, in which a NaN can wait for the step that will name its row
        stored = {"format_version": FORMAT_VERSION, "sha256": self._sha256(part, text), "logprobs": text}
        write_json(self._path(part), stored | {"setup_key": self.setup_key, "key": key})

    def _read(self, part: int, key: str | None = None) -> Logprobs | None:
        """Returns a part that is whole, and that has the `key` if one is given."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path(part).read_bytes())
            if key and stored["key"] != key:
                return None
            if not self.has_steps and stored["setup_key"] != self.setup_key:  # an attempt in another environment's
                return None
            if (stored["format_version"], stored["sha256"]) == (FORMAT_VERSION, self._sha256(part, stored["logprobs"])):
                return json.loads(stored["logprobs"])
        return None

    def _sha256(self, part: int, text: str) -> str:
        return hashlib.sha256(f"{self.run_id} {self.name} {part} {text}".encode()).hexdigest()
