"""A job's models, paths and objective, put together into a learner at step 0."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from truetune.data.plan import Plan
from truetune.data.teacher_cache import TopKFormat
from truetune.job.base_model import ModelFiles
from truetune.job.schema import Job
from truetune.losses.objective import Distillation, Objective, cross_entropy
from truetune.losses.teacher import CachedTeacher, LiveTeacher, Taught
from truetune.model.device import Device
from truetune.model.forward import EagerForward, Path, Predictor
from truetune.model.loading import LoadedModel, load_frozen, load_model
from truetune.model.parity import choose_forward
from truetune.train.trainer import Trainer


@dataclass(frozen=True)
class Assembly:
    job: Job
    device: Device
    longest: int  # the longest example's length
    recorded: Mapping[str, Any]  # the conditions that the run began with
    warn: Callable[[str], None]

    def trainer(
        self, plan: Plan, base: ModelFiles, teacher: ModelFiles | TopKFormat | None
    ) -> tuple[Trainer, dict[str, str]]:
        """Also names the paths that it takes. Every worker calls it."""
        job, load = self.job, load_model
        if job.cluster.shard:
            from truetune.model.sharded_loading import load_sharded as load  # FSDP2 takes a second to import

        loaded = load(base, job.lora, job.train.seed, self.device)
        path: Path = self._path(loaded, "path", "This model")
        paths = {"path": path.name}
        if isinstance(teacher, TopKFormat):
            path = Taught(path, CachedTeacher(teacher, self.device))
        elif teacher:
            live = self.teacher(teacher, job.cluster.shard)
            path, paths["teacher_path"] = Taught(path, live), live.path.name
        objective: Objective = (
            Distillation(job.distill.temperature, job.distill.alpha) if job.distill else cross_entropy
        )
        return Trainer(loaded, path, objective, self.device, job.train, plan), paths

    def teacher(self, base: ModelFiles, shard: bool) -> LiveTeacher:
        assert self.job.distill
        load = load_frozen
        if shard:
            from truetune.model.sharded_loading import load_frozen_sharded as load

        loaded = load(base, self.device)
        return LiveTeacher(loaded, self._path(loaded, "teacher_path", "The teacher"), self.job.distill.temperature)

    def _path(self, loaded: LoadedModel, condition: str, who: str) -> Predictor:
        path, reason = (
            (EagerForward(loaded.model, self.device), "the run began on it")
            if self.recorded.get(condition) == EagerForward.name
            else choose_forward(loaded, self.device, self.longest)
        )
        if reason:
            what = "takes the slower plain path" if path.name == EagerForward.name else "computes shared prefixes anew"
            self.warn(f"{who} {what}, because {reason}.")
        return path
