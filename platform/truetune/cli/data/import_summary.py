"""Tells the user what `truetune data import` read, and which of the rows it took."""

from collections import Counter

from truetune.data.importing.conversion import Conversion, ImportOptions
from truetune.data.importing.readers.formats import format_of
from truetune.data.importing.source_row import Notes, SourceFile
from truetune.data.importing.writing import Division, Written
from truetune.errors import quote

SHOWN_LABELS = 200


def print_summary(options: ImportOptions, conversion: Conversion, notes: Notes, skipped: str | None) -> None:
    kinds: dict[str, list[SourceFile]] = {}
    for file, layout in conversion.layouts.items():
        kinds.setdefault(f"({format_of(file, options.reading)}) as {layout.name}", []).append(file)
    for kind, files in kinds.items():
        print(f"Read {files[0] if len(files) == 1 else f'{len(files)} files, {files[0]} to {files[-1]},'} {kind}.")
    if notes.unused:
        print(f"Not used: {', '.join(map(quote, sorted(notes.unused)[:40]))}.")
    if conversion.has_prompts:
        print("They have no target, so they are for `truetune data generate`, distill.on_policy and grpo.")
    if conversion.duplicates:
        fate = "dropped" if options.drop_duplicates else "kept (--drop-duplicates drops them)"
        print(f"{conversion.duplicates} duplicate rows were {fate}.")
    if skipped is not None:
        print(f"{conversion.left_out} rows were left out, and are listed in {skipped}.")
    if options.separator is None and any(conversion.separators.values()):
        print("A line break now ends each prompt, which would have run into its target; --separator chooses another.")


def print_taken(written: Written, division: Division) -> None:
    """Prints the size of a sample, and each split's rows by label if the targets are labels."""
    totals = sum(written.counts.values(), Counter[str]())
    if division.sample:
        print(f"Drew {totals.total()} of {written.read} rows, with --seed {division.seed}.")
    if not written.labels.are_labels:
        return
    labels = sorted(written.labels.counts, key=lambda label: (-totals[label], label))
    names = {label: quote(label) for label in labels[:SHOWN_LABELS]}
    title = f"{len(labels)} labels"
    width = max(map(len, [title, *names.values()]))
    headings = list(written.counts) if len(written.counts) > 1 else ["rows"]  # a lone file may be for a test
    print(title.ljust(width), *(f"{heading:>7}" for heading in headings))
    for label, name in names.items():
        print(name.ljust(width), *(f"{counts[label]:>7}" for counts in written.counts.values()))
    if rest := labels[SHOWN_LABELS:]:
        print("the rest".ljust(width), *(f"{sum(each[x] for x in rest):>7}" for each in written.counts.values()))


def note_limit(conversion: Conversion, written: Written, notes: Notes) -> None:
    """Says that --limit left rows out, and how many labels went with them."""
    if not conversion.is_cut_short:
        return
    own, found = written.labels, ""
    if own.is_possible and (ahead := conversion.labels_ahead()).are_labels and ahead.counts.keys() - own.counts.keys():
        found = (
            f" They have only {len(own.counts)} of the {len(ahead.counts)} labels "
            f"in the first {ahead.counts.total()} rows."
        )
    notes.warn(
        "limit",
        f"--limit took the first {written.read} rows, and there are more.{found} "
        f"If the file is sorted, --sample {written.read} in its place draws from all of it.",
    )
