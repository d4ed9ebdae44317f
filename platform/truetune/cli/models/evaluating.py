"""`truetune eval`: scores models on a manifest, here or on a cluster, and compares them."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import zip_longest

from truetune.cli.answering import answered_groups
from truetune.cli.constraining import AnswerForm
from truetune.cli.diagnosis.reporting import comparison_report, report_file, write_page
from truetune.cli.episodes import Acting
from truetune.cli.models.eval_tracking import track_figures
from truetune.cli.progress import RunDisplay
from truetune.errors import InputError, quote
from truetune.evaluation.comparison import Scores, compare, describe_comparison
from truetune.evaluation.evaluator import Candidate, scored_rows
from truetune.evaluation.scoring.metrics import with_companions
from truetune.evaluation.scoring.scorers import Scorers
from truetune.evaluation.task import ScoredRow
from truetune.job.method import Better, Directions
from truetune.job.schema import Cluster, Scoring, own_metrics
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.candidates import check_rows, find_candidates, open_unpinned
from truetune.preflight.seen_rows import ChosenRows, choose_rows
from truetune.runs.results.verdict import MANY_UNSTOPPED
from truetune.session.display import Display
from truetune.storage.location import locate
from truetune.storage.outputs import Output, check_places, refusal, streaming

PROGRESS_LINES = 10


@dataclass(frozen=True)
class EvalOptions:
    models: list[str]
    data: str
    keep_seen: bool
    metrics: list[str]
    answer: str | None
    scoring: Scoring
    lower_is_better: list[str]
    higher_is_better: list[str]
    max_new_tokens: int | None
    form: AnswerForm
    acting: Acting
    output: str | None
    report: str | None
    overwrite: bool
    as_json: bool
    chat_template: str | None
    workers: int | None
    trust_remote_code: bool


def evaluate(options: EvalOptions) -> None:
    if options.answer and not options.metrics:
        raise InputError("--answer says what a metric compares, but none is named. Add one, such as --metric number.")
    if options.report and not options.metrics:
        raise InputError("--report needs a metric to tell wrong answers by. Add one, such as --metric exact_match.")
    report = report_file("--report", locate(options.report), options.overwrite) if options.report else None
    answered: dict[str, list[ScoredRow]] = {name: [] for name in options.models} if report else {}
    directions, store = _directions(options), locate(f"{options.output}.scores") if options.output else None
    with ExitStack() as stack:
        display = Display(stack.enter_context(RunDisplay()).show)
        metrics, keys = with_companions(options.metrics), ("--metric", "--answer")
        scorers = Scorers.of(metrics, options.answer, keys, options.scoring, tries_judge=not (store and store.exists()))
        rows = choose_rows(open_unpinned(options.data), options.models, options.keep_seen)
        append = _open_output(options, rows, stack)
        found = find_candidates(options.models, scorers, options.chat_template, options.trust_remote_code, stack)
        if not options.metrics and all(each.files.head and each.files.head.labels for each in found):
            scorers = Scorers.of(["exact_match"], None, keys, options.scoring)
            found = [replace(each, task=replace(each.task, scorers=scorers)) for each in found]
        answers = bool(options.metrics or append)
        if options.form.grammar and not answers:
            raise InputError(f"{options.form.flag}: with no metric, no answer is written. Add --metric or --output.")
        found, room = options.acting.applied(found, options.scoring, options.max_new_tokens, bool(options.form.grammar))
        candidates = [options.acting.served(check_rows(candidate, rows, room, answers)) for candidate in found]
        candidates = [replace(each, task=options.form.held(each.task).working_for(store)) for each in candidates]
        for warning in rows.warnings:
            display.warn(warning)
        if on_existing_cluster():
            stack.enter_context(ray_cluster(Cluster(), lambda: None))
        scores = [_score(each, rows, options.workers, append, answered.get(each.name), display) for each in candidates]
        comparison = compare(scores, directions, left_out=len(rows.left_out), seen=rows.seen - len(rows.left_out))
        for model in comparison["models"]:
            if (model.get("unstopped") or 0) >= MANY_UNSTOPPED:
                display.warn(
                    f"{model['unstopped']:.0%} of the answers of {model['name']} didn't stop, and were scored as they "
                    "were cut off. Raise --max-new-tokens, or have --answer pick out the part that counts."
                )
    print(json.dumps(comparison) if options.as_json else "\n".join(describe_comparison(comparison)), flush=True)
    if report:
        write_page(comparison_report(comparison, answered, rows, directions), report)
    track_figures(candidates, scores, rows, options.max_new_tokens)


def _directions(options: EvalOptions) -> Directions:
    """Returns which way each of the user's own metrics is better, where a flag says."""
    directions: dict[str, Better | None] = dict.fromkeys(own_metrics(options.metrics))
    stated: dict[Better, list[str]] = {"lower": options.lower_is_better, "higher": options.higher_is_better}
    for better, name in ((better, each.rpartition(":")[2]) for better, names in stated.items() for each in names):
        if directions.get(name, "unknown") not in (None, better):
            raise InputError(
                f"--{better}-is-better: {quote(name)} is none of your own functions among --metric, or has both "
                "directions. Name each such function once."
            )
        directions[name] = better
    return directions


def _open_output(options: EvalOptions, rows: ChosenRows, stack: ExitStack) -> Callable[[bytes], None] | None:
    """Returns a function that appends to a draft, which takes the place of --output if `stack` closes well."""
    if options.output is None:
        return None
    output = Output("--output", locate(options.output), options.overwrite)
    check_places([output], {locate(options.data): "--data"})
    if output.is_protected() and not _lists_the_same_rows(output, options.models, rows):
        raise refusal(output)
    return stack.enter_context(streaming(output))


def _lists_the_same_rows(output: Output, models: list[str], rows: ChosenRows) -> bool:
    """Returns whether the file has a line for each model and row, which can be told before any model loads."""
    heads = ({"model": model, "id": row.id} for model in models for _, row in rows)
    starts = (json.dumps(head).removesuffix("}").encode() for head in heads)
    with output.path.open("rb") as file:
        return all(line and start and line.startswith(start) for line, start in zip_longest(file, starts))


def _score(
    candidate: Candidate,
    rows: ChosenRows,
    workers: int | None,
    append: Callable[[bytes], None] | None,
    kept: list[ScoredRow] | None,
    display: Display,
) -> Scores:
    """Scores a model. Each row also goes to `append` as a line of JSON, and into `kept`, where those are given."""
    scores, shown = Scores(candidate.name), 0
    plain_rows = (row for _, row in rows)
    for group in answered_groups(candidate, plain_rows, len(rows), on_existing_cluster(), workers, display):
        for row in scored_rows(candidate.task, group):
            scores.add(row)
            if kept is not None and len(kept) < len(rows):  # a model may be named twice
                kept.append(row)
            if append:
                texts = {name: row[name] for name in ("id", "prompt", "answer", "reference")}
                reasons: dict[str, object] = {name: row[name] for name in ("probability", "reasons") if name in row}
                reasons |= {"messages": row["turns"]} if "turns" in row else {}
                loss = {"loss": row["loss"] / row["tokens"] if row["tokens"] else None}
                append(json.dumps({"model": candidate.name} | texts | row["scores"] | reasons | loss).encode() + b"\n")
        if (part := len(scores.tokens) * PROGRESS_LINES // len(rows)) > shown and part < PROGRESS_LINES:
            shown = part
            display.say(f"{candidate.name}: {len(scores.tokens):,} of {len(rows):,} rows")
    return scores
