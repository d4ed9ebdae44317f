"""Finds how far a job can follow another run's checkpoints instead of training, and why no further.

The new run must come out as a fresh one would, its history too. So it may skip a validation only if the other run made
the same one, and otherwise it has to stop at a checkpoint of that step to make its own.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from truetune.errors import counted, quote
from truetune.preflight.lasting_steps import lasting_steps
from truetune.preflight.planning import PlannedRun
from truetune.preflight.run_keys import RunKeys, setup_settings
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.logged_steps import LoggedStep, logged_steps
from truetune.runs.record import RunRecord, read_record
from truetune.runs.results.summary import Metrics
from truetune.train.schedule import Schedule
from truetune.train.selection import Criterion, is_validated
from truetune.train.step_keys import NO_STEPS, next_steps_key

Progress = dict[str, Any]  # a checkpoint's `TrainState`, as it is stored


@dataclass(frozen=True)
class Hop:
    """A checkpoint of the other run that the workers load, and save as their own."""

    step: int
    ends_epoch: bool  # in the new run


@dataclass(frozen=True)
class Reuse:
    """What a run takes from another, if the workers find that their environment is the other's."""

    source: Checkpoints
    why_no_more: str  # a clause
    hops: Sequence[Hop] = ()
    setup_key: str = ""  # that those checkpoints have
    history: Sequence[Metrics] = ()  # those of its validations and epochs that are the new run's too
    takes_scores: bool = False  # whether the judge's stored scores come along

    @property
    def steps(self) -> int:
        return self.hops[-1].step if self.hops else 0

    @property
    def message(self) -> str:
        path = self.source.folder.path
        if self.hops:
            return f"Reusing {counted(self.steps, 'step')} of {path}, and no more, since {self.why_no_more}."
        return f"Training from the start: no step of {path} can be reused, since {self.why_no_more}."


def find_reuse(planned: PlannedRun, keys: RunKeys, last_step: int | None = None) -> Reuse | None:
    """Returns the best reuse of one of the runs that the command names, or None if it names none.

    `last_step` is where a sweep will pause the run.
    """
    until = last_step or planned.data.training.total_steps
    found = [_Search(planned, keys, read_record(source), source).run(until) for source in planned.inputs.sources]
    return max(found, key=lambda each: each.steps, default=None)


@dataclass
class _Search:
    """Compares a job with one other run."""

    planned: PlannedRun
    keys: RunKeys
    record: RunRecord
    folder: RunFolder
    shared: dict[int, Progress] = field(default_factory=dict)  # its checkpoints whose steps are all the job's too
    validated: list[int] = field(default_factory=list)  # the steps after which the job validates, as far as it is alike

    def run(self, until: int) -> Reuse:
        job, plan = self.planned.job, self.planned.data.training
        checkpoints = Checkpoints(self.folder, self.record.run_id)
        stored = {step: progress for step in checkpoints.steps() if (progress := keyed_progress(checkpoints, step))}
        if obstacle := self._obstacle(stored):
            return Reuse(checkpoints, obstacle)
        alike, why = self._follow(stored, until)
        if max(self.shared, default=0) < alike:
            why += f", and it has no {'later ' if self.shared else ''}checkpoint up to step {alike}"
        while self.shared:
            last, known = max(self.shared), self._known_validations()
            steps = self._stops_on_the_way(last, known)
            if isinstance(steps, str):
                why = steps
                del self.shared[last]
            elif damaged := [step for step in steps if checkpoints.damage(step)]:
                why = f"its checkpoint of step {damaged[0]} is damaged"
                del self.shared[damaged[0]]
            else:
                progress = self.shared[last]
                epochs = [point for point in progress["history"] if "train_loss" in point and point["step"] < last]
                history = sorted([*known.values(), *epochs], key=lambda point: point["step"])
                hops = [Hop(step, plan.ends_epoch(step)) for step in steps]
                takes_scores = job.uses_judge and not self._judge_may_quote_forgotten_rows
                return Reuse(checkpoints, why, hops, progress["setup_key"], history, takes_scores)
        return Reuse(checkpoints, why)

    def _obstacle(self, stored: dict[int, Progress]) -> str | None:
        """Returns why the two runs can have no step in common, whatever their rows and rates."""
        job, record = self.planned.job, self.record
        if not self.keys.setup:
            return "with train.exact: false, a job names no bytes"
        then, now = setup_settings(record.identity, record.job), setup_settings(self.planned.inputs.identity, job)
        if changed := [key for key in sorted(then.keys() | now.keys()) if then.get(key) != now.get(key)]:
            then, now = record.identity | record.job.identity(), self.planned.inputs.identity | job.identity()
            return "; ".join(f"{key} was {quote(then.get(key))} and is now {quote(now.get(key))}" for key in changed)
        if not stored:
            return (
                "it has no checkpoint with a key. It may be pruned, or from an earlier release, or its environment "
                "or a Session's caller may have changed its course"
            )
        rollouts = job.method.rollouts
        if self._judge_may_quote_forgotten_rows and rollouts and "judge" in rollouts.rewards:
            return "its steps need its judge's stored scores, whose reasons may quote a forgotten row"
        return None

    @property
    def _judge_may_quote_forgotten_rows(self) -> bool:
        """Whether there are both a judge and placeholders. A stored score doesn't say which row it is of."""
        indexes = self.planned.data.indexes.values()
        return self.planned.job.uses_judge and any((index.id_hashes == b"").any() for index in indexes)

    def _follow(self, stored: dict[int, Progress], until: int) -> tuple[int, str]:
        """Goes through the job's steps while the other run's are the same. Returns the last such step, and why."""
        train, plan = self.planned.job.train, self.planned.data.training
        schedule, logged = Schedule(train, plan.total_steps, plan.epoch_steps), logged_steps(self.folder)
        key, their_last = NO_STEPS, max([*logged, *stored])
        for batch in plan.batches(1, min(until, their_last)):
            number, rate = batch.number, schedule.rate(batch.number)
            key = next_steps_key(key, batch.content, rate)
            theirs = logged.get(number)
            if (len(batch.positions) or theirs) and not (theirs and theirs.key == key):
                return number - 1, self._difference(number, rate, theirs)
            if is_validated(train, number, batch.ends_epoch):
                self.validated.append(number)
            if number in stored and stored[number]["steps_key"] == key:
                self.shared[number] = stored[number]
        if until > their_last:
            return their_last, f"that run ends at step {their_last}"
        return until, f"this run {'ends' if until == plan.total_steps else 'pauses'} at step {until}"

    def _difference(self, step: int, rate: float, theirs: LoggedStep | None) -> str:
        """Returns a clause on the first step that the two runs don't share."""
        if not theirs:
            return f"its log lacks step {step}"
        if not theirs.key:
            return f"a Session's caller changed its step {step}"
        if theirs.rate == rate:
            return f"step {step} has other rows"
        words = f"the learning rate of step {step} was {theirs.rate:.6g} and is now {rate:.6g}"
        is_longer = self.planned.data.training.total_steps != self.record.used.get("total_steps")
        if is_longer and self.planned.job.train.lr_scheduler != "wsd":
            words += " (under train.lr_scheduler: wsd, runs of any length begin alike)"
        return words

    def _known_validations(self) -> dict[int, Metrics]:
        """Returns the job's validations that the other run has made just so, by their steps."""
        alike = [step for step, progress in self.shared.items() if progress["validation_key"] == self.keys.validation]
        if not alike or self._judge_may_quote_forgotten_rows:
            return {}
        wanted = {0, *self.validated}
        history = self.shared[max(alike)]["history"]
        return {point["step"]: point for point in history if "val_loss" in point and point["step"] in wanted}

    def _stops_on_the_way(self, last: int, known: dict[int, Metrics]) -> list[int] | str:
        """Returns the checkpoints that the run must load on its way to step `last`, or why it can't get there."""
        job = self.planned.job
        earlier = [step for step in self.validated if step < last]
        to_validate = [step for step in earlier if step not in known]
        if to_validate and job.train.selects:  # any of them may turn out to be the best, or to end the run
            to_validate = earlier
        if missing := [step for step in to_validate if step not in self.shared]:
            return f"this job needs another validation at step {missing[0]}, of which it has no checkpoint"
        lasting = lasting_steps(job, self.planned.data.training, self.planned.info.sizes.trainable)
        steps = {last, *to_validate, *lasting.intersection(self.shared)}
        if to_validate or not job.train.selects:
            return sorted(steps)

        criterion = Criterion.of(job)

        def history_at(step: int) -> list[Metrics]:
            return [point for number, point in known.items() if number <= step]

        if ends := [step for step in earlier if criterion.is_out_of_patience(history_at(step), job.train.patience)]:
            return f"train.patience ends this job at step {ends[0]}"
        if job.train.keep == "last":
            return sorted(steps)
        # The run can't end from a checkpoint without that of the best step up to there.
        bests = {step: criterion.best_step(history_at(step)) or step for step in steps}
        if bests[last] not in self.shared:
            return f"this job may keep step {bests[last]}, of which it has no checkpoint"
        return sorted({each for step, best in bests.items() if best in self.shared for each in (step, best)})


def keyed_progress(checkpoints: Checkpoints, step: int) -> Progress | None:
    """Returns a checkpoint's state, or None if it has no key or can't be read. Its hashes aren't checked yet."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        progress = json.loads((checkpoints.path(step) / "state.json").read_bytes())["progress"]
        if progress["setup_key"] and progress["steps_key"]:
            return dict(progress)
    return None
