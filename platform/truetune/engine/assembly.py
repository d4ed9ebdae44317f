"""A job's models, paths and objective, put together into a learner at step 0."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from truetune.data.lessons import LessonFormat
from truetune.data.plan import Plan
from truetune.engine.device import Device
from truetune.engine.forward import Path, PlainPath, Predictor
from truetune.engine.learner import Learner
from truetune.engine.model import Network, load_frozen, load_network
from truetune.engine.objective import Distillation, Objective, cross_entropy
from truetune.engine.proof import choose_path
from truetune.engine.teacher import CachedTeacher, LiveTeacher, Taught
from truetune.job.base_model import BaseModel
from truetune.job.schema import Job


@dataclass(frozen=True)
class Assembly:
    job: Job
    device: Device
    longest: int  # the longest example's length
    recorded: Mapping[str, Any]  # the conditions that the run began with
    warn: Callable[[str], None]

    def learner(
        self, plan: Plan, base: BaseModel, teacher: BaseModel | LessonFormat | None
    ) -> tuple[Learner, dict[str, str]]:
        """Also names the paths that it takes. Every worker calls it."""
        job, load = self.job, load_network
        if job.cluster.shard:
            from truetune.engine.sharded_model import load_sharded as load  # FSDP2 takes a second to import

        network = load(base, job.lora, job.train.seed, self.device)
        path: Path = self._path(network, "path", "This model")
        paths = {"path": path.name}
        if isinstance(teacher, LessonFormat):
            path = Taught(path, CachedTeacher(teacher, self.device))
        elif teacher:
            live = self.teacher(teacher, job.cluster.shard)
            path, paths["teacher_path"] = Taught(path, live), live.path.name
        objective: Objective = (
            Distillation(job.distill.temperature, job.distill.alpha) if job.distill else cross_entropy
        )
        return Learner(network, path, objective, self.device, job.train, plan), paths

    def teacher(self, base: BaseModel, shard: bool) -> LiveTeacher:
        assert self.job.distill
        load = load_frozen
        if shard:
            from truetune.engine.sharded_model import load_frozen_sharded as load

        network = load(base, self.device)
        return LiveTeacher(network, self._path(network, "teacher_path", "The teacher"), self.job.distill.temperature)

    def _path(self, network: Network, condition: str, who: str) -> Predictor:
        path, reason = (
            (PlainPath(network.model, self.device), "the run began on it")
            if self.recorded.get(condition) == PlainPath.name
            else choose_path(network, self.device, self.longest)
        )
        if reason:
            what = "takes the slower plain path" if path.name == PlainPath.name else "computes shared prefixes anew"
            self.warn(f"{who} {what}, because {reason}.")
        return path
