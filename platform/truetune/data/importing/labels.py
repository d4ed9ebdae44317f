"""Tells whether an import's targets are labels, such as intents or sentiments, and counts them."""

from collections import Counter
from collections.abc import Iterable

from truetune.data.rows import Row

MAX_LABELS = 2000
MAX_LENGTH = 100  # characters


def label_of(row: Row) -> str | None:
    """Returns the row's one answer without the spaces around it, if that is short enough for a label."""
    target = row.target
    if row.conversation and not row.is_prompt:
        target = row.conversation.messages[-1].get("content") or ""
    label = target.strip()
    return label if 0 < len(label) <= MAX_LENGTH and not (row.is_text or row.rejected or row.good is not None) else None


class LabelCounts:
    """Counts rows by their labels, until a row has none or there are too many."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.counts = Counter[str]()
        self.is_possible = True
        for row in rows:
            self.add(row)
            if not self.is_possible:
                break

    def add(self, row: Row) -> str:
        """Counts a row, and returns its label. That is empty once the targets can't be labels."""
        label = label_of(row) if self.is_possible else None
        if label is None or len(self.counts) > MAX_LABELS:
            self.is_possible = False
            return ""
        self.counts[label] += 1
        return label

    @property
    def are_labels(self) -> bool:
        """Whether the targets repeat as labels do: 3 rows for each on average, and at most a tenth of rows alone."""
        rows, alone = self.counts.total(), sum(count == 1 for count in self.counts.values())
        return self.is_possible and 1 < len(self.counts) <= rows / 3 and alone <= rows / 10
