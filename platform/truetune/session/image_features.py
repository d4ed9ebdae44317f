"""Runs a job's frozen vision towers on the images that their caches lack."""

from collections.abc import Iterator, Sequence

from truetune.job.schema import TEACHER
from truetune.runs.record import read_record
from truetune.session.config import SessionConfig
from truetune.session.node_model import model_on_this_node


def fill_image_caches(config: SessionConfig, node: str, images: Sequence[tuple[str, str]]) -> Iterator[bool]:
    """Takes images as their hashes and paths. Yields for each image and each tower whether it had to be computed."""
    from truetune.model.device import choose_device  # these import torch
    from truetune.model.frozen_tower import FrozenTower
    from truetune.train.torch_settings import torch_borrowed

    cluster, trainer, record = config.cluster, config.trainer, read_record(config.folder)
    threads = cluster.cpus_per_worker
    device, _ = choose_device(bool(cluster.gpus_per_worker), trainer.train.precision, record.device, threads)
    with torch_borrowed(device, threads, trainer.train.exact):
        for section, cache in (trainer.image_caches or {}).items():
            files = trainer.teacher if section == TEACHER else trainer.model
            assert files
            tower = FrozenTower.of(model_on_this_node(files, record, node), device, cache)
            for sha256, path in images:
                yield tower.fill(path, sha256)
