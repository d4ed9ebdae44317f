"""A finished run's saved model, for a command that measures and answers rows with it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from truetune.cli.answering import answered_groups
from truetune.data.rows import Row
from truetune.errors import InputError
from truetune.evaluation.evaluator import Answered, Candidate, scored_rows
from truetune.evaluation.scoring.scorers import Scorers
from truetune.evaluation.task import ScoredRow
from truetune.job.schema import Cluster, Scoring
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.candidates import check_rows, find_candidates
from truetune.runs.folder import RunFolder
from truetune.runs.record import finished_record
from truetune.runs.sweeps import run_named
from truetune.session.display import Display
from truetune.storage.location import locate

FOR_A_CLUSTER = 256  # the fewest rows that are worth starting its workers for
PROGRESS_LINES = 10


def finished_run(name: str) -> RunFolder:
    """Returns the run that a RUN argument names, which for a sweep is its winner. Raises unless it is finished."""
    folder = run_named(locate(name).absolute())
    finished_record(folder)
    return folder


def refuse_images(folder: RunFolder, command: str) -> None:
    if finished_record(folder).prompting.images:
        raise InputError(
            f"{folder.path}: it trained on images, and `{command}` tells rows apart by their text alone. "
            "`truetune report` shows the wrong answers and the rows with the highest loss, each with its images."
        )


class RunModel:
    """Loads the model only when it is first used. `resources` keeps any temporary copy of it."""

    def __init__(self, folder: RunFolder, display: Display, resources: ExitStack, metrics: Sequence[str] = ()) -> None:
        self._folder, self._display, self._resources, self._metrics = folder, display, resources, list(metrics)

    @cached_property
    def candidate(self) -> Candidate:
        scorers = Scorers.of(self._metrics, None, ("metrics", "answer"), Scoring())
        trusts = finished_record(self._folder).job.model.trust_remote_code
        return find_candidates([str(self._folder.path)], scorers, None, trusts, self._resources)[0]

    def losses(self, rows: Sequence[Row]) -> Iterator[tuple[float, int]]:
        """Yields each row's loss, summed over its supervised tokens, and their number."""
        _, answered = self._run(rows, answers=False)
        return ((each.loss, each.supervised) for each in answered)

    def answers(self, rows: Sequence[Row], max_new_tokens: int | None = None) -> list[ScoredRow]:
        """Returns the model's scored answer to each row, with the `loss` of any target."""
        if not rows:
            return []
        candidate, answered = self._run(rows, answers=True, max_new_tokens=max_new_tokens)
        return scored_rows(candidate.task, list(answered))

    def _run(
        self, rows: Sequence[Row], answers: bool, max_new_tokens: int | None = None
    ) -> tuple[Candidate, Iterator[Answered]]:
        named = (
            (f"the row {row.id}", replace(row, id=str(number))) for number, row in enumerate(rows)
        )  # ids may repeat
        candidate = check_rows(self.candidate, named, max_new_tokens, answers)
        return candidate, self._answered(candidate, rows)

    def _answered(self, candidate: Candidate, rows: Sequence[Row]) -> Iterator[Answered]:
        with ExitStack() as stack:
            if on_cluster := on_existing_cluster() and len(rows) >= FOR_A_CLUSTER:
                stack.enter_context(ray_cluster(Cluster(), lambda: None))
            done = 0
            for group in answered_groups(candidate, rows, len(rows), on_cluster, None, self._display):
                yield from group
                shown, done = done * PROGRESS_LINES // len(rows), done + len(group)
                if len(rows) >= FOR_A_CLUSTER and shown < done * PROGRESS_LINES // len(rows) < PROGRESS_LINES:
                    self._display.say(f"{done:,} of {len(rows):,} rows")
