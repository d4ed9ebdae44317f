"""Follows a local store that was moved with its project. MLflow keeps the absolute address of every artifact."""

import sqlite3
from contextlib import closing
from pathlib import Path

ARTIFACTS = "mlartifacts"  # beside the database
ADDRESSES = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


def follow_move(database: Path) -> None:
    """Points the store at the artifacts that are beside it now, if it points at a like folder somewhere else."""
    here = database.with_name(ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database, timeout=30)) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for old in {found for (found,) in store.execute(query, [f"file://%/{ARTIFACTS}"])} - {here}:
            # If the database came alone, what it has on record is still in the old place.
            for table in ADDRESSES if database.with_name(ARTIFACTS).is_dir() else ["experiments"]:
                for column in ADDRESSES[table]:
                    moved, is_old = (
                        f":here || substr({column}, length(:old) + 1)",
                        f"instr({column} || '/', :old || '/') = 1",
                    )
                    store.execute(f"UPDATE {table} SET {column} = {moved} WHERE {is_old}", {"here": here, "old": old})
