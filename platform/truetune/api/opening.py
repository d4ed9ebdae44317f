"""The driver's part of opening a Session: it checks the job, locks the run's folder and puts the run on record."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch.distributed as dist
from transformers.utils import logging as transformers_logging

from truetune.api.jobs import GivenJob, read_job
from truetune.data.teacher_cache import FilledPart
from truetune.distributed.group import Group
from truetune.errors import InputError, TruetuneError, first_line, printable
from truetune.job.schema import Split
from truetune.model.gpus import uses_gpu
from truetune.preflight.inputs import Inputs, check_inputs
from truetune.preflight.planning import PlannedRun, plan_run, tokenise_here
from truetune.runs.event_log import EventLog
from truetune.runs.failure import failure_recorded
from truetune.session.config import SessionConfig
from truetune.session.display import Display
from truetune.session.driver import begin_run, reopen, show_findings, with_store
from truetune.session.host import LocalHost
from truetune.session.image_features import fill_image_caches
from truetune.session.teacher_parts import TeacherRunner
from truetune.signals.event import Event
from truetune.storage import usage
from truetune.storage.location import locate
from truetune.tracking.store import environment_restored
from truetune.tracking.sync import tracked

T = TypeVar("T")


@dataclass(frozen=True)
class OpenRun:
    """A run that is on record, with all that a `WorkerSession` is made from."""

    planned: PlannedRun
    config: SessionConfig
    host: LocalHost
    log: EventLog


def on_stderr(verbose: bool) -> Display:
    """Returns a display that prints each warning once, and if `verbose` each note too."""
    printed = set[str]()

    def show(event: Event) -> None:
        prefix = {"warning": "Warning: ", "state_change": "" if verbose else None}.get(event.event_type)
        if prefix is not None and (message := event.data.get("message")) and message not in printed:
            printed.add(message)
            print(prefix + printable(message), file=sys.stderr)

    return Display(show)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides the bars of transformers and of the hub during the block."""
    were_shown = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            transformers_logging.enable_progress_bar()


def together(group: Group, work: Callable[[], T]) -> T:
    """Runs `work` on every worker. If it raises on any, all raise, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        of_another = TruetuneError(f"Worker {group.rank} failed ({type(error).__name__}: {first_line(error)}).")
        group.gather([error if isinstance(error, TruetuneError) else of_another])
        raise
    if errors := group.gather(list[TruetuneError]()):
        raise errors[0]
    return result


def on_first_worker(group: Group, work: Callable[[], object]) -> None:
    """Runs `work` on the first worker, while the others wait for it and share its error."""
    together(group, work if group.leads else lambda: None)


def open_run(
    job: GivenJob,
    overrides: Sequence[str],
    from_run: str | os.PathLike[str] | None,
    track: bool,
    display: Display,
    group: Group,
    resources: ExitStack,
) -> OpenRun:
    """Every worker calls it. The lock, the MLflow run and the log last until `resources` is closed."""

    def check() -> tuple[Inputs, str]:
        loaded, path = read_job(job, overrides)
        loaded, uri = with_store(loaded)
        return check_inputs(loaded, path, for_session=True).reusing_named(from_run), uri

    inputs, uri = together(group, check)
    resources.enter_context(environment_restored())
    folder = inputs.folder
    if any(each != (str(folder.path), inputs.identity) for each in group.gather([(str(folder.path), inputs.identity)])):
        raise InputError("job: the workers have different jobs or outputs. Give each the same, with absolute paths.")
    on_first_worker(group, lambda: resources.enter_context(folder.lock()))
    tables = together(group, lambda: {split: list(each) for split, each in tokenise_here(inputs).items()})
    planned = _on_these_workers(together(group, lambda: plan_run(inputs, tables)), group)

    def follow() -> None:
        if track:
            resources.enter_context(tracked(folder, uri, display.warn))
        resources.enter_context(failure_recorded(folder))

    def begin() -> None:
        if not reopen(inputs, display):
            show_findings(planned, display)
            begin_run(planned, display, on_record=follow)
        elif track:
            resources.enter_context(tracked(folder, uri, display.warn))

    on_first_worker(group, begin)
    if group.any(not folder.record.exists()):
        raise InputError(f"output: not every worker sees {folder.path}. Name a URI, or a disk that all of them mount.")
    config, host = SessionConfig.of(planned), LocalHost.of(planned.data, tables, group)
    if planned.data.images.caches and not inputs.resumes:
        display.say("Filling the image cache.")
        share = sorted(planned.data.images.paths.items())[group.rank :: group.size]
        together(group, lambda: sum(fill_image_caches(config, host.node, share)))
    if planned.data.caches and not folder.summary.exists():
        own = together(group, lambda: _fill_teacher_caches(config, host, display))
        planned = planned.with_filled_caches(dict(group.gather(own)))
        host = replace(host, data=planned.data)
    if not folder.summary.exists():
        config = together(group, lambda: config.with_keys(planned))
    return OpenRun(planned, config, host, _open_log(config, host, display, resources))


def _on_these_workers(planned: PlannedRun, group: Group) -> PlannedRun:
    """Returns the run with the workers that the program has. Without torch.distributed there is nothing to shard."""
    cluster = planned.job.cluster
    gpus = int(uses_gpu(cluster.gpus_per_worker))
    here = {"workers": group.size, "gpus_per_worker": gpus, "shard": cluster.shard and dist.is_initialized()}
    return planned.on(cluster.model_copy(update=here))


def _fill_teacher_caches(
    config: SessionConfig, host: LocalHost, display: Display
) -> list[tuple[tuple[Split, int], FilledPart]]:
    """Makes this worker's share of the missing parts. Returns all of its share, each with its split and its number."""
    teacher, group, filled = TeacherRunner(config, host.node, display.warn), host.group, []
    for split, cache in host.data.caches.items():
        usage.use(cache.folder)
        display.say(f"Filling the teacher cache in {cache.root}.")
        for part in cache.parts[group.rank :: group.size]:
            filled.append(((split, part), cache.fill(part, host.tables[split], teacher)))
    return filled


def _open_log(config: SessionConfig, host: LocalHost, display: Display, resources: ExitStack) -> EventLog:
    """Opens this worker's log of a new attempt. A finished run has no more attempts, so its log is thrown away."""
    folder, group = config.folder, host.group
    [attempt] = group.gather([folder.last_attempt() + 1] if group.leads else [])
    logs = folder.attempt_logs(attempt)
    if folder.summary.exists():
        logs = locate(resources.enter_context(tempfile.TemporaryDirectory()))
    log = resources.enter_context(closing(EventLog(logs, f"worker-{group.rank}", echo=display.show)))
    log.write("system", "state_change", state="started")
    return log
