"""Renders a report as one HTML page that needs no network. The template escapes every text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from truetune.runs.report.answers import AnswerReview

WIDTH, HEIGHT, MOST_POINTS = 300, 120, 300  # of a curve's drawing


@dataclass(frozen=True)
class Chart:
    name: str
    points: dict[int, float]  # by step

    @property
    def drawn(self) -> dict[str, Any]:
        """The ends of both axes, and the line in the drawing's units. Many steps are drawn as the means of a few."""
        parts = np.array_split(np.array(sorted(self.points.items())), min(MOST_POINTS, len(self.points)))
        points = np.array([part.mean(0) for part in parts])
        low, high = points.min(0), points.max(0)
        shares = (points - low) / np.where(high > low, high - low, 1)
        line = " ".join(f"{x * WIDTH:.1f},{(1 - y) * HEIGHT:.1f}" for x, y in shares)
        return {"line": line, "first": min(self.points), "last": max(self.points), "low": low[1], "high": high[1]}


@dataclass(frozen=True)
class Spike:
    step: int
    message: str
    rows: list[dict[str, Any]]  # as `ShownRow.described`, with each one's `loss` for each token


@dataclass(frozen=True)
class Page:
    title: str
    verdict: str
    figures: Sequence[str]  # a line for each
    notes: Sequence[str] = ()  # on what the page lacks, and how to get it
    curves: Sequence[Chart] = ()
    reviews: Sequence[AnswerReview] = ()
    audit: dict[str, Any] = field(default_factory=dict)  # as `truetune audit --json` prints it
    spikes: Sequence[Spike] = ()

    def html(self) -> bytes:
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        page = templates.get_template("page.jinja").render(**vars(self), width=WIDTH, height=HEIGHT)
        return page.encode(errors="backslashreplace")
