"""What `truetune eval` learns of its models and its rows before it loads any weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from truetune.data.manifest import Chunk, Manifest, open_manifest
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.tables import prompt_hash
from truetune.errors import InputError, ManifestError
from truetune.evaluation.evaluator import Candidate, encode
from truetune.evaluation.questions import usual_room
from truetune.evaluation.scorers import Scorers
from truetune.evaluation.task import Task
from truetune.job.hashes import hash_file
from truetune.job.named_template import read_template
from truetune.job.pins import manifest_at, unreadable
from truetune.job.schema import Data, ManifestPin
from truetune.preflight.model_info import read_model_info
from truetune.preflight.named_models import find_named, run_of
from truetune.runs.record import RunRecord
from truetune.runs.verification import recorded_job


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


def find_candidates(
    names: Sequence[str], scorers: Scorers, chat_template: str | None, trust_remote_code: bool, copies: ExitStack
) -> list[Candidate]:
    """Returns the models. Each is prompted as its run was; one from no run, as the first run among them was."""
    records = [run_of(name) for name in names]
    candidates = []
    for name, record in zip(names, records, strict=True):
        run = record or next(filter(None, records), None)
        data = run.job.data if run else Data.model_construct()
        files = find_named(name, trust_remote_code, copies)
        files = replace(files, section="MODEL", chat_template=chat_template and read_template(chat_template))
        try:
            info = read_model_info(files, data.max_seq_len)
        except InputError as error:
            raise InputError(str(error).replace("MODEL.name", "MODEL", 1)) from None
        tokenizer = replace(info.tokenizer, whole_pairs=data.pair_tokens == "whole")
        task = Task(tokenizer, info.all_stops, info.context, 0, scorers)
        candidates.append(Candidate(name, files, task))
    for lender, record in zip(candidates, records, strict=True):
        if record and lender.task.tokenizer.template:
            has_own_way = record.job.model.chat_template or record.job.model.chat_template_kwargs
            return [
                each if run or (each.task.tokenizer.template and not has_own_way) else _with_template(each, lender.task)
                for each, run in zip(candidates, records, strict=True)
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


def check_rows(candidate: Candidate, manifest: Manifest, max_new_tokens: int | None, answers: bool) -> Candidate:
    """Raises for a row that the model can't be scored on. Returns the candidate with its lengths filled in."""
    task, longest, longest_target, ids = candidate.task, 0, 0, dict[str, str]()
    assert task.scorers
    for where, row in rows_of(manifest.chunks):
        if (first := ids.setdefault(row.id, where)) != where:
            raise ManifestError(f"{where}: its id is already on {first}. Give each row its own id.")
        try:
            examples, question = encode(row, task)
        except RowError as error:
            message = str(error).replace("model.chat_template", "--chat-template")
            raise ManifestError(f"{where}: for {candidate.name}, {message}") from None
        task.scorers.check(question)
        if len(ids) == 1:
            task.scorers.try_on(question)
        if not (examples or answers):
            raise InputError(f"{where}: the row is a prompt alone, which has no loss. Add a --metric, or --output.")
        longest = max(longest, len(question.prompt) + 1, *(len(example.tokens) for example in examples))
        longest_target = max(longest_target, len(question.target))
    room = (max_new_tokens or usual_room([longest_target])) if answers else 0
    return replace(candidate, task=replace(task, max_new_tokens=room), longest=longest)


def overlap_warnings(name: str, manifest: Manifest) -> list[str]:
    """Returns a warning if the model is a run's, and some of the rows' prompts were in its training data."""
    if not (record := run_of(name)):
        return []
    prompts = [prompt_hash(row) for _, row in rows_of(manifest.chunks)]
    try:
        seen = set(prompts).intersection(prompt_hash(row) for _, row in rows_of(_training_chunks(record)))
    except ManifestError:
        return [f"The training data of {name} is gone or has changed, so these rows may have been in it."]
    if count := sum(prompt in seen for prompt in prompts):
        return [
            f"{count:,} of the {len(prompts):,} rows have a prompt that was in the training data of {name}, "
            "so its scores flatter it. Evaluate on rows that were held out."
        ]
    return []


def _training_chunks(record: RunRecord) -> list[Chunk]:
    pins = recorded_job(record).data.splits["train"].values()
    return [chunk for pin in pins for chunk in open_manifest("train", pin, None).chunks]
