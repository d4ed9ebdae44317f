"""Finds the judge that a job or a command names."""

from truetune.errors import InputError
from truetune.evaluation.scoring.judge.local import LocalJudge
from truetune.evaluation.scoring.judge.scorer import JudgeScorer
from truetune.export.merge.adapters import CONFIG
from truetune.job.schema import Job, Judge
from truetune.preflight.memo import Memo
from truetune.runs.record import finished_record
from truetune.runs.sweeps import run_named
from truetune.storage.location import locate


def with_its_folder(judge: Judge) -> Judge:
    """Returns a judge's settings, with `model` changed to the run's model folder if it names a run.

    Raises if it names an adapter, or a run that has only an adapter.
    """
    if judge.url:
        return judge
    path = locate(judge.model)
    if (run := run_named(path)).record.is_file():
        path = run.model if "model" in finished_record(run).outputs else run.adapter
        judge = judge.model_copy(update={"model": str(path)})
    if (path / CONFIG).is_file():
        raise InputError(
            f"scoring.judge.model: {path} is an adapter, and a judge is a whole model. "
            "Make one with `truetune merge`, and name that."
        )
    return judge


def find_judge(job: Job, memo: Memo) -> tuple[Job, JudgeScorer | None]:
    """Returns the job, and the scorer for its judge, or None for the scorer if the job uses no judge.

    If the judge is a model on the hub, the returned job has its commit in `scoring.judge.revision`.
    """
    if not (job.scoring.judge and job.uses_judge):
        return job, None
    judge = memo.get("judge", JudgeScorer.of, with_its_folder(job.scoring.judge))
    if isinstance(judge.source, LocalJudge):
        job = job.with_values("scoring", judge=job.scoring.judge.model_copy(update={"revision": judge.source.revision}))
    return job, judge
