"""Makes every check that needs the tokens, and fills in the job's defaults. `check`, `train` and a Session share it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from truetune.data.teacher_cache import FilledPart
from truetune.data.tokenize.cache import TokenCache
from truetune.job.schema import Cluster, Job, Split
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.data_checks import check_data
from truetune.preflight.defaults import settle_defaults, small_pack_warnings
from truetune.preflight.inputs import Inputs
from truetune.preflight.model_info import ModelInfo

if TYPE_CHECKING:
    from truetune.preflight.memory import MemoryEstimate


@dataclass(frozen=True)
class PlannedRun:
    """All that is known of a run before any weights load."""

    inputs: Inputs
    info: ModelInfo
    data: CheckedData
    job: Job  # with the defaults that follow from the model and the data
    path_warnings: list[str]  # for each model that is known to take a slower forward pass; the workers repeat them

    def on(self, cluster: Cluster) -> "PlannedRun":
        """Returns the run with the workers and GPUs that it has been given."""
        return replace(self, job=self.job.model_copy(update={"cluster": cluster}))

    def with_filled_caches(self, filled: Mapping[tuple[Split, int], FilledPart]) -> "PlannedRun":
        """Returns the run once the teacher's entries are known. `filled` has each part by its split and number."""
        return replace(self, data=self.data.with_filled_caches(filled))

    def warnings(self, on_gpus: bool) -> list[str]:
        """Returns the warnings about the data, and if the run is `on_gpus`, about packs that are too small."""
        of_packs = small_pack_warnings(self.inputs.job, self.info, self.data.training) if on_gpus else []
        return [*self.data.warnings, *of_packs]

    def memory(self, given: float | None = None) -> "MemoryEstimate":
        """Returns the estimate of a worker's peak memory, where it is `given` so many bytes or else on this machine."""
        from truetune.preflight.memory import MemoryEstimate  # it imports torch

        estimate = MemoryEstimate.of(self.job, self.info, self.data)
        return estimate.on_gpu_of(given or estimate.room())


def plan_run(inputs: Inputs, tables: Mapping[Split, Iterable[pa.Table]]) -> PlannedRun:
    """Checks the job's data, given each split's token tables in file order, and returns the run as it will be."""
    info = inputs.model_info()
    data = check_data(inputs, info, tables)
    path_warnings = []
    for who, model in {"This model": info, "The teacher": info.teacher}.items():
        if model and (obstacle := model.obstacle(data.longest)):
            path_warnings.append(obstacle.warning(who, inputs.job.train.require_fast_path))  # which may raise
    return PlannedRun(inputs, info, data, settle_defaults(inputs.job, data), path_warnings)


def tokenise_here(inputs: Inputs) -> dict[Split, Iterator[pa.Table]]:
    """Returns each split's token tables, lazily. They are made in this process without Ray, or read from the cache."""
    cache = TokenCache.of(inputs.model_info().tokenizer, inputs.job.data.cache)
    return {split: cache.tables(manifests.chunks) for split, manifests in inputs.manifests.items()}
