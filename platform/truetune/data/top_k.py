"""How a teacher cache stores one example's top-k log-probabilities: a record for each target, then a checksum."""

import zlib
from dataclasses import dataclass

import numpy as np

from truetune.data.examples import Example
from truetune.errors import TruetuneError, quote

CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class TopKFormat:
    top_k: int
    vocabulary: int

    @property
    def record(self) -> np.dtype:
        ids, top = "<u2" if self.vocabulary <= 2**16 else "<u4", (self.top_k,)
        return np.dtype([("ids", ids, top), ("log_probs", "<f2", top), ("log_rest", "<f4"), ("loss", "<f4")])

    def encode(self, example: Example, records: np.ndarray) -> bytes:
        return records.tobytes() + _checksum(example, records.tobytes())

    def decode(self, example: Example) -> np.ndarray:
        """Returns the records that came with the example. One with no id is a sharded worker's filler."""
        if not example.id:
            return np.zeros(len(example.targets), self.record)
        entry = example.loss_inputs.get("teacher_top_k", b"")
        if not belongs_to(example, entry):
            raise TruetuneError(
                f"distill.cache: the entry of the example {quote(example.id)} changed or vanished during the run. "
                "Run the same command again, which repairs the cache and carries on."
            )
        return np.frombuffer(entry[:-CHECKSUM_BYTES], self.record)


def belongs_to(example: Example, entry: bytes | memoryview) -> bool:
    """Whether an entry is undamaged, and was made from this example's tokens."""
    return entry[-CHECKSUM_BYTES:] == _checksum(example, entry[:-CHECKSUM_BYTES])


def _checksum(example: Example, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(example.tokens.astype("<u4").tobytes())).to_bytes(CHECKSUM_BYTES, "little")
