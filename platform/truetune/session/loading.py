"""Gives a worker its trainer: takes its device, brings the models to its node, and records what it computes with."""

from dataclasses import replace
from typing import Any

from truetune.distributed.group import Group
from truetune.evaluation.journal import Journal
from truetune.evaluation.scoring.pool import Pool
from truetune.evaluation.task import Task
from truetune.model.device import Device
from truetune.runs.environment import changes, environment_of
from truetune.runs.event_log import EventLog
from truetune.runs.record import RunRecord, write_record
from truetune.session.config import SessionConfig
from truetune.session.host import Host
from truetune.session.node_model import model_on_this_node
from truetune.train.config import TrainerConfig


def with_models_here(config: TrainerConfig, record: RunRecord, host: Host, group: Group) -> TrainerConfig:
    """Returns the config with this node's copies of the models, which are fetched if need be and checked."""
    # A model that is trained from scratch has a config of the job's own, so its pin doesn't name it.
    pins = {} if record.start else {section: each.pin for section, each in record.pins.models.items()}
    model = model_on_this_node(config.model, record, host.node, host.is_first_on_node, group)
    teacher = config.teacher
    if teacher and not config.top_k:
        teacher = model_on_this_node(teacher, record, host.node, host.is_first_on_node, group)
    return replace(config, pins=pins, model=model, teacher=teacher)


def with_scorers_here(config: SessionConfig, pool: Pool, device: Device, host: Host, journal: Journal) -> SessionConfig:
    """Has scorers and tools keep their results in the run's folder, and give up a slow call when it is asked to stop.

    They share the `pool` of processes, so that a local judge is loaded once, on this worker's GPU.
    """

    def here(task: Task) -> Task:
        # Scores that can't change the model are kept in answers/ alone.
        kept = journal if config.answers_make_the_model else Journal()
        task = task.placed(pool=pool, gpu=device.torch_device.index or 0, journal=kept)
        return task.working_for(config.folder.scores, host.should_stop)

    trainer = config.trainer
    if isinstance(trainer.task, Task):
        trainer = replace(trainer, task=here(trainer.task))
    return replace(config, tasks=replace(config.tasks, task=here(config.tasks.task)), trainer=trainer)


def record_environment(
    config: SessionConfig, record: RunRecord, device: dict[str, Any], resumes: bool, log: EventLog, group: Group
) -> None:
    """Records the environment of step 1. Warns of, and records, each way in which a worker or a resume differs."""
    now = environment_of(device)
    log.write("device", "init", rank=group.rank, workers=group.size, **now)
    everyone = group.gather([now])
    if not group.leads:
        return
    changed = changes(record.environment, now)
    unlike = sorted({f"between workers, {change}" for other in everyone for change in changes(now, other)})
    cached = sorted({f"in the teacher cache, {c}" for then in config.cache_environments for c in changes(then, now)})
    for found, consequence in (
        (changed, "The bytes may differ from those of an unbroken run"),
        (unlike, "The nodes aren't alike, so the bytes depend on which one gets a pack"),
        (cached, "The bytes may differ from those of a run with a new cache"),
    ):
        if found:
            log.warn(f"{consequence}: {'; '.join(found)}.")
    if resumes:
        all_changes = sorted({*record.changes, *changed, *unlike, *cached})
        write_record(config.folder, record, last_device=device, changes=all_changes)
    else:
        write_record(config.folder, record, **now, last_device=device, changes=unlike + cached)
