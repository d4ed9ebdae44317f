"""A run that has learnt to name a sentence's animal, from a table in which a few rows are wrong."""

import csv
import random
from types import SimpleNamespace

import pytest

from tests import sessions, tiny
from tests.commands import truetune

ANIMALS = ("cat", "dog", "hill")
MARKUP = '</dd><script>document.title = "run"</script><img src=x>'


@pytest.fixture(scope="session")
def flawed(tmp_path_factory):
    """`wrong` has the lines of the table whose label is flipped. Rows that end in "house" have their own."""
    folder, draw = tmp_path_factory.mktemp("flawed"), random.Random(0)
    fillers = [word for word in tiny.WORDS if word not in (*ANIMALS, "house", "river")]
    table = [
        [" ".join([*draw.choices(fillers, k=4), ANIMALS[n % 3]]), ANIMALS[n % 3], "even" if n % 2 else MARKUP]
        for n in range(300)
    ]
    table += [[f"{' '.join(draw.choices(fillers, k=4))} house", "river", "even"] for _ in range(40)]
    wrong = [7, 58, 113, 204, 290]
    for at in wrong:
        table[at][1] = ANIMALS[(at + 1) % 3]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "label", "source"], *table, [table[0][0].upper(), "dog", "even"]])
    model = tiny.save_model(folder / "model", spread=0.05)
    outputs = "--output", folder / "train.jsonl", "--val-output", folder / "val.jsonl", "--job", folder / "job.yaml"
    truetune(
        "data",
        "import",
        folder / "table.csv",
        "--prompt",
        "{text}",
        "--separator",
        "",
        "--target",
        " {label}",
        "--keep",
        "source",
        "--model",
        model,
        *outputs,
    )
    settings = (
        "lora=null",
        "train.learning_rate=0.01",
        "train.epochs=3",
        "train.lr_scheduler=cosine",
        "train.checkpoint_every=35",
        f"output={folder}/run",
    )
    with sessions.OPEN:
        run, _ = sessions.finish(folder / "job.yaml", *settings, f"mlflow.tracking_uri=sqlite:///{folder}/mlflow.db")
    return SimpleNamespace(
        run=run, folder=folder, wrong={f"{folder}/table.csv line {at + 2}" for at in wrong}, settings=settings
    )
