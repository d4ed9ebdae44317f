"""`truetune data generate`: a teacher answers a manifest's prompts, and the good answers become a manifest."""

import json
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice

from truetune.cli.constraining import AnswerForm
from truetune.cli.episodes import Acting
from truetune.cli.progress import PIPE_LINES, RunDisplay
from truetune.data.manifest import MAX_ROW_BYTES, Manifest
from truetune.data.rows import Row
from truetune.errors import InputError, ManifestError, TruetuneError, refusing
from truetune.evaluation.evaluator import Candidate, Evaluator
from truetune.evaluation.saved_answers import SavedAnswers
from truetune.evaluation.scoring.scorers import Scorers
from truetune.evaluation.written_rows import CUT_OFF, RowWriter, asked_again
from truetune.job.base_model import folder_pin, hash_model
from truetune.job.hashes import hash_file
from truetune.job.schema import JUDGE, Cluster, Scoring, names_a_reward_model
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.candidates import check_rows, find_candidates, open_unpinned, rows_of
from truetune.runs.results.verdict import MANY_UNSTOPPED
from truetune.session.display import Display
from truetune.storage.location import locate
from truetune.storage.outputs import Output, check_places, drafting, refusal
from truetune.threads import in_order


@dataclass(frozen=True)
class WritingOptions:
    teacher: str
    data: str
    output: str
    metrics: list[str]
    answer: str | None
    scoring: Scoring
    min_score: float | None
    max_new_tokens: int
    form: AnswerForm
    acting: Acting
    temperature: float
    samples: int
    seed: int
    batch_size: int
    chat_template: str | None
    workers: int | None
    overwrite: bool
    trust_remote_code: bool


def generate_data(options: WritingOptions) -> None:
    output, kept = Output("--output", locate(options.output), options.overwrite), locate(f"{options.output}.answers")
    _check_options(options)
    check_places([output], {locate(options.data): "--data"})
    with ExitStack() as stack:
        display = Display(stack.enter_context(RunDisplay()).show)
        manifest = open_unpinned(options.data)
        teacher = _find_teacher(options, manifest, kept.exists(), stack)
        pin = teacher.files.revision or folder_pin(hash_model(teacher.files))
        saved = SavedAnswers.of(kept, f"{pin} served" if teacher.server else pin, teacher.task)
        min_score = _full_marks(options) if options.min_score is None else options.min_score
        named, folder = {"name": options.teacher, "pin": pin}, output.path.resolve().parent
        writer = RowWriter(teacher.task.working_for(kept / "scores"), named, min_score, folder)
        stack.enter_context(refusing(f"--output: {output.path} can't be written", "Choose another place.", OSError))
        batches = list(_batches(manifest, options))
        missing = [batch for batch in batches if saved.read(batch) is None]
        # This request saves every answer before it writes its file, though the user may have deleted them all since.
        if missing and output.is_protected() and (kept.exists() or not _names_teacher(output, writer.teacher)):
            raise refusal(output)
        _answer(teacher, missing, sum(map(len, batches)), saved, options.workers, display)
        with drafting([output]) as [draft]:
            with draft.open("wb") as file:
                file.writelines(_lines(manifest, options, saved, writer))
            causes = ", ".join(f"{count:,} {cause}" for cause, count in writer.left_out.most_common())
            if not writer.kept:
                raise TruetuneError(
                    f"No answer is kept ({causes}). Raise --max-new-tokens, lower --min-score, or try the teacher "
                    "with `truetune generate`."
                )
            sha256 = hash_file(draft)
        if writer.left_out[CUT_OFF] >= MANY_UNSTOPPED * manifest.rows * options.samples:
            display.warn("Many answers were cut off, so the rest favour short ones. Raise --max-new-tokens.")
    left_out = f"; left out {causes}" if causes else ""
    print(f"Kept {writer.kept:,} of {manifest.rows * options.samples:,} answers{left_out}.")
    print(f"{options.output}: {writer.kept} rows, sha256 {sha256}")
    print(f"Next: truetune train JOB {shlex.quote(f'data.train.path={options.output}')} data.train.sha256={sha256}")


def _full_marks(options: WritingOptions) -> float:
    """Returns 1 for each metric. A local judge gives a probability, which is never quite 1, so its Yes is 0.5."""
    is_local = options.scoring.judge and not options.scoring.judge.url
    return sum(0.5 if metric == JUDGE and is_local else 1 for metric in options.metrics)


def _check_options(options: WritingOptions) -> None:
    if (options.answer or options.min_score is not None) and not options.metrics:
        raise InputError("--answer and --min-score go with a scorer. Add one, such as --metric number.")
    if not (options.temperature == 0 or 0.01 <= options.temperature <= 100):
        raise InputError("--temperature: it must be 0, for the likeliest answer, or from 0.01 to 100.")
    if options.min_score is None and any(map(names_a_reward_model, options.metrics)):
        raise InputError("--metric: a reward model's scores have no full marks. Say with --min-score which pass.")
    if options.samples > 1 and not options.temperature:
        raise InputError("--samples: at temperature 0 they would all be one answer. Add --temperature, such as 0.8.")


def _names_teacher(output: Output, teacher: dict[str, str]) -> bool:
    """Returns whether the file's first row has this teacher in its metadata."""
    with output.path.open("rb") as file:
        return json.dumps(teacher, ensure_ascii=False).encode() in file.readline(MAX_ROW_BYTES)


def _find_teacher(options: WritingOptions, manifest: Manifest, resumes: bool, copies: ExitStack) -> Candidate:
    """Returns the teacher, once every row is known to be one that it can answer."""
    scorers = Scorers.of(
        options.metrics, options.answer, ("--metric", "--answer"), options.scoring, tries_judge=not resumes
    )
    [found] = find_candidates([options.teacher], scorers, options.chat_template, options.trust_remote_code, copies)
    [found], _ = options.acting.applied([found], options.scoring, None, bool(options.form.grammar))
    for where, row in rows_of(manifest.chunks):
        if row.conversation and row.conversation.tools and not found.task.world:
            raise ManifestError(
                f"{where}: the row has tools, which nothing would run. Name their functions with --tool."
            )
    task = replace(
        found.task, counts_turns=False, tokenizer=found.task.tokenizer.for_prompts, temperature=options.temperature
    )
    if found.files.head and not found.files.head.labels:
        raise InputError(f"MODEL: {options.teacher} is a reward model, which writes nothing. Name it as a --metric.")
    task = replace(options.form.held(task), seed=options.seed if options.temperature else 0)
    checked = check_rows(replace(found, task=task), rows_of(manifest.chunks), options.max_new_tokens, answers=True)
    return options.acting.served(checked)


def _batches(manifest: Manifest, options: WritingOptions) -> Iterator[list[Row]]:
    """Yields the rows that are answered side by side. Those of one prompt stay together."""
    prompts = (asked_again(row, options.samples) for _, row in rows_of(manifest.chunks))
    count = max(1, options.batch_size // options.samples)
    return iter(lambda: [row for rows in islice(prompts, count) for row in rows], [])


def _answer(
    teacher: Candidate, missing: list[list[Row]], total: int, saved: SavedAnswers, workers: int | None, display: Display
) -> None:
    """Has the teacher answer the `missing` batches, and saves each. `total` counts the saved answers too."""
    done = total - sum(map(len, missing))
    if done:
        display.say(f"{done:,} of {total:,} answers are already written.")
    if not missing:
        return
    with ExitStack() as stack:
        if teacher.server:
            found = in_order(Evaluator(teacher, False, display.warn).answer, missing, workers or 2)
        else:
            stack.enter_context(ray_cluster(Cluster(workers=workers and min(workers, len(missing))), lambda: None))
            from truetune.launch.evaluation import map_on_cluster  # it imports Ray

            found = map_on_cluster(Evaluator.answer, teacher, missing, workers, display)
        for batch, answers in zip(missing, found, strict=True):
            saved.write(batch, answers)
            if (done + len(batch)) * PIPE_LINES // total > done * PIPE_LINES // total:
                display.say(f"{done + len(batch):,} of {total:,} answers")
            done += len(batch)


def _lines(manifest: Manifest, options: WritingOptions, saved: SavedAnswers, writer: RowWriter) -> Iterator[bytes]:
    for batch in _batches(manifest, options):
        if (answers := saved.read(batch)) is None:
            raise TruetuneError(f"{saved.folder}: lost a file meanwhile. Run the same command again.")
        prompts = [slice(start, start + options.samples) for start in range(0, len(batch), options.samples)]
        yield from writer.lines([batch[each] for each in prompts], [answers[each] for each in prompts])
