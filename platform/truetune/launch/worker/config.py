"""What the driver tells each of Ray's workers."""

from dataclasses import dataclass, field
from typing import Any

from truetune.launch import on_existing_cluster
from truetune.session.config import SessionConfig


@dataclass(frozen=True)
class WorkerConfig:
    """A session's config, plus what a worker needs only under Ray."""

    session: SessionConfig
    coordinator: Any  # a handle to the Coordinator actor
    pause_at: int | None = None  # a step after which the workers save, validate and end, for a sweep to judge
    # Set on the driver, since Ray's own processes may not have its RAY_ADDRESS.
    on_private_ray: bool = field(default_factory=lambda: not on_existing_cluster())
