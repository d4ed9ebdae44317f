"""Runs one model on manifest rows, outside a run, for its loss and its answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from truetune.data.examples import Example
from truetune.data.rows import Row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.question import Question
from truetune.data.tokenize.tables import encode_rows, example_of
from truetune.errors import TruetuneError, quote
from truetune.evaluation.task import ScoredRow, Task
from truetune.job.model_files import ModelFiles
from truetune.model.sampling.contract import Answer, Sampler


@dataclass(frozen=True)
class Candidate:
    """A model to score. If its task has no `max_new_tokens`, it gives only its loss."""

    name: str  # as the user gave it
    files: ModelFiles
    task: Task
    longest: int = 0  # the longest example's length
    has_images: bool = False  # whether some row has any
    server: Sampler | None = None  # answers in its place. Its weights then aren't loaded, and it has no loss.


@dataclass(frozen=True)
class Answered:
    question: Question
    answer: Answer | None
    loss: float  # summed over so many tokens:
    supervised: int


def encode(row: Row, task: Task) -> tuple[list[Example], Question]:
    """Returns a row's examples, for its loss, and its question. Only the model's context limits a row's length.

    A prompt alone has no examples.
    """
    if row.good is False:
        raise RowError("the row's answer is marked bad, so it is no reference", "Keep only the good rows.")
    is_scorer = task.tokenizer.head and not task.tokenizer.head.labels
    if is_scorer and not row.rejected:
        raise RowError("the row is no preference pair, which is what a reward model is scored on", "Name such rows.")
    most, is_text = (task.context or 2**30) + 1, row.is_text
    tokenizer = task.tokenizer.with_limit(min(task.tokenizer.max_seq_len, most) if is_text else most)
    tokenizer = tokenizer.for_prompts if row.is_prompt else tokenizer
    token_rows = next(encode_rows([row], tokenizer))
    if "rejection" in token_rows[0]:
        raise RowError(f"the row is {token_rows[0]['length']:,} tokens, and the model takes {most:,}. Delete the row.")
    examples = [example_of(each) for each in token_rows if not tokenizer.prompts_only]
    examples = examples if is_scorer else [replace(each, alternatives=()) for each in examples]
    if task.world and task.world.schemas and row.conversation:
        row = replace(row, conversation=replace(row.conversation, tools=list(task.world.schemas)))
    return examples, replace(Question.of(row, example_of(token_rows[0 if is_text else -1]), tokenizer), id=row.id)


class Evaluator:
    """Holds a loaded model. A call computes on one thread, and if `is_thread_safe` several may run at once."""

    def __init__(self, candidate: Candidate, on_gpu: bool, warn: Callable[[str], None]) -> None:
        from truetune.model.device import configure_torch, inference_device
        from truetune.model.forward.parity import choose_forward
        from truetune.model.sampling.sampler import ModelSampler, has_own_cache
        from truetune.model.vision.sight import Sight
        from truetune.model.weights.loading import load_model

        self._name, self._task, self._is_served = candidate.name, candidate.task, bool(candidate.server)
        if candidate.server:
            self._sampler, self.is_thread_safe = candidate.server, True
            return
        device, cautions = inference_device(on_gpu)
        configure_torch(device, 1, exact=True)
        for caution in cautions:
            warn(caution)
        self._model = load_model(candidate.files, device, frozen=True)
        if candidate.has_images:
            self._model = replace(self._model, sight=Sight.of(self._model.module, candidate.files))
        longest = candidate.longest + self._task.max_new_tokens
        self._forward, _ = choose_forward(self._model, device, candidate.longest, warn)
        self._sampler = ModelSampler(self._model, self._forward, workers_to_fill=1)
        self.is_thread_safe = not (on_gpu or has_own_cache(self._model, self._forward, longest))

    def answer(self, rows: Sequence[Row]) -> list[Answer]:
        """Returns the answer to each row."""
        answers = self._task.answer(self._sampler, [encode(row, self._task)[1] for row in rows])
        if failure := next(filter(None, (each.episode.failure for each in answers.values())), None):
            raise failure
        return [answers[index] for index in range(len(rows))]

    def __call__(self, rows: Sequence[Row]) -> list[Answered]:
        """Returns each row's loss and, if the task has room for one, its answer."""
        examples, questions = zip(*(encode(row, self._task) for row in rows), strict=True)
        examples = tuple([] for _ in rows) if self._is_served else examples
        every = [example for some in examples for example in some]
        if any(example.alternatives for example in every):
            return self._ranked(every, questions)
        micro_batches = self._forward.micro_batches(every) if every else ()
        logprobs = [self._forward(some).logprobs().cpu().numpy() for some in micro_batches]
        counts = [sum(len(example.targets) for example in some) for some in examples]
        losses = [-each.sum() for each in np.split(np.concatenate([[], *logprobs]), np.cumsum(counts[:-1], dtype=int))]
        if broken := [row for row, loss in zip(rows, losses, strict=True) if not np.isfinite(loss)]:
            raise TruetuneError(f"{self._name}: its loss on the row {quote(broken[0].id)} is NaN. Check its weights.")
        answers = self._task.answer(self._sampler, questions) if self._task.max_new_tokens else {}
        return [
            Answered(replace(question, prompt=[], target=[], images=()), answers.get(index), float(loss), count)
            for index, (question, loss, count) in enumerate(zip(questions, losses, counts, strict=True))
        ]

    def _ranked(self, pairs: Sequence[Example], questions: Sequence[Question]) -> list[Answered]:
        """Returns a reward model's loss on each pair, and both scores as its answer."""
        batches = ([each for pair in some for each in pair.sequences] for some in self._forward.micro_batches(pairs))
        scores = [both for some in batches for both in self._forward(some).logits(slice(None)).view(-1, 2).tolist()]
        return [
            Answered(
                replace(question, prompt=[], target=[]),
                Answer([0], outputs=both),
                float(np.logaddexp(0, both[1] - both[0])),
                1,
            )
            for question, both in zip(questions, scores, strict=True)
        ]


def scored_rows(task: Task, answered: Sequence[Answered]) -> list[ScoredRow]:
    """Returns the rows with their scores, and each with its `loss` summed over its `tokens`."""
    rows: list[ScoredRow] = [{"group": each.question.group, "scores": {}} for each in answered]
    if task.max_new_tokens:
        rows = task.scored([each.question for each in answered], [each.answer or Answer() for each in answered])
    return [row | {"loss": each.loss, "tokens": each.supervised} for row, each in zip(rows, answered, strict=True)]


def in_groups(rows: Iterable[Row], count: int, on_gpu: bool) -> Iterator[list[Row]]:
    """Cuts the rows into those that one call takes. That, and not who makes the call, decides an answer's rounding."""
    from truetune.model.sampling.sampler import GROUP_ROWS, group_size

    rest = iter(rows)
    size = group_size(count, GROUP_ROWS["cuda" if on_gpu else "cpu"])
    return iter(lambda: list(islice(rest, size)), [])
