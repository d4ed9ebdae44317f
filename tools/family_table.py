"""Writes the table of families in docs/models.md, which `tests/model/test_families.py` holds to the truth."""

import re
import tempfile
from pathlib import Path

from tests import families, sessions, tiny
from tests.commands import ROOT
from truetune.model.weights.architecture import carried_weights, expert_stacks, text_body

PAGE, HEADER = ROOT / "docs" / "models.md", "| path | fused | has | `model_type` |\n| --- | --- | --- | --- |\n"
TABLE = re.compile(re.escape(HEADER) + r"((?:\|.*\n)*)")
FUSED = {"norm": "RMSNorm", "rotation": "Attention", "gate": "MLP"}  # by the layer whose `forward` is replaced
PATHS = ["fast", "unshared", "unpacked", "plain"]


def row_of(session):
    model = session.trainer.model.module
    replaced = [type(module).__name__ for module in text_body(model).modules() if "forward" in vars(module)]
    fused = [name for name, kind in FUSED.items() if any(each.endswith(kind) for each in replaced)]
    has = {"experts": list(expert_stacks(model)), "a tower": carried_weights(model)}
    return session.environment["path"], ", ".join(fused), ", ".join(filter(has.get, has))


def documented():
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.search(PAGE.read_text())[1].splitlines()]
    return {family: tuple(row[:-1]) for row in rows for family in row[-1].split(", ")}


def main():
    rows = {}
    for family in sorted(families.FAMILIES):
        with tempfile.TemporaryDirectory() as folder, sessions.OPEN:
            model = families.save_model(Path(folder) / "model", family)
            session = sessions.fresh(tiny.write_job(Path(folder), model, tiny.rows(2)), "cluster.gpus_per_worker=0")
            rows.setdefault(row_of(session), []).append(family)
    order = sorted(rows, key=lambda row: (PATHS.index(row[0]), -len(row[1]), row))
    lines = "".join(f"| {' | '.join(row)} | {', '.join(rows[row])} |\n" for row in order)
    PAGE.write_text(TABLE.sub(lambda _: HEADER + lines, PAGE.read_text()))


if __name__ == "__main__":
    main()
