"""`truetune merge`: finds the base model and the adapters, merges them into a new folder, and may register it."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError
from rich.filesize import decimal

from truetune.cli.running import warn
from truetune.errors import InputError, TruetuneError, first_line, quote
from truetune.export.assets import with_prompting
from truetune.export.floats import NAMES, SHORT_NAMES
from truetune.export.merge.device import choose_product
from truetune.export.merge.merging import Merge, check_merge
from truetune.export.merge.writing import METADATA, write_merge
from truetune.job.hashes import mismatches
from truetune.job.schema import Mlflow
from truetune.preflight.named_models import find_adapter, find_base, refuse_another_base, run_of
from truetune.runs.folder import read_json
from truetune.storage.location import Location, locate

DTYPES = SHORT_NAMES | {name: code for code, name in NAMES.items()}


@dataclass(frozen=True)
class MergeOptions:
    base_model: str
    revision: str | None
    trust_remote_code: bool
    adapters: Sequence[str]
    output: str
    dtype: str | None
    device_map: str
    shard_gb: float
    mlflow: dict[str, str | None]  # the keys of a job file's `mlflow` section


def merge_models(options: MergeOptions) -> None:
    if options.dtype is not None and options.dtype.lower() not in DTYPES:
        raise InputError(f"--dtype: {quote(options.dtype)} is unknown. Use one of {', '.join(DTYPES)}.")
    product = choose_product(options.device_map)
    output, registry = locate(options.output).resolve(), _registry(options)
    if output in [locate(name).resolve() for name in (options.base_model, *options.adapters)]:
        raise InputError(f"--output: {options.output} is one of the inputs. Name a new folder.")
    may_reuse = (output / METADATA).is_file()  # it may hold this very merge
    if not may_reuse:
        _check_empty(output)
    with ExitStack() as copies:
        adapters = [find_adapter(name, copies) for name in options.adapters]
        first = adapters[0].settings
        revision = options.revision or (first.revision if first.base_model_name_or_path == options.base_model else None)
        base = find_base(options.base_model, revision, options.trust_remote_code, "--base-model")
        refuse_another_base(base, options.adapters)
        merge = check_merge(base, adapters, _dtype(options))
        if last := run_of(options.adapters[-1]):  # whose record has the prompting, even if its adapter doesn't
            merge = replace(merge, assets=with_prompting(merge.assets, last.prompting))
        warn(merge.warnings)
        if may_reuse and _holds_merge(output, merge):
            print(f"{options.output} already holds this merge.")
        else:
            with _output_folder(output, merge.size) as draft, _progress(merge.size) as advance:
                report = write_merge(merge, draft, int(options.shard_gb * 10**9), product, advance)
                if report.overflows:
                    raise InputError(
                        f"--dtype: {report.overflows:,} values overflow {merge.dtype}, so nothing was written. "
                        "Pass --dtype bf16 or fp32."
                    )
            print("\n".join([*report.lines, f"output: {options.output}"]))
    if registry:
        from truetune.tracking.merged_model import register_merged

        print(f"Registered as {registry.registered_model}, version {register_merged(output, registry)}.")


def _dtype(options: MergeOptions) -> str | None:
    """Returns safetensors' name of the output's dtype, or None for the base's. A run's adapter brings its run's."""
    if options.dtype:
        return DTYPES[options.dtype.lower()]
    of_runs = [record.saved_dtype for record in filter(None, map(run_of, options.adapters))]
    chosen = "fp32" if "fp32" in of_runs else of_runs[-1] if of_runs else "bf16"
    return chosen and DTYPES[chosen]


def _registry(options: MergeOptions) -> Mlflow | None:
    """Returns the MLflow settings for registering the model, or None if no option asks for that."""
    from truetune.tracking.databricks import check_model_name
    from truetune.tracking.store import resolve_uri

    given = {key: value for key, value in options.mlflow.items() if value is not None}
    if not given:
        return None
    if "registered_model" not in given:
        raise InputError("--mlflow and --experiment say where to register the model. Add --registered-model NAME.")
    try:
        uri = resolve_uri(given.get("tracking_uri"))
        check_model_name(uri, given.get("registered_model"), "--registered-model")
        return Mlflow.model_validate(given | {"tracking_uri": uri})
    except ValidationError:
        raise InputError(
            "--registered-model, --experiment: a name is one line of up to 250 characters, and a model's has no / or :."
        ) from None


def _check_empty(output: Location) -> None:
    if output.is_file() or any(output.glob("*")):
        raise InputError(f"--output: {output} already holds something. Name a new or an empty folder.")


def _holds_merge(output: Location, merge: Merge) -> bool:
    made = read_json(output / METADATA)
    is_same = (made.get("dtype"), made.get("input_sha256")) == (merge.dtype, merge.input_hashes())
    return is_same and not mismatches(output, made["output_sha256"])


@contextmanager
def _output_folder(output: Location, size: int) -> Iterator[Path]:
    """Yields an empty local folder that becomes `output` if the block ends well."""
    try:
        with _reserve(Path(str(output)), size) if output.is_local else nullcontext():
            _check_empty(output)
            with output.new_folder() as draft:
                yield draft
                _check_empty(output)  # again, since the draft replaces whatever is there
    except OSError as error:
        raise TruetuneError(f"{output}: can't be written ({first_line(error)}). Nothing was left there.") from None


@contextmanager
def _reserve(output: Path, size: int) -> Iterator[None]:
    """Checks that `size` bytes can be written at a local path, and locks it against other merges."""
    nearest = next(folder for folder in output.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"--output: {nearest} is a file or is read-only. Name a folder that you can write.")
    if (free := shutil.disk_usage(nearest).free) < size:
        raise InputError(
            f"--output: the model takes {decimal(size)}, and {nearest} has {decimal(free)} free. Make room."
        )
    lock = output.with_name(f".{output.name}.lock")
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise InputError(f"--output: another merge is writing {output}. Name another folder.") from None
    with held:
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def _progress(size: int) -> Iterator[Callable[[int], None]]:
    from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn

    from truetune.cli.bars import ProgressBar

    with ProgressBar("Merging", BarColumn(), DownloadColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task("", total=size)
        yield lambda done: bar.advance(task, done)
