"""A job in this process, with no Ray, through the functions that `check` and the workers call."""

import json
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from truetune.data.shares import TokenTables, gather_share, read_steps
from truetune.data.tokenize.cache import TokenCache
from truetune.distributed.group import Group
from truetune.job.file import load_job
from truetune.model.device import choose_device
from truetune.preflight.checks import check_data, check_inputs, trainer_config
from truetune.preflight.defaults import settle_defaults
from truetune.runs.checkpoints.start_logprobs import Reference
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.outputs.files import merge_adapter
from truetune.runs.outputs.shipping import ship
from truetune.runs.record import read_record, write_record
from truetune.runs.results.row_losses import write_row_losses
from truetune.session.answering import task_metrics
from truetune.session.milestones import record_finish, record_start
from truetune.tracking.store import resolve_uri
from truetune.train import loop
from truetune.train.build import build_trainer, load_teacher
from truetune.train.state import Snapshot, TrainState, load_adapter
from truetune.train.trainer import Trainer

EAGER = {"path": "plain"}  # as `recorded`


@dataclass
class Engine:
    inputs: object
    data: object
    tables: dict
    config: object
    trainer: Trainer
    environment: dict
    state: TrainState = field(default_factory=TrainState)
    references: dict = field(default_factory=dict)

    def steps(self, first=1, name="train"):
        (plan, split), group = self.data.plans[name], self.trainer.group
        cache = self.data.caches.get(split)
        share = gather_share(plan.steps(first), self.tables[split], group.rank, group.size, cache and cache.read)
        return self.references[name].attached(read_steps(share)) if name in self.references else read_steps(share)

    def fill_references(self):
        for name, plan in {"train": "reference", "val": "val"}.items() if self.data.has_reference else ():
            reference = Reference(self.folder(), "id", name)
            reference.fill(self.trainer, self.data.plans[plan][0].total_steps, self.steps(name=plan))
            self.references[name] = reference
        return self

    def folder(self):
        """The run's folder once it is on record; until then, one that no other engine finds."""
        own = self.inputs.folder
        return own if own.record.exists() else RunFolder(own.path.with_name(f"scratch-{uuid.uuid4().hex}"))

    def examples(self):
        return list(self.tables["train"].examples(self.data.indexes["train"].examples.rows))

    def validation(self):
        return self.steps(name="val")

    def reports(self):
        folder = self.folder()
        scores = partial(task_metrics, self.data.tasks, self.trainer, folder)
        for report in loop.train(self.trainer, self.state, self.steps(self.state.step + 1), self.validation, scores):
            if report.losses and folder.record.exists():
                write_row_losses(folder, self.state.step, report.losses)
            yield report

    def save(self):
        """Writes a checkpoint into the run's folder, and returns the run's checkpoints."""
        checkpoints = Checkpoints(self.inputs.folder, read_record(self.inputs.folder).run_id)
        with checkpoints.new(self.state.step) as draft:
            Snapshot.of(self.trainer, self.state).write(draft)
        return checkpoints

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.trainer.model.trained.values()])

    def train(self, kind="training_step"):
        return [report.metrics for report in self.reports() if report.kind == kind]


def engine(job_path, *overrides, device=None, recorded=None):
    inputs = check_inputs(load_job(job_path, overrides), job_path)
    info, device = inputs.model_info(), device or choose_device(False, "fp32")[0]
    tokens = TokenCache.of(info.tokenizer, inputs.job.data.cache)
    tables = {split: list(tokens.tables(each.chunks)) for split, each in inputs.manifests.items()}
    data = check_data(inputs, info, tables)
    config = trainer_config(inputs, settle_defaults(inputs.job, info, data), data)
    tables = {split: TokenTables(each, map(len, each)) for split, each in tables.items()}
    if data.caches:
        teacher = load_teacher(replace(config, shard=False), device, print)[0]

        def compute(examples):
            return teacher.encode_top_k(examples, config.objective_settings.temperature, config.top_k), {"made": "here"}

        for split, cache in data.caches.items():
            for part in cache.parts:
                cache.fill(part, tables[split], compute)
    made = Engine(inputs, data, tables, config, *build_trainer(config, device, recorded or {}, print, Group.world()))
    if inputs.adapter:
        load_adapter(made.trainer, inputs.adapter.weights)
    return made.fill_references()


def begin(job_path, *overrides):
    """Writes the record of a run whose workers have begun, and returns its engine."""
    made = engine(job_path, *overrides)
    inputs, info = made.inputs, made.inputs.model_info()
    job = settle_defaults(inputs.job, info, made.data)
    job = job.with_values("mlflow", tracking_uri=resolve_uri(job.mlflow.tracking_uri))
    inputs.folder.path.mkdir(parents=True, exist_ok=True)
    record_start(inputs, job, info, made.data)
    write_record(inputs.folder, read_record(inputs.folder), device=made.environment, last_device=made.environment)
    return made


def begin_as_release_0_2(job_path):
    """Writes the record of a run that has begun, in format 1 and with no `rules`."""
    path = Path(begin(job_path).inputs.folder.record)
    record = json.loads(path.read_text())
    del record["prompting"]
    path.write_text(json.dumps(record | {"format_version": 1, "outputs": None}))


def finish(job_path, *overrides):
    """Makes a finished run folder as the driver and a worker do, but with no logs. Returns it, and its warnings."""
    made = begin(job_path, *overrides)
    inputs, info, job, folder = made.inputs, made.inputs.model_info(), made.inputs.job, made.inputs.folder
    made.train()
    checkpoints, as_saved = made.save(), partial(task_metrics, made.data.tasks, made.trainer)
    shipped = ship(made.trainer, made.config.model, made.state, checkpoints, made.validation, as_saved)
    if job.lora:
        merge_adapter(folder, inputs.base, read_record(folder).saved_dtype)
    return Path(folder.path), record_finish(folder, info, made.data, [*made.state.history, shipped])
