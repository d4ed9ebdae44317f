"""A job as Python programs give it, which is a file or a dict; and `run_job`, which runs one as the command does."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truetune.errors import InputError, TruetuneError
from truetune.job.file import load_job, validated_job
from truetune.job.pins import hash_manifest
from truetune.job.schema import Job
from truetune.runs.folder import RunFolder, read_json
from truetune.storage.location import locate

GivenJob = str | os.PathLike[str] | Mapping[str, Any]
DICT = "job"  # how messages name a job that is a dict


def read_job(job: GivenJob, overrides: Sequence[str]) -> tuple[Job, Path]:
    """Returns the validated job, and what messages call it. A dict's manifests are pinned as they are now."""
    if wrong := [each for each in overrides if not isinstance(each, str)]:
        raise InputError(f'An override is a {type(wrong[0]).__name__}. Write it as a string, like "train.epochs=3".')
    if isinstance(job, str | os.PathLike):
        return load_job(Path(job), overrides), Path(job)
    if not isinstance(job, Mapping):
        raise InputError(f"job is a {type(job).__name__}. Pass a job file's path, or a dict with the same keys.")
    return validated_job(_pinned_values(job, overrides), (), DICT), Path(DICT)


def _pinned_values(job: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Returns a copy of the dict as a job file would hold it, with the overrides applied and every manifest pinned."""
    try:
        values = json.loads(json.dumps(job, default=_as_json))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"job: {error}. Give it only what a job file can hold.") from None
    manifests = validated_job(values, overrides, DICT).data.pins
    pins = [f'{key}.sha256="{hash_manifest(key, pin.path)}"' for key, pin in manifests.items() if not pin.sha256]
    validated_job(values, pins, DICT)
    return dict(values)


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value):
        raise InputError("job: it holds a function. Name it as file.py:function, or pass a loss as a Session's loss=.")
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def run_job(
    job: GivenJob, *overrides: str, from_run: str | os.PathLike[str] | None = None, verbose: bool = True
) -> dict[str, Any]:
    """Does what `truetune train JOB key=value ... --from RUN` does, and returns what summary.json holds.

    It runs as a child process, so the caller's own Ray, signal handlers and torch settings stay as they are.
    """
    loaded, path = read_job(job, overrides)
    options = [] if from_run is None else [f"--from={os.fspath(from_run)}"]
    if isinstance(job, Mapping):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "job.json"
            path.write_text(json.dumps(_pinned_values(job, overrides), ensure_ascii=False), "utf-8")
            _train(path, (), options, verbose)
    else:
        _train(path, overrides, options, verbose)
    return read_json(RunFolder(locate(str(loaded.output))).summary)


def _train(job: Path, overrides: Sequence[str], options: Sequence[str], verbose: bool) -> None:
    """Runs `truetune train`, passes on what it says, and raises its error if it fails."""
    command = [sys.executable, "-P", "-m", "truetune", "train", *options, "--", str(job), *overrides]
    last = ""  # the last error, or with none the last line
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr
        try:
            for line in child.stderr:
                if line.startswith("Error: ") or not last.startswith("Error: "):
                    last = line
                if verbose or line.startswith("Warning: "):
                    sys.stderr.write(line)
        except KeyboardInterrupt:
            child.terminate()  # it saves a checkpoint first
            sys.stderr.write(child.stderr.read())
            raise
    if child.returncode:
        message = last.strip().removeprefix("Error: ") if child.returncode > 0 else "The job's process was killed."
        raise (InputError if child.returncode == 2 else TruetuneError)(message)
