"""The workers' answers during a run: to the sample prompts, and to the `eval` rows at each validation."""

from dataclasses import replace

from truetune.errors import first_line
from truetune.evaluation.task import mean_scores
from truetune.preflight.tasks import SAMPLE_TOKENS, RunTasks
from truetune.runs.event_log import EventLog
from truetune.runs.folder import RunFolder
from truetune.runs.results.answers import write_answers
from truetune.train.trainer import Trainer

SHOWN = 2000  # characters of a prompt's end, and of a target's start


def task_metrics(tasks: RunTasks, trainer: Trainer, folder: RunFolder | None = None, step: int = 0) -> dict[str, float]:
    """Returns the means of the `eval` metrics, and writes the answers into any `folder`. Every worker calls it."""
    if not tasks.questions:
        return {}
    rows = tasks.task.run(trainer.sampler, tasks.questions, trainer.group)
    if folder and trainer.group.leads:
        write_answers(folder, step, tasks.task, rows)
    return mean_scores(rows)


def log_samples(tasks: RunTasks, trainer: Trainer, log: EventLog, when: str) -> dict[str, float]:
    """Logs the sample answers. Returns the share that didn't stop, of those whose target left them ample room to."""
    if not tasks.samples:
        return {}
    room = tasks.room_to_stop if when == "after" else SAMPLE_TOKENS
    task, group, own = replace(tasks.task, max_new_tokens=room), trainer.group, {}
    try:
        own = task.answer(trainer.sampler, tasks.samples, group)
    except Exception as error:
        # No run is lost for the sake of its samples, unless others wait for this worker's shards.
        if trainer.model.placement.shard_group.size > 1:
            raise
        log.warn(f"The model gave no sample answers ({first_line(error)}).", "model")
    unstopped = []
    for index, tokens in sorted(group.gather(list(own.items()))):
        each = tasks.samples[index]
        if each.reference is not None and 3 * len(each.target) <= 2 * task.room(each.prompt):
            unstopped.append(tokens[-1] not in task.stops)
        if group.leads:
            target = task.tokenizer.decode(each.target[: SAMPLE_TOKENS if each.reference is None else None])
            texts = {"prompt": ("…" if len(each.asked) > SHOWN else "") + each.asked[-SHOWN:], "target": target[:SHOWN]}
            output = task.tokenizer.decode(tokens[:SAMPLE_TOKENS])
            log.write("model", "inference", when=when, id=each.id, **texts, output=output)
    is_telling = unstopped and not trainer.objective.sampling  # there a reference says nothing of an answer's length
    return {"samples_unstopped": sum(unstopped) / len(unstopped)} if is_telling else {}
