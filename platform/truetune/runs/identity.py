"""Whether a job is the one that a run began with. A key that the job leaves out has the value that the run recorded."""

import shlex
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from truetune.errors import InputError, quote
from truetune.job.schema import JUDGE, Job, Scoring, flatten
from truetune.job.section import NOT_INHERITED, Section
from truetune.runs.folder import RunFolder
from truetune.runs.record import CorrectedScorer, RunRecord

JUDGE_PINS = f"grpo.rewards.{JUDGE}", f"eval.metrics.{JUDGE}"  # the keys of an identity that hold a judge's hash


def as_recorded(job: Job, recorded: Job) -> Job:
    """Returns the job with the run's recorded value for each key that it leaves out and that affects the model.

    A whole section that it leaves out, such as `lora`, stays out: that chooses another method.
    """
    values = _filled(job, recorded)
    if recorded.train.selects:  # then the validations make the model too
        values["train"].setdefault("eval_every", recorded.train.eval_every)
        if job.eval and recorded.eval:
            values["eval"] = _filled(job.eval, recorded.eval)
        values.setdefault("eval", recorded.eval)
    if recorded.answers_make_the_model:
        values["sampler"] = _filled(job.sampler, recorded.sampler)
        values["sampler"].setdefault("url", recorded.sampler.url)
    values["scoring"] = _with_recorded_judge(job.scoring, recorded.scoring)
    try:
        return Job.model_validate(values)
    except ValidationError:  # what it does say contradicts the record, so it will be refused as another job
        return job


def _with_recorded_judge(scoring: Scoring, recorded: Scoring) -> Scoring:
    """Fills in the run's judge if the job has none. If both name the same model, fills in where it was found."""
    judge, then = scoring.judge, recorded.judge
    if then and "judge" not in scoring.model_fields_set:
        return scoring.model_copy(update={"judge": then})
    if then and judge and judge.model == then.model:
        return scoring.model_copy(update={"judge": judge.with_defaults(url=then.url, revision=then.revision)})
    return scoring


def _filled(section: Section, recorded: Section) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        ours, theirs = getattr(section, name), getattr(recorded, name)
        may_change = NOT_INHERITED in field.metadata
        if isinstance(ours, Section) and isinstance(theirs, Section) and not may_change:
            values[name] = _filled(ours, theirs)
        elif isinstance(ours, list) and _are_sections(ours) and _are_sections(theirs) and len(ours) == len(theirs):
            values[name] = list(map(_filled, ours, theirs))
        elif name in section.model_fields_set and not (ours is None and name == "packs_per_step"):
            values[name] = ours
        elif not (may_change or isinstance(section, Job) or name in ("sha256", "revision")):
            values[name] = theirs
    return values


def _are_sections(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(each, Section) for each in values)


def inherited_keys(given: Job, record: RunRecord) -> Iterator[str]:
    """Yields `key=value` for each left-out key at which a new run of the job would differ from the recorded one."""
    own, identity = flatten(given.model_dump()), given.identity()
    for key, value in flatten(as_recorded(given, record.job).model_dump()).items():
        began_alike = key in identity and identity[key] == record.identity.get(key)  # the run then chose the value
        if value != own.get(key) and not began_alike and key != "train.packs_per_step":
            yield f"{key}={quote(value)}"


def with_corrections(record: RunRecord, now: dict[str, Any]) -> RunRecord:
    """Returns the record with a new pin for any scorer that failed and has since been edited. `now` has the pins."""
    metrics = record.job.eval.metrics if record.job.eval else []
    functions = {name: record.pins.scorers.get(name) for name in metrics}
    of_metrics = {f"eval.metrics.{name.rpartition(':')[2]}": pin.sha256 for name, pin in functions.items() if pin}
    corrected = [
        CorrectedScorer(key=key, failed=pin, corrected=now[key])
        for key, pin in (of_metrics | record.identity).items()
        if key.startswith(("grpo.rewards.", "eval.metrics."))
        and pin is not None
        and pin == record.failed_scorer
        and now.get(key, pin) != pin
    ]
    changes = {
        "identity": record.identity | {each.key: each.corrected for each in corrected if each.key in record.identity},
        "corrected_scorers": [*record.corrected_scorers, *corrected],
        "changes": [*record.changes, *(f"{each.key} failed, and was corrected" for each in corrected)],
        "failed_scorer": None,
    }
    return record.model_copy(update=changes)


def refuse_another_job(folder: RunFolder, record: RunRecord, now: dict[str, Any]) -> None:
    """Raises unless the identity `now` is that of the recorded run."""
    then = record.identity | record.job.identity()
    changes = [
        "scoring.judge has another rubric or model"
        if key in JUDGE_PINS and record.job.uses_judge and key in then and key in now
        else f"{key} was {quote(then.get(key), 70)} and is now {quote(now.get(key), 70)}"
        for key in sorted(then.keys() | now.keys())
        if now.get(key) != then.get(key)
    ]
    if not changes:
        return
    message = (
        f"{folder.path}: holds a run of another job: {'; '.join(dict.fromkeys(changes))}. "
        "Undo the change to carry on with that run, or set another output."
    )
    output = f"output={folder.path.parent / f'{folder.path.name}-next'}"
    reusing = shlex.join(["--from", str(folder.path), output])
    message += f" To reuse the steps that the two jobs have in common, run the same command with: {reusing}"
    if "adapter" in record.outputs:
        more = shlex.join([f"model.adapter={folder.path}", output])
        message += f" (or, to go on from its result with a new optimizer, with: {more})"
    raise InputError(message)
