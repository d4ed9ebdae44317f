"""What the driver tells each of Ray's workers."""

from dataclasses import dataclass
from typing import Any

from truetune.session.config import SessionConfig


@dataclass(frozen=True)
class WorkerConfig:
    session: SessionConfig
    coordinator: Any  # a handle to the Coordinator actor
    pause_at: int | None = None  # a step after which the workers save, validate and end, for a sweep to judge
