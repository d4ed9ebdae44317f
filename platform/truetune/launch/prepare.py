"""Tokenises and checks a job's data on Ray, and turns the result into all that the workers need."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from truetune.data.tokenize.cache import TokenCache
from truetune.job.schema import Split
from truetune.launch import on_existing_cluster
from truetune.launch.cluster import capacity, visibility
from truetune.launch.coordinator import Coordinator, on_this_node
from truetune.launch.datasets import PlanDataset, TokenisedSplit, tokenise_manifests
from truetune.launch.image_cache import fill_on_ray
from truetune.launch.teacher_cache import fill_caches
from truetune.launch.worker.config import WorkerConfig
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.inputs import Inputs
from truetune.preflight.planning import PlannedRun, plan_run
from truetune.session.config import SessionConfig
from truetune.session.display import Display
from truetune.session.driver import begin_run, show_findings


@dataclass(frozen=True)
class Prepared:
    """A run whose workers can start."""

    planned: PlannedRun
    config: WorkerConfig
    plan_datasets: dict[str, PlanDataset]


def check_on_ray(inputs: Inputs, display: Display, runs: int = 1) -> tuple[PlannedRun, dict[Split, TokenisedSplit]]:
    """Tokenises the data, makes the last checks and chooses the number of workers.

    Returns the planned run, and each split's tokens. `runs` is the number of sweep trials that share the cluster.
    """
    cache = TokenCache.of(inputs.model_info().tokenizer, inputs.job.data.cache)
    tokens = {}
    for split, manifests in inputs.manifests.items():
        key = split, str(manifests), manifests.sha256, cache.key
        tokens[split] = inputs.memo.get("tokens", tokenise_manifests, manifests, cache, key=key)
    planned = plan_run(inputs, {split: each.index_tables() for split, each in tokens.items()})
    cluster = capacity.size_workers(planned.job.cluster, planned.data.training.packs_per_step, display.warn, runs)
    planned = planned.on(cluster)
    show_findings(planned, display)
    return planned, tokens


def prepare(
    inputs: Inputs, display: Display, on_record: Callable[[], None], runs: int = 1, share: float = 1
) -> Prepared:
    """Tokenises the data, records the run, fills the caches and finds the steps that can be reused.

    It calls `on_record` once run.json is written. `runs` is the number of sweep trials that share the cluster, and
    `share` is how much of its steps this one takes before it pauses.
    """
    if on_existing_cluster():
        visibility.check_nodes(inputs)
    planned, tokens = check_on_ray(inputs, display, runs)
    caches = planned.data.caches

    def datasets_of(data: CheckedData) -> dict[str, PlanDataset]:
        plans = data.plans.items()
        return {name: PlanDataset.of(plan, tokens[split].tables(), caches.get(split)) for name, (plan, split) in plans}

    coordinator = on_this_node(Coordinator)
    begin_run(planned, display, on_record)
    session = SessionConfig.of(planned)
    # The other trials wait for the caches too, so these stages take their share of the cluster.
    cluster = session.cluster
    workers = max(cluster.most_workers, min(cluster.most_workers * runs, capacity.useful_workers(cluster)))
    if planned.data.images.caches and not inputs.resumes:  # a worker would compute what has gone missing since
        fill_on_ray(session, planned.data.images.paths, workers, display)
    if caches:
        wider = replace(session, cluster=cluster.model_copy(update={"workers": workers}))
        filled = fill_caches(WorkerConfig(wider, coordinator), caches, datasets_of(planned.data), display)
        planned = planned.with_filled_caches(filled)
    pause_at = math.ceil(planned.data.training.total_steps * share) if share < 1 else None
    config = WorkerConfig(session.with_keys(planned, pause_at), coordinator, pause_at=pause_at)
    return Prepared(planned, config, datasets_of(planned.data))
