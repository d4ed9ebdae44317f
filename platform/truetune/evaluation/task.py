"""Has a model answer questions, greedily unless it is given a temperature, and scores the answers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from truetune.data.examples import Example
from truetune.data.randomness import key
from truetune.data.tokenize.question import Question
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError, TruetuneError, quote
from truetune.evaluation.call_probes import call_syntax
from truetune.evaluation.episodes.world import World
from truetune.evaluation.journal import Journal
from truetune.evaluation.label_figures import label_figures
from truetune.evaluation.scoring.attempt import Attempt, Score
from truetune.evaluation.scoring.call_syntax import CallSyntax
from truetune.evaluation.scoring.metrics import METRICS
from truetune.evaluation.scoring.scorers import Scorers
from truetune.job.schema import JUDGE
from truetune.model.sampling.constraints import Constraint
from truetune.model.sampling.contract import Answer, Decoding, Prompt, Reply, Sampler
from truetune.storage.location import Location

UNSTOPPED = "unstopped"  # the score that is 1 for an answer that was cut off
ScoredRow = dict[str, Any]  # id, prompt, reference, answer, group, scores and any reasons
Answers = Sequence[Answer]


@dataclass(frozen=True)
class Task:
    """How a model is asked and scored. Ray's controller unpickles it too, so it imports no torch."""

    tokenizer: RowTokenizer
    stops: tuple[int, ...]
    context: int | None
    max_new_tokens: int
    scorers: Scorers | None = None
    temperature: float = 0
    seed: int = 0
    constraint: Constraint | None = None
    world: World | None = None  # with one, each answer is an episode
    counts_turns: bool = False  # whether an episode's counts of turns and calls are among its scores

    @property
    def vocabulary(self) -> int:
        """The ids below it are known to the model, and to any teacher."""
        return self.tokenizer.vocab_size

    def room(self, prompt: Sequence[int]) -> int:
        if self.tokenizer.head:
            return 1
        return max(1, min(self.max_new_tokens, (self.context or 2**31) + 1 - len(prompt)))

    def answer(self, sampler: Sampler, questions: Sequence[Question], workers: Group = ALONE) -> dict[int, Answer]:
        """Returns this worker's answers, by their questions' indexes."""
        prompts = [
            Prompt(x.prompt, self.room(x.prompt), key("sample", self.seed, x.id), images=x.images, about=x)
            for x in questions
        ]
        decoding = Decoding(self.stops, self.temperature, constraint=self.constraint, reply=self.reply)
        answers = sampler(prompts, decoding, workers)
        self._write_journals()
        return answers

    @property
    def has_episodes(self) -> bool:
        return bool(self.world)

    @property
    def reply(self) -> Reply | None:
        return partial(self.world.reply, tokenizer=self.tokenizer) if self.world else None

    def with_world(self, world: World | None, setting: str) -> "Task":
        """Returns the task whose answers are episodes in this world. `setting` is how a user names a chat template."""
        if not world:
            return self
        tokenizer = replace(self.tokenizer, episode_tools=world.schemas)
        return replace(self, tokenizer=tokenizer, world=world.for_model(tokenizer, setting))

    def question_of(self, prompt: Example) -> Question:
        return Question.from_json(prompt.loss_inputs["question"], [])

    def has_stopped(self, answer: Answer) -> bool:
        return bool(self.tokenizer.head) or (answer.tokens[-1] in self.stops and not answer.episode.is_cut_off)

    def written(self, answer: Answer) -> str:
        """Returns an answer's last turn without its stop token; or the label or the score that a head has given."""
        if head := self.tokenizer.head:
            return head.labels[answer.tokens[0]] if head.labels else f"{answer.outputs[0]:.6g}"
        turn = answer.tokens[answer.episode.turn_start :]
        return self.tokenizer.decode(turn[:-1] if turn[-1] in self.stops else turn)

    def run(self, sampler: Sampler, questions: Sequence[Question], workers: Group = ALONE) -> list[ScoredRow]:
        """Returns every question's row. Each worker scores its own answers, and all raise a scorer's first error."""
        answers = dict(sorted(self.answer(sampler, questions, workers).items()))
        own: list[tuple[int, ScoredRow | TruetuneError]]
        try:
            own = list(zip(answers, self.scored([questions[n] for n in answers], list(answers.values())), strict=True))
        except TruetuneError as error:
            own = [(min(answers), error)]
        rows = []
        for _, row in sorted(workers.gather(own), key=lambda pair: pair[0]):
            if isinstance(row, TruetuneError):
                raise row
            rows.append(row)
        return rows

    def check(self, questions: Iterable[Question]) -> None:
        """Raises if the scorers can't score some question, or fail on the first."""

        def with_its_reference(question: Question) -> Attempt:
            assert self.scorers
            if question.reference is None and question.target:
                raise InputError(
                    f"{self.scorers.keys[0]}: the row {quote(question.id)} is plain text, "
                    "which has no answer to score. Leave it out."
                )
            if question.has_images and JUDGE in self.scorers.names:
                raise InputError(
                    f"{self.scorers.keys[0]}: the row {quote(question.id)} has an image, and a judge reads only text. "
                    "Use another metric."
                )
            attempt = self._attempt(
                question, Answer(question.target or [0 if self.tokenizer.head else self.stops[0]], outputs=[0])
            )
            return replace(attempt, answer=question.reference or "")

        if self.scorers:
            self.scorers.check(map(with_its_reference, questions))

    def judged(self, questions: Sequence[Question], answers: Sequence[Answers]) -> list[list[ScoredRow]]:
        """Returns a row for each of each question's answers, with the scorers' scores."""
        if failure := next(filter(None, (each.episode.failure for some in answers for each in some)), None):
            raise failure
        pairs = zip(questions, answers, strict=True)
        groups = [[self._attempt(x, answer, draw) for draw, answer in enumerate(some)] for x, some in pairs]
        found = self.scorers.score(groups) if self.scorers else [[{} for _ in group] for group in groups]
        self._write_journals()
        return [
            [_row(question, attempt, scores) for attempt, scores in zip(group, some, strict=True)]
            for question, group, some in zip(questions, groups, found, strict=True)
        ]

    def scored(self, questions: Sequence[Question], answers: Answers) -> list[ScoredRow]:
        """As `judged`, for one answer to each question, with what else is known of how each has ended."""
        rows = [row for [row] in self.judged(questions, [[answer] for answer in answers])]
        for row, answer in zip(rows, answers, strict=True):
            if not (head := self.tokenizer.head):
                row["scores"][UNSTOPPED] = float(not self.has_stopped(answer))
                row["scores"] |= answer.episode.figures if self.world and self.counts_turns else {}
            elif head.labels:
                row["probability"] = probability_of(answer)
            elif len(answer.outputs) == 2:  # a pair's two scores
                row["scores"]["reward_accuracy"] = float(answer.outputs[0] > answer.outputs[1])
        return rows

    def scored_examples(self, prompts: Sequence[Example], answers: Sequence[Answers]) -> list[list[ScoredRow]]:
        """As `judged`, for the prompts of a training step."""
        return self.judged(list(map(self.question_of, prompts)), answers)

    def working_for(self, store: Location | None, should_stop: Callable[[], bool] = bool) -> "Task":
        """Returns the task with scorers that keep what must be kept in `store`, and that heed a request to stop."""
        return self.placed(store=store, should_stop=should_stop)

    def placed(self, **changes: Any) -> "Task":
        """Returns the task with changes to the `Place` where its scorers, tools and environment work."""
        parts: dict[str, Any] = {"scorers": self.scorers, "world": self.world}
        return replace(self, **{name: x and replace(x, place=replace(x.place, **changes)) for name, x in parts.items()})

    def for_training(self) -> "Task":
        return self.placed(journal=replace(self._journals[0], kind="train")) if self._journals else self

    @property
    def _journals(self) -> list[Journal]:
        return [each.place.journal for each in (self.scorers, self.world) if each]

    def _write_journals(self) -> None:
        for journal in self._journals:
            journal.write()

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        names = self.scorers.names if self.scorers else []
        is_needed = any(METRICS[name].reads_calls for name in names if name in METRICS)
        return call_syntax(self.tokenizer.template) if is_needed and self.tokenizer.template else None

    def _attempt(self, question: Question, answer: Answer, draw: int = 0) -> Attempt:
        has_stopped, written = self.has_stopped(answer), self.written(answer)
        turns = list(answer.episode.messages)
        if self.world and not (turns and turns[-1]["role"] == "assistant"):  # its last turn was cut off
            turns.append({"role": "assistant", "content": written})
        return Attempt(
            id=question.id,
            prompt=question.asked,
            answer=question.without_reasoning(written, has_stopped),
            reference=question.reference,
            metadata=question.metadata,
            written=written,
            reasoning=question.reasoning_in(written),
            tokens=answer.tokens,
            context=question.context,
            tools=question.tools,
            calls=question.calls,
            call_syntax=self._call_syntax,
            has_stopped=has_stopped,
            draw=draw,
            turns=turns,
        )


def probability_of(answer: Answer) -> float:
    """Returns the probability that a classifier gives the label that it has chosen."""
    chosen = answer.outputs[answer.tokens[0]]
    return 1 / math.fsum(math.exp(min(each - chosen, 700)) for each in answer.outputs)


def _row(question: Question, attempt: Attempt, scores: dict[str, Score]) -> ScoredRow:
    texts: ScoredRow = {
        "id": question.id,
        "prompt": question.asked,
        "reference": question.reference,
        "answer": attempt.written,
    }
    reasons = {name: score.reason for name, score in scores.items() if score.reason is not None}
    texts |= {"turns": attempt.turns} if attempt.turns else {}
    values = {name: score.value for name, score in scores.items()}
    return texts | {"group": question.group, "scores": values} | ({"reasons": reasons} if reasons else {})


def mean_scores(rows: Sequence[ScoredRow]) -> dict[str, float]:
    """Returns each metric's mean over the rows that it applies to, if there are any."""
    given = {name: [x["scores"][name] for x in rows if x["scores"][name] is not None] for name in rows[0]["scores"]}
    return {name: math.fsum(scores) / len(scores) for name, scores in given.items() if scores} | label_figures(rows)
