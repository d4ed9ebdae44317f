"""`truetune cache`: shows the caches' entries, and deletes them."""

import time
from collections.abc import Sequence

from rich.filesize import decimal

from truetune.cli.runs.listing import table
from truetune.errors import InputError, quote, refusing
from truetune.runs.caches import KINDS, CacheEntry, entries_in, own_entries
from truetune.storage import usage
from truetune.storage.location import locate

USUAL_CACHES = ["runs/teacher-cache", "runs/image-cache"]
PRUNE_AFTER_DAYS = 30
DAY_S = 24 * 3600


def show_caches(folders: list[str], kinds: list[str], older_than: float | None, prune: bool) -> None:
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise InputError(f"--kind: there is no cache of {quote(unknown[0])}. Choose from {', '.join(KINDS)}.")
    if missing := [name for name in folders if not locate(name).is_dir()]:
        raise InputError(f"{missing[0]}: is not a folder. Name a job's data.cache or distill.cache.")
    named = [entry for name in dict.fromkeys(folders or USUAL_CACHES) for entry in entries_in(locate(name))]
    entries = [entry for entry in [*([] if folders else own_entries()), *named] if entry.kind in (kinds or KINDS)]
    entries.sort(key=lambda entry: (KINDS.index(entry.kind), entry.used))
    if older_than is None:
        older_than = PRUNE_AFTER_DAYS if prune else 0
    chosen = [entry for entry in entries if _days_unused(entry) >= older_than]
    if prune:
        chosen = [entry for entry in chosen if _delete(entry)]
    rows: list[Sequence[object]] = [("kind", "size", "files", "days unused", "path")]
    for entry in chosen:
        unused = "in use" if entry.is_in_use else f"{_days_unused(entry):.1f}"
        rows.append((entry.kind, decimal(entry.size), entry.files, unused, entry.path))
    if chosen:
        print(table(rows))
    size = decimal(sum(entry.size for entry in chosen))
    print(f"{'Deleted ' if prune else ''}{len(chosen)} of {len(entries)} entries, {size}.")
    if prune and len(chosen) < len(entries):
        recently = f", or were used in the last {older_than:g} days (see --older-than)" if older_than else ""
        print(f"The others are in use{recently}.")


def _days_unused(entry: CacheEntry) -> float:
    return 0 if entry.is_in_use else max(0, time.time() - entry.used) / DAY_S


def _delete(entry: CacheEntry) -> bool:
    """Deletes an entry unless a command is using it, and returns whether it did."""
    with refusing(f"{entry.path}: can't be deleted", "Check its permissions.", OSError):
        return usage.delete_if_unused(entry.path)
