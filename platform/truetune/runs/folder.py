"""Names the files in a run's output folder, locks the folder, and reads and writes its JSON files."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

from truetune.errors import InputError, StorageError, refusing
from truetune.storage.lease import Held
from truetune.storage.location import AnyPath, Location

REUSED_LOG = "worker-0.reused"  # how the logs of steps that were taken from another run begin


def _entry(name: str) -> Location:
    """Returns a property whose value is that file or folder within the run folder."""
    return cast(Location, property(lambda folder: folder.path / name))


@dataclass(frozen=True)
class RunFolder:
    path: Location

    record = _entry("run.json")
    summary = _entry("summary.json")
    failure = _entry("failure.json")
    rejections = _entry("rejections.jsonl")
    logs = _entry("logs")
    checkpoints = _entry("checkpoints")
    start_logprobs = _entry("reference")
    answers = _entry("answers")
    losses = _entry("losses")
    visits = _entry("visits")
    diagnosis = _entry("diagnosis")  # what `audit`, `blame` and `report` have computed, so that they needn't again
    report = _entry("report.html")
    scores = _entry("scores")  # a judge's, so that none is asked for twice
    rollouts = _entry("rollouts")  # what tools, environments, rewards and a sampler's server have said
    served = _entry(".served")  # the adapter that such a server has at the moment
    figures = _entry("figures")  # what `truetune eval` has measured of the finished run
    start = _entry("start")  # the random first weights of a model that is trained from scratch
    start_adapter = _entry("start/adapter_model.safetensors")  # a copy of the weights of model.adapter
    adapter = _entry("adapter")
    model = _entry("model")
    gguf = _entry("gguf")
    manifests = _entry("data")  # those that `truetune forget` has written,
    job = _entry("job.yaml")  # and the job that names them

    def scratch(self, purpose: str) -> Location:
        """Returns a location for unfinished work. Its next user clears whatever a crash left there."""
        return self.path / f".{purpose}.partial"

    def answers_at(self, step: int) -> Location:
        return self.answers / f"step-{step:06d}.json"

    def losses_at(self, step: int) -> Location:
        return self.losses / f"step-{step:06d}.json"

    def attempt_logs(self, attempt: int) -> Location:
        return self.logs / f"attempt-{attempt:03d}"

    def last_attempt(self) -> int:
        return max(((_numbers(path) or [0])[0] for path in self.logs.glob("attempt-*")), default=0)

    def log_files(self) -> list[Location]:
        """Returns the log files, sorted by attempt, then by worker and part, with the controller's last in each.

        The steps that an attempt has reused come before its own.
        """
        files = [path for path in self.logs.glob("attempt-*/[!.]*") if path.name.endswith((".jsonl", ".log"))]

        def place(path: Location) -> tuple[object, ...]:
            is_own = not path.name.startswith(REUSED_LOG)
            return _numbers(path.parent), "controller" in path.name, is_own, _numbers(path), path.name

        return sorted(files, key=place)

    def first_workers_logs(self) -> list[Location]:
        """Returns the logs that hold the run's steps, validations and samples."""
        return [path for path in self.log_files() if path.name.startswith("worker-0.")]

    @contextmanager
    def lock(self, keep_if: str = "run.json") -> Iterator[None]:
        """Keeps other commands out of the folder during the block. The lock doesn't outlive its holder."""
        other = "or set another output."
        with ExitStack() as stack:
            try:
                stack.enter_context(self.path.lock(keep_if))
            except Held:
                raise InputError(
                    f"{self.path}: another command is using this run, or a Session that is still open. Wait for it, "
                    f"close that, {other}"
                ) from None
            except StorageError as error:
                raise InputError(str(error)) from None
            except OSError as error:
                raise InputError(f"{self.path}: can't be written ({error.strerror}). Fix that, {other}") from None
            yield


def _numbers(path: Location) -> list[int]:
    return [int(digits) for digits in re.findall(r"-([0-9]+)", path.name)]


def write_json(path: Location, value: dict[str, Any]) -> None:
    path.write_atomically((json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: AnyPath) -> dict[str, Any]:
    with refusing(f"{path}: can't be read", "Restore it from a copy.", OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
