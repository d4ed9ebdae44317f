"""Scores each training example by how much it taught an answer, from gradients at a few of the run's checkpoints.

A step moves the weights along its examples' gradients, so an example has raised an answer's log-probability as far as
their two gradients agree (TracIn: Pruthi et al., 2020). What all examples have in common, such as the answers' form, is
first scaled down by the inverse of their gradients' second moment (TrackStar: Chang et al., 2024).

The examples' projected gradients are computed once, and kept in the run in parts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from truetune.data.examples import Example
from truetune.data.randomness import digest
from truetune.data.shares import TokenTables
from truetune.diagnosis.gradients import ADAPTER, WIDTH, GradientModel
from truetune.errors import InputError, refusing
from truetune.preflight.inputs import check_inputs
from truetune.preflight.planning import plan_run, tokenise_here
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import finished_record
from truetune.runs.results.summary import read_summary
from truetune.runs.verification import recorded_job
from truetune.session.config import SessionConfig
from truetune.storage.location import Location

FORMAT_VERSION = 1
PART = 64  # examples
CHECKPOINTS = (1 / 3, 2 / 3, 1)  # those nearest to these shares of the run are used
MOMENT_PARTS = 128  # the most that the second moment is estimated from
# Added to the second moment, as a multiple of its mean eigenvalue. With less, a cause that many rows share would be
# scaled down as if it were common to all.
DAMPING = 10.0
Work = tuple[int, list[Example]]  # a checkpoint's step, and a part's examples


@dataclass(frozen=True)
class GradientIndex:
    """The projected gradients of the examples that a run trained on, at some of its checkpoints."""

    model: GradientModel
    tables: TokenTables
    positions: np.ndarray  # of those examples in the token tables
    ids: list[str]
    steps: list[int]
    root: Location

    @staticmethod
    def of(folder: RunFolder) -> "GradientIndex":
        record, kept = finished_record(folder), read_summary(folder)["kept_step"]
        if record.job.method.rollouts:
            raise InputError(
                f"{folder.path}: it learnt from its own answers, and not from its rows' targets, so no row can be "
                "blamed by its gradient. Read the answers that it trained on, in MLflow's rollouts.json."
            )
        steps = _chosen_steps(Checkpoints(folder, record.run_id), kept, bool(record.job.lora))
        job = recorded_job(record, folder).model_copy(update={"output": str(folder.path)})
        inputs = check_inputs(job, folder.record, for_session=True)
        tables = {split: list(each) for split, each in tokenise_here(inputs).items()}
        planned = plan_run(inputs, tables)
        plan = planned.data.training.first_visits()
        used = np.unique(np.concatenate([batch.positions for batch in plan.batches(1, kept)]))
        positions = plan.examples.rows[used]
        names = [name for table in tables["train"] for name in table["id"].to_pylist()]
        name = digest(record.run_id, WIDTH, PART, plan.examples.content[used].tobytes())
        return GradientIndex(
            GradientModel(folder, SessionConfig.of(planned).trainer),
            TokenTables(tables["train"], map(len, tables["train"])),
            positions,
            [names[at] for at in positions],
            steps,
            folder.diagnosis / "gradients" / f"v{FORMAT_VERSION}-{name}",
        )

    def missing(self) -> list[tuple[int, int]]:
        """Returns the step and the number of each part that is still to be computed, or is damaged."""
        return [(step, part) for step in self.steps for part in self._parts if self._read(step, part) is None]

    def fill(
        self, missing: Sequence[tuple[int, int]], project: Callable[[Iterable[Work]], Iterable[np.ndarray]]
    ) -> Iterator[int]:
        """Has `project` compute the parts, and stores each as it comes. Yields how many are done."""
        work = (
            (step, list(self.tables.examples(self.positions[part * PART :][:PART].tolist()))) for step, part in missing
        )
        for done, ((step, part), gradients) in enumerate(zip(missing, project(work), strict=True), 1):
            norms = np.linalg.norm(gradients, axis=1)
            directions = (gradients / np.maximum(norms, 1e-30)[:, None]).astype(np.float16)
            with refusing(f"{self.root}: can't be written", "Make the run's folder writable.", OSError):
                self._path(step, part).write_atomically(save({"directions": directions, "norms": norms}), shared=True)
            yield done

    def scores(self, gradient_at: Callable[[int], np.ndarray]) -> np.ndarray:
        """Returns each example's influence on an answer, given a function from a step to that answer's gradient."""
        total = np.zeros(len(self.ids))
        for step in self.steps:
            moment = np.zeros((WIDTH, WIDTH), np.float32)
            for directions, _ in self._stored(step, self._parts[:: -(-len(self._parts) // MOMENT_PARTS)]):
                moment += directions.T @ directions
            moment /= max(np.trace(moment) / WIDTH, 1e-30)
            asked = gradient_at(step)
            asked = np.linalg.solve(
                moment + DAMPING * np.eye(WIDTH, dtype=np.float32), asked / max(np.linalg.norm(asked), 1e-30)
            )
            total += np.concatenate(
                [directions @ asked * np.sqrt(norms) for directions, norms in self._stored(step, self._parts)]
            )
        return total / len(self.steps)

    @property
    def _parts(self) -> range:
        return range(-(-len(self.ids) // PART))

    def _path(self, step: int, part: int) -> Location:
        return self.root / f"step-{step:06d}-part-{part:05d}.safetensors"

    def _read(self, step: int, part: int) -> tuple[np.ndarray, np.ndarray] | None:
        with suppress(OSError, SafetensorError, KeyError):
            stored = load(self._path(step, part).read_bytes())
            return stored["directions"].astype(np.float32), stored["norms"]
        return None

    def _stored(self, step: int, parts: Iterable[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in parts:
            if (stored := self._read(step, part)) is None:
                raise InputError(f"{self._path(step, part)}: was deleted meanwhile. Run the command again.")
            yield stored


def _chosen_steps(checkpoints: Checkpoints, kept: int, has_adapter: bool) -> list[int]:
    """Returns the steps of up to three evenly spaced checkpoints that are whole, or else ADAPTER."""
    steps = [step for step in checkpoints.steps() if step <= kept]
    while steps:
        chosen = sorted({steps[int(np.abs(np.subtract(steps, share * kept)).argmin())] for share in CHECKPOINTS})
        if not (damaged := [step for step in chosen if checkpoints.damage(step)]):
            return chosen
        steps = [step for step in steps if step not in damaged]
    if not has_adapter:
        raise InputError(f"{checkpoints.folder.path}: has no checkpoint left, which blame needs. Train the job again.")
    return [ADAPTER]
