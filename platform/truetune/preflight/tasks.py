"""Chooses the validation rows that a run's model answers: a few as samples, and those of its `eval` section."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.mixture import short_names
from truetune.data.tokenize.question import Question
from truetune.errors import InputError, nearest, quote
from truetune.evaluation import label_figures
from truetune.evaluation.episodes.world import World
from truetune.evaluation.questions import choose_questions, usual_room
from truetune.evaluation.scoring.metrics import with_companions
from truetune.evaluation.scoring.scorers import Scorer, Scorers
from truetune.evaluation.task import UNSTOPPED, Task
from truetune.job.schema import Job
from truetune.preflight.model_info import ModelInfo
from truetune.train.selection import Criterion

SAMPLE_TOKENS = 48  # the length of a sample answer
FREE_SAMPLE_TOKENS = 512  # the limit under preference tuning, which doesn't teach the model an answer's length


@dataclass(frozen=True)
class RunTasks:
    """The prompts that a run's model answers: `samples` for people to read, and `questions` to be scored."""

    task: Task  # how to answer and score; for the samples, its max_new_tokens is replaced
    samples: Sequence[Question]
    questions: Sequence[Question]  # none without an `eval` section
    room_to_stop: int  # after training, a sample answer that is longer than this counts as not stopping

    @property
    def warnings(self) -> list[str]:
        """A warning if some questions' right answers are longer than the model is allowed to write."""
        if cut := sum(len(each.target) > self.task.room(each.prompt) for each in self.questions):
            return [
                f"{cut:,} of the {len(self.questions):,} references are longer than eval.max_new_tokens "
                f"({self.task.max_new_tokens}), so a right answer would be cut off. Raise it, or leave it out."
            ]
        return []


def find_scorers(job: Job, resumes: bool = False, judge: Scorer | None = None) -> Scorers | None:
    """Returns the scorers of eval.metrics, or None if the job has no `eval` section.

    Raises if train.best_by names a metric that the job never reports, or one with no known better direction.
    """
    keys = "eval.metrics", "eval.answer"
    scorers = None
    if job.eval:
        scorers = Scorers.of(with_companions(job.eval.metrics), job.eval.answer, keys, job.scoring, judge, not resumes)
    of_objective = list(job.method.metrics)
    if scorers and (taken := [name for name in scorers.names if name in of_objective]):
        raise InputError(f"eval.metrics: this job's loss has a metric {taken[0]} too. Rename the function.")
    names = ["loss", "perplexity", "accuracy", *of_objective]
    if scorers:
        names += [*scorers.names, *(label_figures.NAMES if job.method.head else [UNSTOPPED])]
    if len(sources := short_names(job.data, "val")) > 1:
        names += [f"loss_{name}" for name in sources]
    known = list(job.method.shown({f"val_{name}": 0 for name in names}))
    criterion = Criterion.of(job)
    if criterion.metric not in known:
        match = nearest(f"val_{job.train.best_by.removeprefix('val_')}", known)
        raise InputError(
            f"train.best_by: this job has no metric {quote(job.train.best_by)}. "
            f"{f'Did you mean {match}? ' if match else ''}It has {', '.join(known)}; eval.metrics adds others."
        )
    if not (criterion.better or resumes):
        name = criterion.metric.removeprefix("val_")
        is_own = job.eval and name in job.eval.directions
        fix = "Name it in eval.lower_is_better or eval.higher_is_better" if is_own else "Choose by another metric"
        raise InputError(f"train.best_by: nothing says whether {name} is better when lower or when higher. {fix}.")
    return scorers


def choose_tasks(
    job: Job, scorers: Scorers | None, info: ModelInfo, index: SplitIndex, examples: ExampleIndex, world: World | None
) -> RunTasks:
    """Chooses the sample prompts and the `eval` questions among the validation `examples`, and tests the scorers."""
    task = Task(info.tokenizer, info.all_stops, info.context, SAMPLE_TOKENS)
    if world and job.method.rollouts:
        task = replace(task.with_world(world, "model.chat_template"), max_new_tokens=job.method.rollouts.max_new_tokens)
    examples = examples.take(index.thumbs[examples.rows] >= 0)  # a bad answer is no reference
    is_scorer = job.method.head and not job.method.head.labels
    samples = choose_questions(index, examples, info.tokenizer, 0 if is_scorer else job.train.samples)
    room_to_stop = FREE_SAMPLE_TOKENS if job.method.rows in ("pairs", "feedback") else SAMPLE_TOKENS
    if not (job.eval and scorers):
        return RunTasks(task, samples, (), room_to_stop)
    questions = choose_questions(index, examples, info.tokenizer, job.eval.rows)
    if not questions:
        raise InputError("eval: no validation row has a good answer to compare with. Add some, or leave it out.")
    task = replace(task, scorers=scorers)
    task.check(questions)
    rollouts = job.method.rollouts
    usual = rollouts.max_new_tokens if rollouts else usual_room([len(each.target) for each in questions])
    room = job.eval.max_new_tokens or usual
    return RunTasks(replace(task, max_new_tokens=room), samples, questions, SAMPLE_TOKENS)
