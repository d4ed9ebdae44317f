"""Follows a local store that was moved with its project. MLflow keeps the absolute address of every artifact."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.request import url2pathname

ARTIFACTS = "mlartifacts"  # beside the database
ADDRESSES = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


def follow_move(database: Path) -> None:
    """Points the store at the artifacts that are beside it now, if it points at those of its former place."""
    here = database.with_name(ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database, timeout=30)) as store, store:
        # Truetune's own experiments have a tag.
        query = "SELECT artifact_location FROM experiments NATURAL JOIN experiment_tags WHERE artifact_location LIKE ?"
        for old in {found for (found,) in store.execute(query, [f"file://%/{ARTIFACTS}"])} - {here}:
            there = Path(url2pathname(old.removeprefix("file://")))
            if there.exists() and not there.with_name(database.name).exists():  # no copy's origin: its user chose it
                continue
            # If the database came alone, what it has on record is still in the old place.
            for table in ADDRESSES if database.with_name(ARTIFACTS).is_dir() else ["experiments"]:
                for column in ADDRESSES[table]:
                    moved, is_old = (
                        f":here || substr({column}, length(:old) + 1)",
                        f"instr({column} || '/', :old || '/') = 1",
                    )
                    store.execute(f"UPDATE {table} SET {column} = {moved} WHERE {is_old}", {"here": here, "old": old})
