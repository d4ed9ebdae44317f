"""Goes by the splits that the names of files say, so that held-out rows don't reach a train manifest unseen."""

from truetune.data.importing.shards import ALL, SPLIT_WORDS, is_plainly_test, split_named, split_of_file
from truetune.data.importing.source_row import Notes, SourceFile
from truetune.errors import InputError, quote


def of_one_split(where: str, files: list[SourceFile], split: str | None, notes: Notes) -> list[SourceFile]:
    """Returns the files of `split`, where the names of those that the user listed say several splits.

    Beside such files, one whose name says no split is for training.
    """
    own = {file: split_of_file(file.label) or "train" for file in files if file.is_loose}
    splits = sorted(set(own.values()))
    wanted = (split or "").casefold()
    if len(splits) < 2 or wanted == ALL or not any(split_named(split_of_file(file.label) or "") for file in own):
        return files
    alike = [each for each in splits if each == wanted or split_named(each) == SPLIT_WORDS.get(wanted, wanted)]
    if wanted not in splits and len(alike) != 1:
        raise InputError(
            f"{where}: by their names, the files are of several splits. "
            f"Pass --split with one of {quote(splits, 300)}; or, to mix them, --split {ALL}."
        )
    chosen = wanted if wanted in splits else alike[0]
    left = [file.label for file in own if own[file] != chosen]
    notes.warn(f"left in {where}", f"{where}: {len(left)} other files were not read: {quote(left, 200)}.")
    return [file for file in files if own.get(file, chosen) == chosen]


def split_to_read(files: list[SourceFile], split: str | None, is_for_training: bool, notes: Notes) -> str | None:
    """Returns the split that the rows are read as: the one that was asked for, or test if the files are named so."""
    if split:
        return None if split.casefold() == ALL and not any(file.is_listed for file in files) else split
    tests = [file for file in files if not file.is_listed and split_named(split_of_file(file.label) or "") == "test"]
    if not tests:
        return None
    otherwise = "To train on it pass --split train, or to validate on it --split validation."
    if is_for_training or tests != files or not all(is_plainly_test(file.name) for file in tests):
        raise InputError(
            f"{tests[0]}: by its name, it is held-out data. "
            f"If so, import it alone and for no job, with --split test. {otherwise}"
        )
    notes.warn("test", f"By its name, {tests[0]} is held-out data, so its rows are marked for eval alone. {otherwise}")
    return "test"
