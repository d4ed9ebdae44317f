"""Finds the models that a command such as `eval` runs, and checks the rows against each before weights load."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from truetune.data.manifest import Chunk, Manifest, open_manifest
from truetune.data.prompting import Prompting, prompting_in
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplateError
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


def open_unpinned(path: str, flag: str = "--data") -> Manifest:
    """Opens the manifest that a `flag` names. It has no pin, so it is hashed as it is now."""
    try:
        return open_manifest("val", ManifestPin(path=path, sha256=hash_file(manifest_at(path))), None)
    except OSError as error:
        raise unreadable(flag, path, error) from None


def rows_of(chunks: Sequence[Chunk]) -> Iterator[tuple[str, Row]]:
    """Yields the place, such as `test.jsonl line 3`, and the row of each line.

    Held-out rows aren't refused, and the placeholders of forgotten rows are passed over.
    """
    for chunk in chunks:
        for number, line in enumerate(chunk.lines(), chunk.first_line):
            place = f"{chunk.path} line {number}"
            try:
                row = parse_row(line, None, chunk.folder)
            except RowError as error:
                raise error.at(place) from None
            if not row.is_forgotten:
                yield place, row


def saved_prompting(name: str, files: ModelFiles) -> Prompting | None:
    """Returns how the model that a MODEL argument names was trained to be asked, or None if that is unknown.

    It is read from the model's files. A run of an earlier release has it only in the run's record.
    """
    record = run_of(name)
    return prompting_in(files.folder) or (record.prompting if record else None)


def find_candidates(
    names: Sequence[str], scorers: Scorers, chat_template: str | None, trust_remote_code: bool, copies: ExitStack
) -> list[Candidate]:
    """Returns a candidate for each MODEL argument, with the tokenizer and the stop tokens to ask it with.

    A model that a run made is asked as it was trained. Any other model is asked as the first trained model in `names`
    is, so that their scores can be compared. `copies` keeps the temporary folders of merged adapters.
    """
    found = [find_named(name, trust_remote_code, copies) for name in names]
    records = [run_of(name) for name in names]
    promptings = [saved_prompting(name, files) for name, files in zip(names, found, strict=True)]
    first_record = next(filter(None, records), None)
    first_prompting = next(filter(None, promptings), None)
    template = chat_template and read_template(chat_template)
    candidates = []
    for name, files, own_record, own_prompting in zip(names, found, records, promptings, strict=True):
        record = own_record or first_record
        prompting = own_prompting or first_prompting
        files = replace(files, section="MODEL", chat_template=template)
        if record and not own_prompting:  # so that it is shown an image as the trained model is
            files = replace(files, processor_kwargs=record.job.model.processor_kwargs or {})
        max_seq_len = (record.job.data if record else Data.model_construct()).max_seq_len
        new_tokens = tuple(own_prompting.new_tokens) if own_prompting else ()
        info = read_model_info(replace(files, new_tokens=new_tokens), max_seq_len)
        tokenizer = replace(info.tokenizer, whole_pairs=prompting is None or prompting.pair_tokens == "whole")
        candidates.append(Candidate(name, files, Task(tokenizer, info.all_stops, info.context, 0, scorers)))
    return _share_template(candidates, promptings)


def _share_template(candidates: list[Candidate], promptings: Sequence[Prompting | None]) -> list[Candidate]:
    """Returns the candidates, with the first trained model's chat template given to models that no run made.

    Such a model keeps a template of its own, unless the trained model's job chose a template or its arguments.
    """
    pairs = list(zip(candidates, promptings, strict=True))
    lenders = [(each.task, prompting) for each, prompting in pairs if prompting and each.task.tokenizer.template]
    if not lenders:
        return candidates
    lender, lenders_prompting = lenders[0]
    job_chose_template = lenders_prompting.replaces_template or lenders_prompting.chat_template_kwargs
    shared = []
    for candidate, prompting in pairs:
        keeps_its_own = prompting or (candidate.task.tokenizer.template and not job_chose_template)
        shared.append(candidate if keeps_its_own else _with_template(candidate, lender))
    return shared


def _with_template(candidate: Candidate, lender: Task) -> Candidate:
    """Returns the candidate with the lender's chat template and stop tokens.

    The candidate is unchanged unless each of its tokens has the same id in the lender's tokenizer.
    """
    tokenizer = candidate.task.tokenizer
    if not tokenizer.backend.get_vocab().items() <= lender.tokenizer.backend.get_vocab().items():
        return candidate
    stops = tuple(dict.fromkeys(candidate.task.stops + lender.stops))
    task = replace(candidate.task, tokenizer=replace(tokenizer, template=lender.tokenizer.template), stops=stops)
    return replace(candidate, task=task)


def check_rows(
    candidate: Candidate, rows: Iterable[tuple[str, Row]], max_new_tokens: int | None, answers: bool
) -> Candidate:
    """Checks that the model can be scored on every row, and returns the candidate with its lengths filled in.

    The lengths are those of the longest example and of the longest answer allowed. `rows` are as `rows_of` yields
    them. `answers` says whether the model will write answers, or only have its loss measured.
    """
    task, answers = candidate.task, answers or bool(candidate.task.tokenizer.head)
    longest = longest_target = 0
    has_images = False
    place_of_id: dict[str, str] = {}

    def questions() -> Iterator[Question]:
        nonlocal longest, longest_target, has_images
        for place, row in rows:
            if (first := place_of_id.setdefault(row.id, place)) != place:
                raise ManifestError(f"its id is already on {first}", "Give each row its own id.", place)
            try:
                examples, question = encode(row, task)
            except RowError as error:
                fix = error.fix_with("--chat-template") if isinstance(error, ChatTemplateError) else error.fix
                raise ManifestError(f"for {candidate.name}, {error.problem}", fix, place) from None
            if not (examples or answers):
                raise InputError("the row is a prompt alone, which has no loss", "Add a --metric, or --output.", place)
            longest = max(
                longest, len(question.prompt) + 1, *(len(x.tokens) for each in examples for x in each.sequences)
            )
            longest_target = max(longest_target, len(question.target))
            has_images |= bool(row.image_paths)
            yield question

    unread = questions()
    task.check(unread)
    deque(unread, maxlen=0)  # reads the rest: a task with no scorers reads no question
    room = (max_new_tokens or usual_room([longest_target])) if answers else 0
    return replace(candidate, task=replace(task, max_new_tokens=room), longest=longest, has_images=has_images)
