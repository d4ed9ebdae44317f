"""Formats events, and a log's summary with its plots of loss and reward, for `truetune logs`."""

import string
import time
from collections.abc import Iterator
from itertools import cycle

from truetune.errors import counted, printable, quote
from truetune.signals.digest import LOSSES, REWARDS, Digest, Series, is_reward
from truetune.signals.event import Event

WIDTH, HEIGHT, PROBLEMS, METRICS = 64, 10, 8, 12
MARKS = dict(zip(LOSSES, "•o+x", strict=True)) | dict(zip(REWARDS, "•o+x", strict=True))


def describe_event(event: Event) -> str:
    data = {name: value for name, value in event.data.items() if name != "raw_message" or not event.has_metrics}
    values = (
        f"{_printable(name)}={f'{value:.6g}' if isinstance(value, float) else quote(value, 300)}"
        for name, value in data.items()
    )
    clock = time.strftime("%H:%M:%S", time.localtime(min(max(event.timestamp, 0), 2**33)))
    return f"{clock} {_printable(event.event_type):<13} {' '.join(values)}"


def describe_log(digest: Digest) -> Iterator[str]:
    kinds = ", ".join(f"{count:,} {_printable(kind)}" for kind, count in digest.kinds.most_common(METRICS))
    yield f"{digest.kinds.total():,} events: {kinds or 'none'}"
    curves = {name: series for name, series in digest.curves.items() if series.count}
    for of_rewards in (True, False):
        if group := {name: series for name, series in curves.items() if is_reward(name) == of_rewards}:
            yield from _describe_curves(group, of_rewards)
    if not curves:
        yield "No loss was found, and no reward. --events shows how each line was read."
    if mixed := [_printable(name) for name, series in curves.items() if series.returns]:
        yield f"Steps repeat in {', '.join(mixed)}: the log holds a resume, or several runs or workers."
    if others := [f"{_printable(name)} {value:.5g}" for name, value in digest.latest.items() if name not in curves]:
        more = ", ..." if len(others) > METRICS else ""
        yield "latest: " + ", ".join(others[:METRICS]) + more
    for problem in digest.problems[:PROBLEMS]:
        where = "" if problem.step is None else f" at step {problem.step}"
        times = f", {problem.count:,} times" if problem.count > 1 else ""
        yield f"{problem.kind}{where}{times}: {_printable(problem.message, 160)}"
    if len(digest.problems) > PROBLEMS:
        yield "There are more; --events shows them all."


def _describe_curves(curves: dict[str, Series], are_rewards: bool) -> Iterator[str]:
    """Yields a line for each curve, and then one plot of them all."""
    letters = cycle(string.ascii_uppercase)
    marks = {name: MARKS.get(name) or next(letters) for name in curves}
    for name, series in curves.items():
        word, extreme = ("greatest", series.greatest) if are_rewards else ("least", series.least)
        assert extreme
        size = counted(series.count, "point")
        first, last, best = (f"{value:.5g} at step {step}" for step, value in (series.points[0], series.last, extreme))
        yield f"{marks[name]} {_printable(name, 200)}: {size}, from {first} to {last}; {word} {best}"
    yield from _plot(curves, marks)


def _plot(curves: dict[str, Series], marks: dict[str, str]) -> Iterator[str]:
    drawn = [(marks[name], *point) for name, series in curves.items() for point in (*series.points, series.last)]
    _, steps, values = zip(*drawn, strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    rows = [[" "] * WIDTH for _ in range(HEIGHT)]
    for mark, step, value in drawn:
        share = (high / 2 - value / 2) / ((high / 2 - low / 2) or 1)
        rows[round(share * (HEIGHT - 1))][round((step - first) / ((last - first) or 1) * (WIDTH - 1))] = mark
    for number, row in enumerate(rows):
        label = f"{high:.4g}" if number == 0 else f"{low:.4g}" if number == HEIGHT - 1 else ""
        yield f"{label:>10} │{''.join(row)}".rstrip()
    yield f"{'':>10} └{'─' * WIDTH}"
    yield f"{'':>12}{first:<{WIDTH // 2}}{f'step {last}':>{WIDTH // 2}}"


def _printable(text: str, limit: int = 60) -> str:
    escaped = printable(text[:limit])
    return f"{escaped}..." if len(text) > limit else escaped
