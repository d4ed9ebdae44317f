"""Where lessons come from: a frozen model that runs beside the student, or what one left in a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from truetune.data.packs import Example
from truetune.data.teacher_cache import TopKFormat
from truetune.losses.objective import LossOutput, Objective, TeacherLogprobs, pool_the_rest
from truetune.model.device import Device
from truetune.model.forward import EagerForward, Path, Predictor
from truetune.model.head import CHUNK_LOGITS
from truetune.model.loading import LoadedModel

# From a run of a pass's supervised tokens, their targets, and the size of the student's head.
Lessons = Callable[[slice, Tensor, int], TeacherLogprobs]


class Teacher(Protocol):
    @property
    def packs(self) -> bool:
        """Whether it can take several examples in a pass."""

    def lessons(self, examples: Sequence[Example]) -> Lessons: ...


@dataclass(frozen=True)
class LiveTeacher:
    loaded: LoadedModel
    path: Predictor
    temperature: float

    @property
    def packs(self) -> bool:
        return not isinstance(self.path, EagerForward)

    def lessons(self, examples: Sequence[Example]) -> Lessons:
        """One forward pass now. The head runs as each chunk is asked for."""
        self.loaded.reshard()  # FSDP2 waits for the backward half of the pass before, which never comes
        logits_of = self.path.predict(examples)

        def lesson(rows: slice, targets: Tensor, vocabulary: int) -> TeacherLogprobs:
            logits = logits_of(rows)
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            soft = logits[:, :vocabulary] / self.temperature
            return TeacherLogprobs(soft.log_softmax(-1), None, losses, soft.shape[-1])

        return lesson


@dataclass(frozen=True)
class CachedTeacher:
    format: TopKFormat
    device: Device
    packs = True

    def lessons(self, examples: Sequence[Example]) -> Lessons:
        records = np.concatenate([self.format.unpack(example) for example in examples])

        def lesson(rows: slice, targets: Tensor, vocabulary: int) -> TeacherLogprobs:
            def field(name: str, dtype: type) -> Tensor:
                return torch.from_numpy(records[name][rows].astype(dtype)).to(self.device.torch_device)

            stored = torch.cat([field("log_probs", np.float32), field("log_rest", np.float32)[:, None]], -1)
            # Rounded to 16 bits, they no longer add up to one.
            return TeacherLogprobs(
                stored.log_softmax(-1), field("ids", np.int64), field("loss", np.float32), self.format.vocabulary
            )

        return lesson


class Taught:
    """A student's path whose objective is handed the teacher's lesson for each chunk of logits."""

    def __init__(self, path: Path, teacher: Teacher) -> None:
        self.name = path.name
        self._path, self._teacher = path, teacher

    def passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Each is one pass of both models, which keeps sharded workers in step."""
        return self._path.passes(examples) if self._teacher.packs else ([example] for example in examples)

    def run(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        return LossOutput.join([self._pass(some, objective, loss_weight) for some in self.passes(examples)])

    def _pass(self, examples: Sequence[Example], objective: Objective, loss_weight: float | None) -> LossOutput:
        lessons, done = self._teacher.lessons(examples), 0

        def taught(logits: Tensor, targets: Tensor, _: TeacherLogprobs | None = None) -> tuple[LossOutput, Tensor]:
            nonlocal done
            done += len(targets)  # a path scores its tokens in order
            return objective(logits, targets, lessons(slice(done - len(targets), done), targets, logits.shape[-1]))

        return self._path.run(examples, taught, loss_weight)


def write_lessons(teacher: LiveTeacher, examples: Sequence[Example], format: TopKFormat) -> bytes:
    """What `CachedTeacher` reads, for each example in turn."""
    place, packed = teacher.loaded.model.device, list[bytes]()
    size = max(1, CHUNK_LOGITS[place.type] // format.vocabulary)
    for some in teacher.path.passes(examples):
        targets = np.concatenate([example.targets for example in some])
        lessons, records = teacher.lessons(some), np.empty(len(targets), format.record)
        for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
            lesson = lessons(rows, torch.tensor(targets[rows], dtype=torch.int64, device=place), format.vocabulary)
            top, ids = lesson.log_probs.topk(format.top_k)
            rest, *_ = pool_the_rest(lesson.log_probs, ids)
            fields = {"ids": ids, "log_probs": top.half(), "log_rest": rest, "loss": lesson.losses}
            for name, values in fields.items():
                records[name][rows] = values.cpu().numpy()
        ends = np.cumsum([len(example.targets) for example in some])
        packed += map(format.pack, some, np.split(records, ends[:-1]))
    return b"".join(packed)
