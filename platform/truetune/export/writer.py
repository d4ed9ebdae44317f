"""Writes a model's folder, trained or merged: safetensors files a block at a time, and the files beside them."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from truetune.export.assets import ModelAssets
from truetune.export.stored import Stored
from truetune.storage.tensor_files import (
    INDEX,
    SINGLE,
    OutputTensor,
    cut_into_parts,
    encode_header,
    encode_index,
)

SHARD_BYTES = 5 * 10**9


def kept_in_fp32(stored: Sequence[Stored]) -> set[str]:
    """Returns the names of the few tensors that a 16-bit model keeps in fp32 on purpose."""
    sizes = Counter[str]()
    for tensor in stored:
        sizes[tensor.dtype] += tensor.size
    return {tensor.name for tensor in stored if tensor.dtype == "F32" and sizes["F16"] + sizes["BF16"] > sizes["F32"]}


def split_into_files(tensors: Iterable[OutputTensor], shard_bytes: int = SHARD_BYTES) -> dict[str, list[OutputTensor]]:
    """Returns each safetensors file's tensors, in the order that they are written."""
    by_name = sorted(tensors, key=lambda tensor: tensor.name)
    shards = cut_into_parts(by_name, lambda tensor: tensor.size, shard_bytes)
    for shard in shards:  # the widest types first, which leaves every tensor aligned
        shard.sort(key=lambda tensor: -tensor.size // max(1, math.prod(tensor.shape)))
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def write_model(
    folder: Path,
    files: dict[str, list[OutputTensor]],
    contents: Callable[[list[OutputTensor]], Iterable[np.ndarray]],
    assets: ModelAssets,
) -> dict[str, str]:
    """Writes the folder, and returns each weight file's SHA-256. `contents` yields a file's tensors, in any blocks."""
    hashes = {}
    for name, tensors in files.items():
        header = encode_header(tensors)
        digest = hashlib.sha256(header)
        with (folder / name).open("wb") as file, ThreadPoolExecutor(1, "hash") as thread:
            file.write(header)
            hashing = thread.submit(digest.update, b"")
            for block in contents(tensors):  # each is hashed while it is written and the next is made
                hashing.result()
                hashing = thread.submit(digest.update, block.data)
                file.write(block.data)
            hashing.result()
        hashes[name] = digest.hexdigest()
    if len(files) > 1:
        (folder / INDEX).write_text(encode_index(files))
    assets.write(folder)
    return hashes
