"""What `check` shows of the data and the memory: sample rows, a histogram, and the estimate."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from truetune.data.examples import Example
from truetune.data.index import SplitIndex
from truetune.data.plan import evenly_spaced
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import quote
from truetune.preflight.memory import GIB, MemoryEstimate

BARS, BAR_WIDTH = 8, 40
SHOWN = 160  # characters from each end of a longer stretch
STRETCHES = 12


def samples(index: SplitIndex, tokenizer: RowTokenizer, count: int) -> Iterator[str]:
    """Yields lines that show evenly spaced examples, decoded from the very tokens that would be trained on."""
    if count:
        yield "samples, with the supervised tokens in ⟦ ⟧:"
    for position in evenly_spaced(index.examples, count).rows.tolist():
        example = index.example_at(position, tokenizer)
        yield f"  {index.where(position)}, id {quote(example.id)}"
        yield from (f"    image {quote(image.path, 300)}: {image.count} tokens" for image in example.images)
        for label, each in zip(
            ["chosen:   ", "rejected: "] if example.alternatives else [""], example.sequences, strict=True
        ):
            yield f"    {label}{_marked(each, tokenizer)}"


def _marked(example: Example, tokenizer: RowTokenizer) -> str:
    def shown(tokens: list[int]) -> str:
        if not (example.images and (processor := tokenizer.processors[0])):
            return _visible(tokenizer.decode(tokens))
        runs = [(is_image, list(some)) for is_image, some in groupby(tokens, lambda x: x == processor.placeholder)]
        return _visible(
            "".join(f"[{len(x)} image tokens]" if is_image else tokenizer.decode(x) for is_image, x in runs)
        )

    if "question" in example.loss_inputs:
        return f"{shown(example.tokens[:-1].tolist())}⟦the model's own answer⟧"
    if head := tokenizer.head:
        target = _visible(head.labels[example.tokens[-1]]) if head.labels else "a score"
        return f"{shown(example.tokens[:-1].tolist())}⟦{target}⟧"
    stretches = ["(a bad answer) "] if example.loss_inputs.get("good") is False else []
    for supervised, pairs in groupby(
        zip(example.tokens.tolist(), example.supervised, strict=True), lambda pair: pair[1]
    ):
        text = shown([token for token, _ in pairs])
        stretches.append(f"⟦{text}⟧" if supervised else text)
    return "".join(stretches[:STRETCHES]) + (" […]" if len(stretches) > STRETCHES else "")


def _visible(text: str) -> str:
    """Returns the text on one line, with no control codes, and none of our own marks."""
    if len(text) > 3 * SHOWN:
        text = f"{text[:SHOWN]} […{len(text) - 2 * SHOWN} characters…] {text[-SHOWN:]}"
    return "".join(char if char.isprintable() and char not in "⟦⟧\\" else ascii(char)[1:-1] for char in text)


def histogram(lengths: np.ndarray) -> Iterator[str]:
    low, high = int(lengths.min()), int(lengths.max())
    step = (high - low) // BARS + 1
    counts = np.bincount((lengths - low) // step)
    for bar, count in enumerate(counts):
        span = f"{low + bar * step}-{min(high, low + (bar + 1) * step - 1)}"
        yield f"  {span:>13} {count:>8} {'█' * int(np.ceil(count / counts.max() * BAR_WIDTH))}".rstrip()


def memory(estimate: MemoryEstimate) -> Iterator[str]:
    where = "GPU memory; never measured on a GPU" if estimate.device == "cuda" else "resident memory"
    yield f"estimated peak memory per worker: {_gib(estimate.peak)} ({where})"
    yield from (f"  {name:<24} {_gib(size)}" for name, size in estimate.parts.items())


def memory_warnings(estimate: MemoryEstimate, given_gib: float | None) -> Iterator[str]:
    room = estimate.room() if given_gib is None else given_gib * GIB
    if room is None or estimate.peak <= room:
        return
    here = f" on this machine, with {estimate.workers} of them" if given_gib is None else ""
    changes = [f"{change} ({_gib(peak)})" for change, peak in estimate.remedies()]
    changes += ["a lower cluster.workers"] if here and estimate.device == "cpu" and estimate.workers > 1 else []
    yield (
        f"The job may not fit: a worker needs about {_gib(estimate.peak)} and has {_gib(room)}{here}. "
        f"Try {'; '.join([*changes, 'a smaller model.name'])}."
    )


def _gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"
