"""Parses a line that is wholly `name:number` pairs between dashes, as in `step:3 - val/math-500/reward/mean@4:0.2`."""

import re
from typing import Any

from truetune.signals.parsing.quantities import read_cell

SEPARATOR = " - "
OPENING = re.compile(r"step:\d+ - [^:]{1,300}:\S")


def parse_pairs(text: str) -> dict[str, Any] | None:
    """Returns the pairs, with each name whole whatever digits it has, or None if the line has anything else."""
    record: dict[str, Any] = {}
    for pair in text.split(SEPARATOR):
        name, _, value = pair.rpartition(":")
        try:
            record[name] = int(value) if value.isdecimal() else float(value)
        except ValueError:  # such as np.float64(0.5)
            if not read_cell(record, name, value):
                return None
    return None if "" in record else record
