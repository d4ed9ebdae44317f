"""What a command learns of the models that it is to ask, and of its rows, before it loads any weights."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from truetune.data.manifest import Chunk, Manifest, open_manifest
from truetune.data.prompting import Prompting, prompting_in
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.question import Question
from truetune.errors import InputError, ManifestError
from truetune.evaluation.evaluator import Candidate, encode
from truetune.evaluation.questions import usual_room
from truetune.evaluation.scoring.scorers import Scorers
from truetune.evaluation.task import Task
from truetune.job.hashes import hash_file
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import read_template
from truetune.job.pins import manifest_at, unreadable
from truetune.job.schema import Data, ManifestPin
from truetune.preflight.model_info import read_model_info
from truetune.preflight.named_models import find_named, run_of


def open_unpinned(path: str) -> Manifest:
    try:
        return open_manifest("val", ManifestPin(path=path, sha256=hash_file(manifest_at(path))), None)
    except OSError as error:
        raise unreadable("--data", path, error) from None


def rows_of(chunks: Sequence[Chunk]) -> Iterator[tuple[str, Row]]:
    """Yields each row, held out or not, with its place."""
    for chunk in chunks:
        for number, line in enumerate(chunk.lines(), chunk.first_line):
            try:
                yield f"{chunk.path} line {number}", parse_row(line, None)
            except RowError as error:
                raise ManifestError(f"{chunk.path} line {number}: {error}") from None


def saved_prompting(name: str, files: ModelFiles) -> Prompting | None:
    """Returns how a MODEL argument was trained to be asked. A run of an earlier release has that only in its record."""
    record = run_of(name)
    return prompting_in(files.folder) or (record.prompting if record else None)


def find_candidates(
    names: Sequence[str], scorers: Scorers, chat_template: str | None, trust_remote_code: bool, copies: ExitStack
) -> list[Candidate]:
    """Returns the models. Each is prompted as it was trained; one from no run, as the first trained one was."""
    found, records = [find_named(name, trust_remote_code, copies) for name in names], list(map(run_of, names))
    promptings = list(map(saved_prompting, names, found))
    candidates = []
    for name, files, record, own in zip(names, found, records, promptings, strict=True):
        run, prompting = record or next(filter(None, records), None), own or next(filter(None, promptings), None)
        files = replace(files, section="MODEL", chat_template=chat_template and read_template(chat_template))
        max_seq_len = (run.job.data if run else Data.model_construct()).max_seq_len
        try:
            info = read_model_info(replace(files, new_tokens=tuple(own.new_tokens) if own else ()), max_seq_len)
        except InputError as error:
            raise InputError(str(error).replace("MODEL.name", "MODEL", 1)) from None
        tokenizer = replace(info.tokenizer, whole_pairs=prompting is None or prompting.pair_tokens == "whole")
        candidates.append(Candidate(name, files, Task(tokenizer, info.all_stops, info.context, 0, scorers)))
    for lender, lent in zip(candidates, promptings, strict=True):
        if lent and lender.task.tokenizer.template:
            is_chosen = lent.replaces_template or lent.chat_template_kwargs
            return [
                each if own or (each.task.tokenizer.template and not is_chosen) else _with_template(each, lender.task)
                for each, own in zip(candidates, promptings, strict=True)
            ]
    return candidates


def _with_template(candidate: Candidate, lender: Task) -> Candidate:
    """Returns the model with a run's chat template, if the run's tokenizer is its own or grew from it."""
    own = candidate.task.tokenizer
    if not own.backend.get_vocab().items() <= lender.tokenizer.backend.get_vocab().items():
        return candidate
    stops = tuple(dict.fromkeys(candidate.task.stops + lender.stops))
    task = replace(candidate.task, tokenizer=replace(own, template=lender.tokenizer.template), stops=stops)
    return replace(candidate, task=task)


def check_rows(
    candidate: Candidate, rows: Iterable[tuple[str, Row]], max_new_tokens: int | None, answers: bool
) -> Candidate:
    """Raises for a row that the model can't be scored on. Returns the candidate with its lengths filled in."""
    task, longest, longest_target, ids = candidate.task, 0, 0, dict[str, str]()

    def questions() -> Iterator[Question]:
        nonlocal longest, longest_target
        for where, row in rows:
            if (first := ids.setdefault(row.id, where)) != where:
                raise ManifestError(f"{where}: its id is already on {first}. Give each row its own id.")
            try:
                examples, question = encode(row, task)
            except RowError as error:
                message = str(error).replace("model.chat_template", "--chat-template")
                raise ManifestError(f"{where}: for {candidate.name}, {message}") from None
            if not (examples or answers):
                raise InputError(f"{where}: the row is a prompt alone, which has no loss. Add a --metric, or --output.")
            longest = max(longest, len(question.prompt) + 1, *(len(example.tokens) for example in examples))
            longest_target = max(longest_target, len(question.target))
            yield question

    unread = questions()
    task.check(unread)
    deque(unread, maxlen=0)  # with no scorers, that has read none
    room = (max_new_tokens or usual_room([longest_target])) if answers else 0
    return replace(candidate, task=replace(task, max_new_tokens=room), longest=longest)
