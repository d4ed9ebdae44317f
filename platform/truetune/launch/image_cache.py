"""The Ray Data stage that runs a frozen vision tower once for each image, into its cache."""

import pickle
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import ray
import ray.data

from truetune.errors import TruetuneError, counted, first_line
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.cluster.visibility import this_node
from truetune.runs.failure import translate_errors
from truetune.session.config import SessionConfig
from truetune.session.display import Display
from truetune.session.image_features import fill_image_caches

REPORT_EVERY_S = 5
PROGRESS_LINES = 10


def fill_on_ray(config: SessionConfig, paths: Mapping[str, str], workers: int, display: Display) -> None:
    """Computes the entries that are missing, in up to `workers` tasks. `paths` has each image's path by its hash."""
    images, caches = sorted(paths.items()), config.trainer.image_caches or {}
    count, total = min(workers, len(images)), len(images) * len(caches)
    display.say(f"Image cache: {counted(len(images), 'image')} in {next(iter(caches.values())).root}.")
    shares = [{"images": pickle.dumps(images[share::count])} for share in range(count)]
    dataset = ray.data.from_items(shares, override_num_blocks=count)
    dataset.context.execution_options.preserve_order = False
    dataset.context.target_max_block_size = 1  # or a task would keep its outcomes until it ends
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_retries has no other way in
    dataset = dataset.map_batches(
        _work,
        batch_size=1,
        fn_args=(config,),
        num_cpus=config.cluster.cpus_per_worker,
        num_gpus=config.cluster.gpus_per_worker,
        max_calls=1,  # the process ends, and with it the tower's memory
        max_retries=config.cluster.max_restarts,
        runtime_env={"env_vars": WORKER_ENVIRONMENT},
    )
    done = made = 0
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in map(pickle.loads, table["outcome"].to_pylist()):
                if isinstance(outcome, TruetuneError):
                    raise outcome
                shown, done, made = done * PROGRESS_LINES // total, done + len(outcome), made + sum(outcome)
                if shown < done * PROGRESS_LINES // total < PROGRESS_LINES:
                    display.say(f"Image cache: {done:,}/{total:,}")
    except ray.exceptions.RayError as error:
        raise TruetuneError(
            f"The vision tower's stage failed ({first_line(getattr(error, 'cause', error))}). Check the nodes' memory, "
            "and run the same command again: it keeps the images that are done."
        ) from None
    display.say(f"Image cache: {made:,} made, {total - made:,} reused.")


def _work(batch: dict[str, Any], config: SessionConfig) -> Iterator[dict[str, list[bytes]]]:
    """What a Ray Data task runs. Now and then it yields whether each image since the last time had to be computed."""
    for share in batch["images"]:
        outcomes, reported = [], time.monotonic()
        try:
            with translate_errors(config.folder):
                for is_new in fill_image_caches(config, this_node(), pickle.loads(share)):
                    outcomes.append(is_new)
                    if time.monotonic() - reported > REPORT_EVERY_S:
                        yield {"outcome": [pickle.dumps(outcomes)]}
                        outcomes, reported = [], time.monotonic()
            yield {"outcome": [pickle.dumps(outcomes)]}
        except TruetuneError as error:  # returned rather than raised, so that Ray doesn't wrap it in a traceback
            yield {"outcome": [pickle.dumps(error)]}
