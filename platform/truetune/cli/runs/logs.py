"""`truetune logs`: reads logs into events, and prints them, summarises them or sends them to MLflow."""

import codecs
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from truetune.cli.runs.log_summary import describe_event, describe_log
from truetune.errors import InputError, quote
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.signals.digest import PROBLEM_TYPES, Digest
from truetune.signals.event import Event
from truetune.signals.log_files import LogReader, LogStream
from truetune.signals.trainer_folders import history_file
from truetune.storage.location import Location, locate

POLL_S = 0.5
NOT_TEXT = {b"\xff\xfe": "is UTF-16. Pass --encoding utf-16", b"\xfe\xff": "is UTF-16. Pass --encoding utf-16"}
NOT_TEXT |= {b"\x1f\x8b": "is gzipped. Pipe it through zcat, into `truetune logs -`"}


@dataclass(frozen=True)
class LogsOptions:
    paths: Sequence[str]
    as_json: bool
    each_event: bool
    follow: bool
    encoding: str
    mlflow: str | None
    experiment: str
    run_name: str | None


def show_logs(options: LogsOptions) -> None:
    paths, sink = list(map(_log_at, options.paths)), None
    runs = [RunFolder(path.absolute()) for path in paths if _check(path, options.encoding)]
    digest = Digest(is_one_run=len(runs) == len(paths) == 1)
    if options.mlflow and runs and len(paths) > 1:
        raise InputError("--mlflow makes one run, and a run folder is one already. Give the folder by itself.")
    if options.mlflow and not runs:
        from truetune.tracking.log_run import LogRun

        sink = LogRun(options.mlflow, options.experiment, options.run_name, paths)
    is_listed = options.as_json or options.each_event
    ends_on_ctrl_c = options.follow or "-" in options.paths
    with suppress(KeyboardInterrupt) if ends_on_ctrl_c else nullcontext():
        for events in _batches(paths, options):
            if sink or not is_listed:
                for event in events:
                    digest.add(event)
            if is_listed or options.follow:
                notable = (each for each in events if each.has_metrics or each.event_type in PROBLEM_TYPES)
                lines = map(Event.to_json if options.as_json else describe_event, events if is_listed else notable)
                print("".join([f"{line}\n" for line in lines]), end="", flush=True)
            if sink:
                sink.add(events)
    if not is_listed:
        print("\n".join(describe_log(digest)))
    if sink:
        print(f"MLflow run {sink.finish(digest)} is up to date.", file=sys.stderr)
    elif options.mlflow:
        from truetune.tracking.sync import sync_run

        print(f"{sync_run(runs[0], options.mlflow)} is up to date.", file=sys.stderr)


def _log_at(name: str) -> Location:
    """Returns the location that `name` gives, or for another trainer's folder, the file that holds its history."""
    path = locate(name)
    if name != "-" and path.is_dir() and not RunFolder(path).record.is_file() and (file := history_file(path)):
        print(f"Reading {file}.", file=sys.stderr)
        return file
    return path


def _check(path: Location, encoding: str) -> bool:
    """Refuses an unknown encoding or a UTF-16 or gzipped file read as UTF-8. Returns whether it is a run folder."""
    try:
        "".encode(encoding)
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
    except LookupError:
        raise InputError(f"--encoding: {quote(encoding)} is unknown. Name one such as cp1252 or utf-16.") from None
    if str(path) == "-":
        return False
    if path.is_dir():
        return bool(read_record(RunFolder(path)))
    if is_utf8 and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if fault := NOT_TEXT.get(file.read(2)):
                raise InputError(f"{path}: {fault}.")
    return False


def _batches(paths: Sequence[Location], options: LogsOptions) -> Iterator[list[Event]]:
    """Yields the paths' events. With --follow, goes on until Ctrl-C, or until all are closed pipes or ended runs."""
    reader, left = LogReader(options.encoding), list(paths)
    while left:
        for path in list(left):
            is_stdin = str(path) == "-"
            run = RunFolder(path) if path.is_dir() and not is_stdin else None
            has_ended = (run.summary.exists() or run.failure.exists()) if run else (is_stdin or not path.is_file())
            final = has_ended or not options.follow
            if final:
                left.remove(path)
            try:
                if is_stdin:
                    yield from LogStream(options.encoding).batches(sys.stdin.buffer, None, final=True)
                else:
                    yield from reader.batches(run.log_files() if run else [path], final)
            except OSError as error:
                advice = "Name a run folder or a log file."
                raise InputError(f"{path}: can't be read ({error.strerror}). {advice}") from None
            except UnicodeError:
                raise InputError(f"{path}: isn't {options.encoding} text. Correct --encoding.") from None
        if left:
            time.sleep(POLL_S)
