"""What a trainer is built from. It imports no torch, since processes that only pass it on unpickle it too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from truetune.data.images.cache import ImageCache
from truetune.data.top_k import TopKFormat
from truetune.job.model_files import ModelFiles
from truetune.job.user_code import UserFunction
from truetune.losses.sampling import RolloutTask
from truetune.train.selection import Criterion

if TYPE_CHECKING:
    from truetune.job.schema import Lora, Train


@dataclass(frozen=True)
class TrainerConfig:
    """The models, settings and sizes from which `build_trainer` makes a trainer."""

    model: ModelFiles
    lora: "Lora | None"
    train: "Train"
    objective_settings: Any  # the job's section that names the objective, or None for cross-entropy
    shard: bool
    total_steps: int
    packs_per_step: int
    longest: int  # the longest example's length
    teacher: ModelFiles | None = None
    top_k: TopKFormat | None = None  # set if the teacher is cached, in which case the trainer never loads it
    # Each model's hash or revision by its section, under which a passed parity check is remembered.
    pins: Mapping[str, str] = field(default_factory=dict)
    task: RolloutTask | None = None  # if the model writes the answers that it trains on
    criterion: Criterion = field(default_factory=Criterion)
    functions: Mapping[str, UserFunction] = field(default_factory=dict)  # the user's, by their keys in the job
    teacher_ends: tuple[int, ...] = ()  # the student's stop token and then the teacher's own, if they differ
    cache_gib: float | None = None  # the size of the sampler's cache, if not the default
    # If activation checkpointing is `auto`: a GPU's estimated peak with no layer computed again, with 1, and so on.
    peaks: Sequence[float] = ()
    epoch_steps: tuple[int, int] | None = None  # as `Schedule` has them
    # If some rows have images: the cache of each model whose tower is frozen, by the model's section.
    image_caches: Mapping[str, ImageCache] | None = None
