"""A job on the engine alone, in this process, with no Ray."""

from dataclasses import dataclass, field

import torch

from truetune.data.packs import gather, read_steps
from truetune.data.tokens import tokenise_all
from truetune.engine import loop
from truetune.engine.device import choose_device
from truetune.engine.learner import Learner
from truetune.engine.model import load_network
from truetune.engine.objective import cross_entropy
from truetune.engine.proof import choose_path
from truetune.engine.state import Progress
from truetune.job.file import load_job
from truetune.runs.checks import check_inputs, examine
from truetune.runs.outline import outline_model


@dataclass
class Engine:
    inputs: object
    data: object
    tables: dict
    learner: Learner
    progress: Progress = field(default_factory=Progress)
    share: tuple = (0, 1)  # rank, workers

    def steps(self, first=1):
        return read_steps(gather(self.data.training.steps(first), self.tables["train"], *self.share))

    def validation(self):
        tables = self.tables.get("val", self.tables["train"])
        return read_steps(gather(self.data.validation.steps(), tables, *self.share))

    def reports(self):
        steps = self.steps(self.progress.step + 1)
        return loop.train(self.learner, self.progress, steps, self.validation, self.inputs.job.train.eval_every)

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.learner.network.trained.values()])

    def train(self, kind="training_step"):
        return [report.metrics for report in self.reports() if report.kind == kind]


def engine(job_path, *overrides, device=None, path=None, load=None):
    """`path` builds the path from the model and the device, in place of the proof."""
    inputs = check_inputs(load_job(job_path, overrides), job_path)
    job = inputs.job
    outline = outline_model(job, inputs.base)
    tables = {split: list(tokenise_all(manifest, outline.encoder)) for split, manifest in inputs.manifests.items()}
    data = examine(inputs, outline, tables)
    device = device or choose_device(False, "fp32")[0]
    network = (load or load_network)(inputs.base, job.lora, job.train.seed, device)
    chosen = path(network.model, device) if path else choose_path(network, device, data.longest)[0]
    return Engine(inputs, data, tables, Learner(network, chosen, cross_entropy, device, job.train, data.training))
