"""The workers' answers during a run: to the sample prompts, and to the `eval` rows at each validation."""

from dataclasses import replace

from truetune.errors import first_line
from truetune.evaluation.task import mean_scores
from truetune.preflight.tasks import SAMPLE_TOKENS, RunTasks
from truetune.runs.event_log import EventLog
from truetune.runs.folder import RunFolder
from truetune.runs.results.answers import write_answers
from truetune.train.trainer import Trainer

SHOWN = 2000  # the log keeps this many characters of a prompt's end, and of a target's start


def task_metrics(tasks: RunTasks, trainer: Trainer, folder: RunFolder | None = None, step: int = 0) -> dict[str, float]:
    """Has the model answer the `eval` rows, and returns each metric's mean. Every worker calls it.

    If `folder` is given, the first worker also writes the answers there, as those of `step`.
    """
    if not tasks.questions:
        return {}
    rows = tasks.task.run(trainer.sampler, tasks.questions, trainer.group)
    if folder and trainer.group.leads:
        write_answers(folder, step, tasks.task, rows)
    return mean_scores(rows)


def log_samples(tasks: RunTasks, trainer: Trainer, log: EventLog, when: str) -> dict[str, float]:
    """Has the model answer the sample prompts, and logs the answers. `when` is "before" or "after" training.

    Returns the metric `samples_unstopped`: the share of answers that were cut off before a stop token. It counts only
    prompts whose target takes at most two thirds of the tokens allowed, and is left out if there are none.
    """
    if not tasks.samples:
        return {}
    room = tasks.room_to_stop if when == "after" else SAMPLE_TOKENS
    task = replace(tasks.task, max_new_tokens=tasks.task.max_new_tokens if tasks.task.world else room)
    group = trainer.group
    own = {}
    try:
        own = task.answer(trainer.sampler, tasks.samples, group)
    except Exception as error:
        # Failing to sample must not end the run. But with sharding it has to, or other workers would wait for this one.
        if trainer.model.placement.shard_group.size > 1:
            raise
        log.warn(f"The model gave no sample answers ({first_line(error)}).", "model")
    unstopped = []
    for index, answer in sorted(group.gather(list(own.items())), key=lambda pair: pair[0]):
        each = tasks.samples[index]
        if each.reference is not None and 3 * len(each.target) <= 2 * task.room(each.prompt):
            unstopped.append(not task.has_stopped(answer))
        if group.leads:
            target = task.tokenizer.decode(each.target[:SAMPLE_TOKENS] if each.reference is None else each.target)
            prompt = f"…{each.asked[-SHOWN:]}" if len(each.asked) > SHOWN else each.asked
            output = task.tokenizer.decode(answer.tokens[: None if task.world else SAMPLE_TOKENS])
            if task.tokenizer.head:
                target, output = each.reference or "", task.written(answer)
            log.write("model", "inference", when=when, id=each.id, prompt=prompt, target=target[:SHOWN], output=output)
    if (
        not unstopped or task.tokenizer.head or trainer.objective.sampling
    ):  # on policy, a reference says nothing of an answer's length
        return {}
    return {"samples_unstopped": sum(unstopped) / len(unstopped)}
