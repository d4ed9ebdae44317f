"""Trains a finished run's job again, in a scratch folder, and compares the weights."""

from truetune import __version__
from truetune.errors import InputError
from truetune.evaluation.journal import NotStored
from truetune.evaluation.scoring.judge.scorer import ReplayedJudge
from truetune.job.schema import JUDGE
from truetune.launch.run import make_model
from truetune.preflight.inputs import check_inputs
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.departures import refuse_departed
from truetune.runs.environment import changes, library_versions
from truetune.runs.failure import translate_errors
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.identity import JUDGE_PINS
from truetune.runs.record import RunRecord, finished_record, read_record, write_record
from truetune.runs.verification import Finding, recorded_job
from truetune.session.display import Display
from truetune.storage.location import copy_tree


def replay(folder: RunFolder, after_step: int, workers: int | None, display: Display) -> Finding:
    """Trains the run again from the checkpoint of `after_step`, and returns a finding with the files that differ.

    Step 0 is the start of the run. The replay is not logged to MLflow.
    """
    record = finished_record(folder)
    scratch = RunFolder(folder.scratch("replay"))
    refuse_departed(folder, record, "Run that program again with another output, or leave out --replay.")
    checkpoints = Checkpoints(folder, record.run_id)
    if after_step and after_step not in checkpoints.steps():
        choices = ", ".join(map(str, [0, *checkpoints.steps()]))
        raise InputError(f"--from: {folder.path} has no checkpoint of step {after_step}. Choose from {choices}.")
    job = recorded_job(record, folder).with_values("cluster", workers=workers)
    job = job.model_copy(update={"output": str(scratch.path)})
    subject = f"from step {after_step}" if after_step else "from the start"
    with folder.lock(), translate_errors(folder):
        scratch.path.remove_tree()
        try:
            # The workers then take the recorded kernels, and all that came from outside.
            write_record(scratch, record, outputs={}, replays=folder.rollouts.exists() or None)
            copy_tree(folder.rollouts, scratch.rollouts)
            # Under train.keep: best, the run may end by going back to an earlier checkpoint, so those are copied too.
            for step in checkpoints.steps():
                if step == after_step or (step < after_step and job.train.keep == "best"):
                    copy_tree(checkpoints.path(step), Checkpoints(scratch, checkpoints.run_id).path(step))
            make_model(check_inputs(job, folder.record, judge=_stored_judge(folder, record)), display)
            replayed = read_record(scratch).outputs
        except NotStored as error:
            return Finding("replay", subject, [str(error)])
        finally:
            scratch.path.remove_tree()
    compared = dict(record.outputs)
    if job.lora and record.versions["truetune"] != __version__:
        compared.pop("model", None)  # only the adapter was trained, and another release may round the merge differently
    faults = [
        f"{part}/{name} differs"
        for part, files in compared.items()
        for name, sha256 in files.items()
        if name.endswith(".safetensors") and replayed[part].get(name) != sha256
    ]
    if faults and not job.train.exact:
        faults.append("train.exact is false")
    if faults:
        faults += [f"in the middle of the run, {change}" for change in record.changes]
        faults += changes({"versions": record.versions}, {"versions": library_versions()})
    return Finding("replay", subject, faults)


def _stored_judge(folder: RunFolder, record: RunRecord) -> ReplayedJudge | None:
    """Returns the run's stored scores as a judge, so that a replay needs neither its server nor its model."""
    if not record.job.uses_judge:
        return None
    if pins := [record.identity[key] for key in JUDGE_PINS if key in record.identity]:
        return ReplayedJudge(pins[0], folder.scores, makes_the_model=True)
    last = max((path.name for path in folder.answers.glob("step-*.json")), default=None)
    pin = read_json(folder.answers / last)["eval"]["metrics"].get(JUDGE, "") if last else ""
    return ReplayedJudge(pin, folder.scores, makes_the_model=False)
