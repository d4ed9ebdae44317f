"""A job on the engine alone, in this process, with no Ray."""

from dataclasses import dataclass, field

import torch

from truetune.data.packs import examples_at, gather, read_steps
from truetune.data.tokenize.cache import TokenCache
from truetune.job.file import load_job
from truetune.losses.objective import cross_entropy
from truetune.losses.teacher import write_lessons
from truetune.model.device import choose_device
from truetune.model.loading import load_model
from truetune.preflight.checks import check_inputs, examine
from truetune.preflight.model_info import read_model_info
from truetune.train import loop
from truetune.train.build import Assembly
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer


@dataclass
class Engine:
    inputs: object
    data: object
    tables: dict
    trainer: Trainer
    paths: dict
    progress: TrainState = field(default_factory=TrainState)
    share: tuple = (0, 1)  # rank, workers

    def steps(self, first=1):
        return self._deliver(self.data.training.steps(first), "train")

    def validation(self):
        return self._deliver(self.data.validation.steps(), "val" if "val" in self.tables else "train")

    def _deliver(self, steps, split):
        cache = self.data.caches.get(split)
        return read_steps(gather(steps, self.tables[split], *self.share, cache and cache.read))

    def reports(self):
        steps = self.steps(self.progress.step + 1)
        return loop.train(self.trainer, self.progress, steps, self.validation, self.inputs.job.train.eval_every)

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.trainer.loaded.trained.values()])

    def train(self, kind="training_step"):
        return [report.metrics for report in self.reports() if report.kind == kind]


def engine(job_path, *overrides, device=None, path=None, load=None):
    """`path` builds the path from the model and the device, in place of the proof."""
    inputs = check_inputs(load_job(job_path, overrides), job_path)
    job = inputs.job
    info = read_model_info(job, inputs.base, inputs.teacher)
    cache = TokenCache.of(info.tokenizer, job.data.cache)
    tables = {split: list(cache.tables(each.chunks)) for split, each in inputs.manifests.items()}
    data = examine(inputs, info, tables)
    device = device or choose_device(False, "fp32")[0]
    assembly = Assembly(job, device, data.longest, {}, print)
    if path:
        loaded = (load or load_model)(inputs.base, job.lora, job.train.seed, device)
        trainer = Trainer(loaded, path(loaded.model, device), cross_entropy, device, job.train, data.training)
        return Engine(inputs, data, tables, trainer, {})
    for split, cache in data.caches.items():
        teacher = assembly.teacher(inputs.teacher, shard=False)
        for part in cache.parts:
            examples = list(examples_at(cache.rows_of(part), tables[split]))
            cache.write_part(part, write_lessons(teacher, examples, cache.format), {"made": "here"})
    teacher = data.caches["train"].format if data.caches else inputs.teacher
    return Engine(inputs, data, tables, *assembly.trainer(data.training, inputs.base, teacher))
