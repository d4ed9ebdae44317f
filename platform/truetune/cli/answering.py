"""Runs a model on rows for its losses and answers: on a cluster's workers, or on this machine's threads."""

from collections.abc import Iterable, Iterator

from truetune.data.rows import Row
from truetune.evaluation.evaluator import Answered, Candidate, Evaluator, in_groups
from truetune.session.display import Display
from truetune.threads import cores, in_order


def answered_groups(
    candidate: Candidate, rows: Iterable[Row], count: int, on_cluster: bool, workers: int | None, display: Display
) -> Iterator[list[Answered]]:
    """Yields the results for `count` rows in order, a group at a time. With `on_cluster`, Ray must be connected."""
    if on_cluster and not candidate.server:
        from truetune.launch.evaluation import has_gpus, map_on_cluster

        return map_on_cluster(Evaluator.__call__, candidate, in_groups(rows, count, has_gpus()), workers, display)
    from truetune.model.gpus import uses_gpu

    evaluator = Evaluator(candidate, on_gpu := uses_gpu(), display.warn)
    threads = (workers or cores()) if evaluator.is_thread_safe else 1
    return in_order(evaluator, in_groups(rows, count, on_gpu), threads)
