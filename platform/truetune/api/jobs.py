"""A job file, run from Python."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from truetune.errors import InputError, TruetuneError
from truetune.job.file import load_job
from truetune.runs.folder import RunFolder, read_json
from truetune.storage.location import locate


def run_job(job: str | os.PathLike[str], *overrides: str, verbose: bool = True) -> dict[str, Any]:
    """Does what `truetune train JOB key=value ...` does, and returns what summary.json holds.

    It runs as a child process, so the caller's own Ray, signal handlers and torch settings stay as they are.
    """
    folder = RunFolder(locate(str(load_job(Path(job), overrides).output)))
    command = [sys.executable, "-P", "-m", "truetune", "train", "--", os.fspath(job), *overrides]
    last = ""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr
        try:
            for line in child.stderr:
                last = line if line.startswith("Error: ") or not last.startswith("Error: ") else last
                if verbose or line.startswith("Warning: "):
                    sys.stderr.write(line)
        except KeyboardInterrupt:
            child.terminate()  # it saves a checkpoint first
            sys.stderr.write(child.stderr.read())
            raise
    if child.returncode:
        message = last.strip().removeprefix("Error: ") if child.returncode > 0 else "The job's process was killed."
        raise (InputError if child.returncode == 2 else TruetuneError)(message)
    return read_json(folder.summary)
