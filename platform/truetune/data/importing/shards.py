"""Chooses the files of one split among those of a folder or of a data set on the hub."""

import re
from collections.abc import Collection, Iterable
from itertools import count
from mimetypes import guess_type
from pathlib import PurePosixPath

from truetune.data.importing.readers.formats import SUFFIXES, suffix_of
from truetune.data.importing.source_row import Notes, ReadOptions
from truetune.errors import InputError, quote

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "devset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"], "test"),
}
_NOT_DATA = re.compile(
    r"(.*/)?(\..*|_[^./]*|dataset_(infos?|dict)\.json|(readme|licen[cs]e|notice)(\.(md|txt|rst))?)", re.I
)
_SET_ASIDE = re.compile(r"(.*/)?(_.*|source(\.md|\.txt)?)", re.I)  # seldom data, so they are only listed
_NUMBERING = re.compile(r"[-_. ]*((part|shard|chunk|batch|of)[-_. ]*)?\d+")
_SHARD = re.compile(r"(.*?)[-_.]?(\d+)[-_]of[-_](\d+)(?![^\W_]).*")
# A number with no total counts shards if a word says so, or if it is padded as no year or month is.
_PART = re.compile(r"(.*?(?:(?:part|shard|chunk|train|test|val|validation)[-_.]?|(?<!\d)(?=00\d)))(\d{1,6})(?!\d)[^/]*")
ALL = "all"  # as --split, it takes files whatever their names say


def split_named(name: str) -> str | None:
    """Returns the split that a name such as data/test-00000.parquet or test_sft belongs to, if it says."""
    words = re.findall("[a-z]+", name.casefold())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def says_split(name: str, split: str) -> bool:
    """Returns whether a file's name, or that of a folder above it, is the split's or another word for it."""
    wanted = split.casefold()
    return any(
        wanted in (part, _spelled(part)) or split_named(part) == SPLIT_WORDS.get(wanted, wanted)
        for part in PurePosixPath(name.casefold()).parts
    )


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts names with their numbers by value, so that part-2 comes before part-10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda number: number[0].zfill(20), name), name))


def choose_shards(
    where: str, names: list[str], subset: str | None, reading: ReadOptions, notes: Notes, declared: Collection[str] = ()
) -> list[str]:
    """Returns the data files of the split that is asked for, in order. It never mixes splits, subsets or formats.

    `declared` are the names of folders that are known to be splits.
    """
    names = in_order(name for name in names if not _NOT_DATA.fullmatch(name))
    if subset and not (names := [name for name in names if subset in PurePosixPath(name).parts[:-1]]):
        raise InputError(f"--subset: {where} has no folder {quote(subset)} with files. Correct the name.")
    present, names = names, [name for name in names if not _SET_ASIDE.fullmatch(name)]
    formats = {name: SUFFIXES.get(suffix_of(name)) for name in names}
    data = [name for name in names if formats[name] not in (None, "txt")] or [name for name in names if formats[name]]
    if reading.format:
        data = [name for name in names if formats[name] == reading.format] or names
    if not data:
        raise InputError(f"{where}: holds no file of a known format. Name the files, and pass --format.")
    # The words in the name of a text file are those of its title.
    chosen = _of_split(where, data, reading.split, declared) if reading.split or formats[data[0]] != "txt" else data
    if len(kinds := sorted({str(formats[name]) for name in chosen})) > 1 and not reading.format:
        raise InputError(f"{where}: holds files of several formats. Choose one with --format {'|'.join(kinds)}.")
    folders = sorted({PurePosixPath(name).parts[0] for name in chosen if split_named(name.partition("/")[2])})
    if len(folders) > 1 and not subset:
        raise InputError(f"{where}: has several subsets. Pass --subset with one of {quote(folders, 300)}.")
    refuse_missing_shards(where, chosen, reading)
    is_for_images = any(PurePosixPath(name).stem == "metadata" for name in chosen)  # whose rows name the pictures
    unread = (name for name in present if not (is_for_images and str(guess_type(name)[0]).startswith("image/")))
    if left := sorted(set(unread) - set(chosen)):
        notes.warn(f"left in {where}", f"{where}: {len(left)} other files were not read: {quote(left, 200)}.")
    return chosen


def refuse_missing_shards(where: str, names: list[str], reading: ReadOptions) -> None:
    """Raises if files such as a-00001-of-00004 aren't all there, or if part-0, part-1 and so on have a gap."""
    if reading.missing_shards:
        return
    series: dict[tuple[str, int], set[int]] = {}  # the numbers that are there, by their stem and any total
    for name in names:
        folder, slash, file = name.rpartition("/")
        if match := _SHARD.fullmatch(file):
            series.setdefault((folder + slash + match[1], int(match[3])), set()).add(int(match[2]))
        elif match := _PART.fullmatch(file):
            series.setdefault((folder + slash + match[1], 0), set()).add(int(match[2]))
    for (stem, total), numbers in series.items():
        expected = total or max(numbers) + (0 in numbers)
        # With no total, numbers that are mostly absent count something else, such as years.
        if len(numbers) < expected and (total or expected < 2 * len(numbers)):
            first = 0 if 0 in numbers or (total not in numbers and any("-of-0" in name for name in names)) else 1
            missing = next(number for number in count(first) if number not in numbers)
            raise InputError(
                f"{where}: has {len(numbers)} of the {expected} shards of {quote(stem)}, and lacks number {missing}. "
                "Fetch the rest; or, to take only these, pass --allow-missing-shards."
            )


def _of_split(where: str, names: list[str], split: str | None, declared: Collection[str]) -> list[str]:
    """Returns the files of `split`, or of train. Files whose names say no split are all one."""
    own = {name: _own_split(name, declared) for name in names}
    splits, wanted = sorted({each for each in own.values() if each}), (split or "train").casefold()
    if wanted in splits:
        return [name for name in names if own[name] == wanted]
    if wanted == ALL:
        return names
    alike = [each for each in splits if split_named(each) == SPLIT_WORDS.get(wanted, wanted)]
    if len(alike) == 1:
        return [name for name in names if own[name] == alike[0]]
    named = [name for name in names if split and not own[name] and says_split(name, split)]
    if named or not splits:
        return named or names
    raise InputError(
        f"{where}: has no split {quote(wanted)}. Pass --split with one of {quote(splits, 300)}, or name the files."
    )


def _own_split(name: str, declared: Collection[str]) -> str | None:
    """Returns a file's split as its name spells it: test_sft for data/test_sft-00000-of-00002.parquet."""
    parts = PurePosixPath(name).parts[::-1]
    found = [part.casefold() for part in parts if part in declared]
    return next(iter(found or [_spelled(part.casefold()) for part in parts if split_named(part)]), None)


def split_of_file(name: str) -> str | None:
    """Returns the split that a file's name or its folder's says: train, validation, test, or a shard's own word."""
    path = PurePosixPath(name.casefold())
    shard, folder = _SHARD.fullmatch(path.name), SPLIT_WORDS.get(path.parent.name)
    if shard and (split_named(shard[1]) or not folder):
        return SPLIT_WORDS.get(shard[1], shard[1]) or None
    if SUFFIXES.get(suffix_of(path.name)) == "txt":  # the other words are those of its title
        return SPLIT_WORDS.get(re.split(r"[-_.]", _spelled(path.name))[-1], folder)
    return split_named(path.name) or folder


def is_plainly_test(name: str) -> bool:
    """Returns whether a file's name begins or ends with a word that can only mean the test split."""
    words = re.findall("[a-z]+", _spelled(name.casefold()))
    return bool({*words[:1], *words[-1:]} & {"test", "testset", "holdout", "heldout"})


def _spelled(part: str) -> str:
    """Returns a file's or a folder's name without its suffixes and its numbers."""
    if match := _SHARD.fullmatch(part):
        return match[1]
    stem = part.rpartition(f".{suffix_of(part)}")[0] if suffix_of(part) in SUFFIXES else part
    return _NUMBERING.sub("", stem).strip("-_. ")
