"""`truetune report`, and the same page for `truetune eval --report`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from truetune.cli.diagnosis.run_model import RunModel, finished_run
from truetune.cli.progress import RunDisplay
from truetune.data.origins import origins_of
from truetune.diagnosis.audit import usable_rows
from truetune.errors import InputError, counted
from truetune.evaluation.comparison import describe_comparison
from truetune.evaluation.task import ScoredRow
from truetune.job.method import Directions
from truetune.preflight.named_models import run_folder_of
from truetune.preflight.seen_rows import ChosenRows
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.report.answers import labels_among, review_answers
from truetune.runs.report.findings import keep_finding, kept_finding
from truetune.runs.report.of_run import MOST_TRAIN_ROWS, run_report
from truetune.runs.report.page import Page
from truetune.runs.report.rows import ShownRow, shown_rows
from truetune.runs.results.summary import read_summary
from truetune.session.display import Display
from truetune.storage.location import Location, locate
from truetune.storage.outputs import Output, check_places, drafting

OPENING = b"<!doctype html>\n<!-- A report by Truetune. -->"
MOST_ANSWERED = {"exact_match": 2000, "f1": 200}  # validation rows, where the run has no answers of its own


def write_run_report(run: str, output: str | None, overwrite: bool) -> None:
    folder = finished_run(run)
    target = report_file("--output", locate(output) if output else folder.report, overwrite)
    with ExitStack() as stack:
        display = Display(stack.enter_context(RunDisplay()).show)
        if not (folder.answers_at(read_summary(folder)["kept_step"]).exists() or kept_finding(folder, "answers")):
            try:
                _answer_validation_rows(folder, display, stack)
            except InputError as error:
                display.warn(f"The report has no answers. {error}")
    write_page(run_report(folder), target)
    print(target.path)


def report_file(flag: str, path: Location, overwrite: bool) -> Output:
    """Returns the file for a page, after refusing one that can't be written. An earlier report may be replaced."""
    output = Output(flag, path, overwrite)
    check_places([output], {})
    output.require_start(OPENING)
    return Output(flag, path, overwrite=True)


def write_page(page: Page, output: Output) -> None:
    with drafting([output]) as [draft]:
        draft.write_bytes(page.html())


def _answer_validation_rows(folder: RunFolder, display: Display, resources: ExitStack) -> None:
    """Has the model answer evenly spaced validation rows, and keeps the scored answers in the run."""
    rows = usable_rows(folder, shown_rows(folder))
    metric = "exact_match" if labels_among([each.target for each in rows]) else "f1"
    asked = [each.row for each in rows if each.split == "val" and each.prompt and each.target]
    asked = [row for row in asked if row.good is not False]
    if not asked:
        raise InputError(
            "The job has no validation rows with a prompt and a target. `truetune eval --report` takes others."
        )
    if read_record(folder).job.reward_model:  # which is scored by how it ranks each pair
        keep_finding(
            folder, "answers", RunModel(folder, display, resources).answers(asked[: MOST_ANSWERED["exact_match"]])
        )
        return
    asked = asked[:: -(-len(asked) // MOST_ANSWERED[metric])]
    display.say(
        f"The job has no eval section. Answering {counted(len(asked), 'validation row')}, to score by {metric}."
    )
    keep_finding(folder, "answers", RunModel(folder, display, resources, [metric]).answers(asked))


def comparison_report(
    comparison: dict[str, Any], answers: Mapping[str, Sequence[ScoredRow]], chosen: ChosenRows, directions: Directions
) -> Page:
    """Returns the page of `truetune eval`. `answers` has each model's scored rows, by the model's name."""
    origins = origins_of(chosen.manifest.sha256)
    rows = {row.id: ShownRow(row, "val", origins.get(row.id, place)) for place, row in chosen}
    reviews = [review_answers(name, scored, rows, _train_rows(name), directions) for name, scored in answers.items()]
    figures = [
        f"{model['name']}: "
        + ", ".join(f"{name} {mean:.4f}" for name, mean in model.items() if isinstance(mean, float))
        for model in comparison["models"]
    ]
    figures += islice(describe_comparison(comparison), len(figures) + 1, None)  # the lines after its table
    verdict = f"{counted(len(answers), 'model')} on {counted(comparison['rows'], 'row')}."
    return Page(chosen.manifest.path, verdict, figures, reviews=list(filter(None, reviews)))


def _train_rows(model: str) -> list[ShownRow]:
    """Returns the first training rows of the run that made a model, if there is one and they can be read."""
    with suppress(InputError):
        if folder := run_folder_of(model):
            return list(islice((each for each in shown_rows(folder) if each.split == "train"), MOST_TRAIN_ROWS))
    return []
