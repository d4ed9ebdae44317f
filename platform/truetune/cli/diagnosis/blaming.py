"""`truetune blame`: lists the rows that taught an answer, and with `--prove` trains again without them."""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from truetune.cli.diagnosis.auditing import row_lines
from truetune.cli.diagnosis.run_model import RunModel, finished_run, refuse_images
from truetune.cli.progress import RunDisplay
from truetune.data.prompting import Prompting
from truetune.data.randomness import key
from truetune.data.rows import CHAT, PAIR, PROMPT, Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.asking import in_form, opening
from truetune.diagnosis.gradients import Projector
from truetune.diagnosis.influence import GradientIndex
from truetune.errors import InputError, counted, printable, quote
from truetune.evaluation.evaluator import encode
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.launch.proof import seconds_without, trained_without
from truetune.model.gpus import uses_gpu
from truetune.runs.departures import refuse_departed
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.report.rows import row_of_example, shown_rows
from truetune.session.display import Display

PROGRESS_LINES = 10
WORTH_RAY = 2e10  # weights times gradients; less is done sooner on one core than a private Ray starts
# The rows count as the cause if they made the answer at least twice as likely, and did twice what random rows do.
LEAST_EFFECT, TIMES_THE_CONTROL = math.log(2), 2


def blame_answer(run: str, prompt: str, answer: str | None, top: int, proves: bool, as_json: bool) -> None:
    folder = finished_run(run)
    record = read_record(folder)
    refuse_images(folder, "blame")
    if record.job.method.head or record.job.method.rows == "feedback":
        raise InputError(
            f"{folder.path}: blame follows the gradients of written answers, and this run trained with the "
            f"{record.job.method.title} loss. `truetune audit` ranks its rows."
        )
    if proves:
        refuse_departed(folder, record, "Leave out --prove.")
    question = asked_row(prompt, None, record.prompting)
    with ExitStack() as stack:
        display = Display(stack.enter_context(RunDisplay()).show)
        index, model = GradientIndex.of(folder), RunModel(folder, display, stack)
        if answer is None:
            answer = model.answers([question])[0]["answer"]
            if not answer:
                raise InputError("--prompt: the model's answer to it is empty. Name an answer with --answer.")
        answered = asked_row(prompt, answer, record.prompting)
        projector = cache(lambda: index.model.load(uses_gpu(), display.warn))
        connect = cache(lambda: stack.enter_context(ray_cluster(record.job.cluster, lambda: None)))  # a process has one
        _fill(index, projector, connect, record.used.get("total_parameters", 0), display)
        scores = _by_row(folder, influence_on(answered, index, projector(), model))
        found: dict[str, Any] = {"prompt": prompt, "answer": answer} | _ranked(folder, scores, top)
        if proves:
            blamed = [row["id"] for row in found["rows"] if row["score"] > 0]
            connect()
            found["proof"] = _proof(folder, blamed, list(scores), (question, answered), model, display)
    print(json.dumps(found) if as_json else "\n".join(_describe(found, run)), flush=True)


def asked_row(prompt: str, answer: str | None, prompting: Prompting) -> Row:
    """Returns a row with the prompt in the form that training's had, and with any answer as its target."""
    for flag, text in {"--prompt": prompt, "--answer": answer}.items():
        if text == "":
            raise InputError(f"{flag} is empty. Give it some text.")
    try:
        prompt = in_form(prompt, prompting)
        fields: dict[str, Any] = {"schema_version": PAIR, "prompt": prompt, "target": answer}
        if prompting.chat:
            messages, tools = opening(prompt, prompting.system), {"tools": prompting.tools} if prompting.tools else {}
            fields = {"schema_version": CHAT, "messages": [*messages, {"role": "assistant", "content": answer}]} | tools
        if answer is None:
            fields = {"schema_version": PROMPT} | (
                {"prompt": messages} | tools if prompting.chat else {"prompt": prompt}
            )
        return parse_row(json.dumps(fields | {"id": "asked"}).encode(), None)
    except RowError as error:
        raise InputError(error.problem, error.fix, "--prompt") from None


def influence_on(answered: Row, index: GradientIndex, projector: Projector, model: RunModel) -> dict[str, float]:
    """Returns each training example's influence on the row's target, by the example's id."""
    try:
        example = encode(answered, model.candidate.task)[0][-1]
    except RowError as error:
        raise InputError(error.problem, "Shorten or change the prompt or the answer.", "--prompt") from None
    scores = index.scores(lambda step: projector((step, [example]))[0])
    return dict(zip(index.ids, scores.tolist(), strict=True))


def _fill(
    index: GradientIndex,
    projector: Callable[[], Projector],
    connect: Callable[[], object],
    weights: float,
    display: Display,
) -> None:
    """Computes the gradients that the run doesn't have yet. `connect` joins or starts Ray."""
    if not (missing := index.missing()):
        return
    at = counted(len(index.steps), "checkpoint")
    display.say(f"Computing the gradients of {counted(len(index.ids), 'example')} at {at}, to keep.")
    if on_existing_cluster() or weights * len(index.ids) * len(index.steps) >= WORTH_RAY:
        from truetune.launch.evaluation import map_in_actors

        display.say("That takes one or two epochs' time for each checkpoint.")
        connect()
        filling = index.fill(missing, lambda work: map_in_actors(index.model.load, work, None, display))
    else:
        filling = index.fill(missing, lambda work: map(projector(), work))
    for done in filling:
        if (done - 1) * PROGRESS_LINES // len(missing) < done * PROGRESS_LINES // len(missing):
            display.say(f"Gradients: {done / len(missing):.0%}")


def _by_row(folder: RunFolder, scores: dict[str, float]) -> dict[str, float]:
    """Returns the sum of the examples' scores for each row, by the row's id."""
    ids = {each.id for each in shown_rows(folder)}
    by_row: dict[str, float] = defaultdict(float)
    for example, score in scores.items():
        by_row[row_of_example(example, ids)] += score
    return by_row


def _ranked(folder: RunFolder, by_row: dict[str, float], top: int) -> dict[str, list[dict[str, Any]]]:
    """Returns the `rows` that taught the answer most, and those that spoke `against` it most."""
    order = sorted(by_row, key=lambda name: -by_row[name])
    chosen = {"rows": order[:top], "against": [name for name in order[::-1][:top] if by_row[name] < 0]}
    wanted = {name for names in chosen.values() for name in names}
    rows = {each.id: each.described() for each in shown_rows(folder) if each.id in wanted}
    return {
        side: [{"id": name, "score": by_row[name]} | rows[name] for name in names] for side, names in chosen.items()
    }


def _proof(
    folder: RunFolder,
    blamed: Sequence[str],
    trained_on: Sequence[str],
    rows: tuple[Row, Row],
    model: RunModel,
    display: Display,
) -> dict[str, Any]:
    """Trains without the blamed rows and without as many others. `rows` are the prompt alone, and with the answer."""
    others = set(trained_on) - set(blamed)
    if not blamed:
        raise InputError("--prove: no row has taught this answer, so there is none to leave out.")
    if len(others) <= len(blamed):
        raise InputError(
            f"--prove: the run has too few rows to leave out {len(blamed)} and as many others. Lower --top."
        )
    control = sorted(others, key=lambda name: key("control", name))[: len(blamed)]
    minutes = math.ceil((seconds_without(folder, blamed) + seconds_without(folder, control)) / 60)
    display.say(f"The proof trains twice. That takes about {counted(minutes, 'minute')}, plus starting and validating.")
    logprobs, answers = {}, {}

    def measure(name: str, of: RunModel) -> None:
        [(loss, _)] = of.losses(rows[1:])
        logprobs[name], answers[name] = -loss, of.answers(rows[:1])[0]["answer"]

    measure("trained", model)
    for name, left_out in {"without": blamed, "control": control}.items():
        display.say(f"Training without {'the' if name == 'without' else 'a random'} {counted(len(left_out), 'row')}.")
        with trained_without(folder, left_out, display.warnings_only()) as retrained, ExitStack() as copies:
            measure(name, RunModel(retrained, display, copies))
    effect, noise = logprobs["trained"] - logprobs["without"], abs(logprobs["trained"] - logprobs["control"])
    is_cause = effect >= max(LEAST_EFFECT, TIMES_THE_CONTROL * noise)
    return logprobs | {"answers": answers, "removed": list(blamed), "removed_in_control": control, "is_cause": is_cause}


def _describe(found: dict[str, Any], run: str) -> Iterator[str]:
    yield f"The answer {quote(found['answer'], 300)}"
    teachers = [row for row in found["rows"] if row["score"] > 0]
    yield "was taught by:" if teachers else "was taught by no row."
    yield from (line for row in teachers for line in row_lines(row))
    yield "These rows spoke against it:" if found["against"] else "No row spoke against it."
    yield from (line for row in found["against"] for line in row_lines(row))
    if not (proof := found.get("proof")):
        yield "These are estimates. --prove trains again without the first rows, to see whether they are the cause."
        return
    count = counted(len(proof["removed"]), "row")
    yield f"{'The run':<28}{'log-probability':>16}  its answer"
    for name, label in {
        "trained": "as it is",
        "without": f"without those {count}",
        "control": "without as many others",
    }.items():
        yield f"{label:<28}{proof[name]:>16.3f}  {quote(proof['answers'][name], 200)}"
    if proof["is_cause"]:
        command = shlex.join(["truetune", "forget", run, "--id", *proof["removed"], "--output", "FOLDER"])
        yield printable(f"Those rows are a cause. To make the run without them: {command}")
    else:
        yield (
            "Those rows are not shown to be the cause: without them the answer is not clearly less likely than without "
            "others. It may come from more rows (raise --top), or from the base model."
        )
