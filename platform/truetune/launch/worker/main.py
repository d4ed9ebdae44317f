"""What each of TorchTrainer's workers runs: it opens its log, joins the others and drives a `WorkerSession`."""

import traceback
from contextlib import closing, suppress

import ray.train
import ray.train.torch
import torch
from ray.train.collective import broadcast_from_rank_zero

from truetune.errors import BadNumbers, InputError, Stopped
from truetune.launch.cluster.visibility import SHARE_IT, this_node
from truetune.launch.worker.config import WorkerConfig
from truetune.launch.worker.host import RayHost
from truetune.launch.worker.process_group import join_group
from truetune.runs.event_log import EventLog
from truetune.runs.failure import translate_errors
from truetune.runs.results.summary import Metrics
from truetune.session.worker import WorkerSession


def work(config: WorkerConfig) -> list[Metrics]:
    """Trains from the newest undamaged checkpoint on, and returns the history of metrics.

    Each call is one attempt. After a worker is lost, Ray Train starts all workers again with a new attempt.
    """
    folder = config.session.folder
    rank = ray.train.get_context().get_world_rank()
    with translate_errors(folder, config.session.memory_advice):
        if not folder.record.exists():  # a node that joined after the driver's check
            raise InputError(f"output: {this_node()} can't see {folder.path}. {SHARE_IT}")
        attempt = broadcast_from_rank_zero(folder.last_attempt() + 1 if rank == 0 else None)
        with closing(EventLog(folder.attempt_logs(attempt), f"worker-{rank}")) as log:
            log.capture_output()
            log.write("system", "state_change", state="started", node=ray.util.get_node_ip_address())
            try:
                return _train(config, log)
            except Stopped:
                raise
            except Exception as error:
                with suppress(OSError):
                    if rank == 0 or not isinstance(error, BadNumbers):  # all workers raise BadNumbers: log it once
                        log.write("trainer", "error", message=str(error), traceback=traceback.format_exc())
                raise


def _train(config: WorkerConfig, log: EventLog) -> list[Metrics]:
    """Takes this worker's GPU, joins the other workers, and trains."""
    cluster = config.session.cluster
    on_cuda = bool(cluster.gpus_per_worker) and torch.cuda.is_available()
    if on_cuda:
        torch.cuda.set_device(ray.train.torch.get_device())
    group = join_group(on_cuda, cluster.timeout_minutes)
    host = RayHost(config.coordinator, preemptible=not config.on_private_ray)
    with closing(_RaySession(config.session, host, group, log)) as session:
        return session.train(config.pause_at)


class _RaySession(WorkerSession):
    def train(self, pause_at: int | None) -> list[Metrics]:
        """Trains to the end, or to a sweep's pause. The history of a pause is one validation, marked as `paused`."""
        for step in self._steps_until(pause_at or self.trainer.total_steps):
            self.forward_backward(step)
            self.optim_step()
        return self._ship() if self.is_done else [self._pause() | {"paused": 1}]
