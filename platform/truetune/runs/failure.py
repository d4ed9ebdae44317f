"""Explains why a run ended early, in words that a user can act on, and writes that to failure.json."""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from truetune.errors import Stopped, StorageError, TruetuneError, first_line
from truetune.evaluation.scoring.attempt import ScorerError
from truetune.runs.folder import RunFolder, write_json
from truetune.runs.record import read_record, write_record

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
# torch has a class for this on CUDA only, and Ray wraps its own in others.
OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|running low on memory|_ALLOC_FAILED", re.IGNORECASE)
MEMORY_ADVICE = (
    "Carry on with train.activation_checkpointing=true, with cluster.shard=true and more cluster.workers, or with "
    "fewer workers on each machine; or start a job with lora, a lower data.max_seq_len or a higher "
    "train.packs_per_step."
)


def lasting_cause(error: BaseException, folder: RunFolder, memory_advice: str | None = None) -> TruetuneError | None:
    """Returns a TruetuneError for an error that a retry would only repeat, such as a full disk; else None."""
    if isinstance(error, TruetuneError):
        return None if isinstance(error, StorageError) else error
    # safetensors and tokenizers give the system's error as text.
    as_text = re.search(r"\(os error (\d+)\)", str(error))
    code = int(as_text[1]) if as_text else getattr(error, "errno", None)
    if isinstance(error, MemoryError) or code == errno.ENOMEM or OUT_OF_MEMORY.search(str(error)):
        return TruetuneError(f"Out of memory ({first_line(error)}). {memory_advice or MEMORY_ADVICE}")
    if code in FULL or code in READ_ONLY:
        where = getattr(error, "filename", None) or folder.path
        return TruetuneError(
            f"{where}: {os.strerror(code)}. {'Free some space' if code in FULL else 'Make it writable'}, "
            "then run the same command again. It carries on from the last checkpoint."
        )
    return None


def is_failure(error: BaseException) -> bool:
    """Returns whether the error is a failure, as opposed to a stop that someone asked for."""
    return isinstance(error, Exception) and not isinstance(error, Stopped)


@contextmanager
def translate_errors(folder: RunFolder, memory_advice: str | None = None) -> Iterator[None]:
    """Re-raises an out-of-memory or disk error from the block as a TruetuneError that says what to do."""
    try:
        yield
    except TruetuneError:
        raise
    except Exception as error:
        if cause := lasting_cause(error, folder, memory_advice):
            raise cause from error
        raise


@contextmanager
def failure_recorded(folder: RunFolder) -> Iterator[None]:
    """Removes any earlier failure.json, and writes a new one if the block raises."""
    folder.failure.unlink(missing_ok=True)
    try:
        yield
    except BaseException as error:
        failed = is_failure(error)
        cause = lasting_cause(error, folder) or (first_line(error) if failed else "Interrupted.")
        failure = {"status": "FAILED" if failed else "KILLED", "cause": str(cause), "timestamp": time.time()}
        with suppress(OSError, StorageError):  # the cause may be that nothing can be written
            write_json(folder.failure, failure)
            if isinstance(cause, ScorerError) and cause.pin:
                write_record(folder, read_record(folder), failed_scorer=cause.pin)
        raise
