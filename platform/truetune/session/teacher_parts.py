"""Runs a teacher to make the parts of its cache that are missing or damaged."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetune.data.examples import Example
from truetune.runs.environment import Environment, library_versions
from truetune.runs.record import read_record
from truetune.session.config import SessionConfig
from truetune.session.node_model import model_on_this_node

if TYPE_CHECKING:
    from truetune.losses.teacher import LiveTeacher


@dataclass
class TeacherRunner:
    """Computes entries for `TeacherCache.fill`. It loads the teacher, whole, when the first entry is asked for."""

    config: SessionConfig
    node: str  # as `Host.node`
    warn: Callable[[str], None]

    def __call__(self, examples: list[Example]) -> tuple[Iterator[bytes], Environment]:
        """Returns each example's entry, and the environment that the entries are computed in."""
        from truetune.train.torch_settings import torch_borrowed

        teacher, trainer = self._teacher, self.config.trainer
        assert trainer.top_k
        with torch_borrowed(teacher.forward.device, self.config.cluster.cpus_per_worker, exact=True):
            entries = list(teacher.encode_top_k(examples, trainer.objective_settings.temperature, trainer.top_k))
            return iter(entries), {"device": teacher.forward.device.environment, "versions": library_versions()}

    @functools.cached_property
    def _teacher(self) -> "LiveTeacher":
        from truetune.model.device import choose_device  # these import torch
        from truetune.train.build import load_teacher
        from truetune.train.torch_settings import torch_borrowed

        cluster, trainer, record = self.config.cluster, self.config.trainer, read_record(self.config.folder)
        assert trainer.teacher
        threads = cluster.cpus_per_worker
        device, _ = choose_device(bool(cluster.gpus_per_worker), trainer.train.precision, record.device, threads)
        trainer = replace(trainer, shard=False, teacher=model_on_this_node(trainer.teacher, record, self.node))
        with torch_borrowed(device, threads, exact=True):
            teacher, _ = load_teacher(trainer, device, self.warn)
        return teacher
