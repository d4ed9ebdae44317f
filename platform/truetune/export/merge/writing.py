"""Writes a merged model, and how it was made: merge.log for people, merge_metadata.json for programs."""

import functools
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal
from threadpoolctl import threadpool_limits

from truetune.export.merge.adapters import Adapter
from truetune.export.merge.changes import Product
from truetune.export.merge.merging import Merge
from truetune.export.merge.quantisation import quantisation_in
from truetune.export.merge.tensors import Rounding, merged_block
from truetune.export.stored import blocks
from truetune.export.writer import SHARD_BYTES, split_into_files, write_model
from truetune.job.hashes import hash_file
from truetune.job.model_files import public_name
from truetune.storage.location import files_in
from truetune.storage.tensor_files import OutputTensor
from truetune.threads import in_order

FORMAT_VERSION = 1
METADATA, LOG = "merge_metadata.json", "merge.log"


@dataclass(frozen=True)
class MergeReport:
    lines: list[str]
    warnings: list[str]  # those that only the writing could show
    overflows: int  # the values that were too large for the dtype


def write_merge(
    merge: Merge,
    folder: Path,
    shard_bytes: int = SHARD_BYTES,
    product: Product = np.matmul,
    advance: Callable[[int], None] = lambda size: None,
) -> MergeReport:
    """Writes the merged model into an empty folder. It calls `advance` with the bytes of each block."""
    rounding = Rounding()

    def contents(outputs: list[OutputTensor]) -> Iterator[np.ndarray]:
        nonlocal rounding
        work = (
            functools.partial(merged_block, merge.recipes[output.name], output.dtype, rows, product)
            for output in outputs
            for rows in blocks(output.shape)
        )
        for block, lost in in_order(lambda compute: compute(), work):
            rounding += lost
            yield block
            advance(block.nbytes)

    # With one thread for each product, no number depends on how many cores there are.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as pool:
        inputs = pool.submit(merge.input_hashes)
        hashes = write_model(folder, split_into_files(merge.outputs, shard_bytes), contents, merge.assets)
        return _write_report(merge, folder, inputs.result(), hashes, rounding)


def _write_report(merge: Merge, folder: Path, inputs: Any, hashes: dict[str, str], rounding: Rounding) -> MergeReport:
    """Writes merge.log and merge_metadata.json. `hashes` are of the files that were hashed as they were written."""
    files = files_in(folder)
    base = merge.base
    public = functools.partial(_without_local_paths, merge)
    warnings = list(_warnings(rounding, merge.dtype))
    metadata: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "base_model": public(base.name),
        "base_revision": base.revision,
        "adapters_merged": [public(adapter.name) for adapter in merge.adapters],
        "adapter_count": len(merge.adapters),
        "dtype": merge.dtype,
        "parameters": sum(math.prod(output.shape) for output in merge.outputs),
        "size_bytes": sum(path.stat().st_size for path in files.values()),
        "update_lost": rounding.lost,
        "overflows": rounding.overflows,
        "warnings": list(map(public, merge.warnings + warnings)),
        "merge_time_seconds": round(time.monotonic() - merge.started, 3),
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "input_sha256": inputs,
        "output_sha256": {file: hashes.get(file) or hash_file(files[file]) for file in sorted(files)},
    }
    lines = [f"base model: {base.name}" + (f" at {base.revision}" if base.revision else "")]
    lines += [line for number, adapter in enumerate(merge.adapters, 1) for line in _described(number, adapter)]
    lines += [f"config: {key} is now {json.dumps(value)}" for key, value in merge.changes.items() if key != "dtype"]
    lines += [
        f"tokenizer: from {(merge.tokenizer_from or base).name}",
        f"parameters: {metadata['parameters']:,} in {merge.dtype}",
        f"size on disk: {decimal(metadata['size_bytes'])}",
        f"rounding lost {rounding.lost:.1%} of the update",
    ]
    text = "".join(f"{line}\n" for line in [*lines, *(f"Warning: {each}" for each in metadata["warnings"])])
    (folder / LOG).write_text(public(text), "utf-8", "backslashreplace")
    (folder / METADATA).write_text(json.dumps(metadata, indent=2) + "\n")
    return MergeReport(lines, warnings, rounding.overflows)


def _without_local_paths(merge: Merge, text: str) -> str:
    """Returns the text with each input's absolute path cut to its last name, since the output goes to other people."""
    names = {merge.base.name, *(name for x in merge.adapters for name in (x.name, x.settings.base_model_name_or_path))}
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = text.replace(name, public_name(name))
    return text


def _described(number: int, adapter: Adapter) -> Iterator[str]:
    settings = adapter.settings
    flags = [name for name, is_on in (("DoRA", settings.use_dora), ("rsLoRA", settings.use_rslora)) if is_on]
    flags += [
        f"{key} {json.dumps(value)}" for key in ("rank_pattern", "alpha_pattern") if (value := getattr(settings, key))
    ]
    yield f"adapter {number}: {adapter.name}"
    yield "  " + ", ".join([f"rank {settings.r}", f"alpha {settings.lora_alpha}", *flags])
    if number == 1 and (note := quantisation_in(adapter.folder)):
        yield f"  trained against the base in {note.quantize}, and merged into the {note.merge_into} base"
    kinds = {
        "modules": [module.rpartition(".")[2] for module, _ in adapter.factors],
        "trained tokens in": [module.rpartition(".")[2] for module in adapter.tokens],
        "whole tensors": [".".join(name.split(".")[-2:]) for name in adapter.in_place | adapter.copies],
    }
    for kind, names in kinds.items():
        if names:
            yield f"  {kind}: " + ", ".join(f"{name} ({count})" for name, count in sorted(Counter(names).items()))


def _warnings(rounding: Rounding, dtype: str) -> Iterator[str]:
    if rounding.overflows:
        yield (
            f"{rounding.overflows:,} values overflow {dtype}, and were cut to its largest. "
            "Use `truetune merge` with --dtype bf16 or fp32."
        )
