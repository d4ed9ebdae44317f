"""`truetune.Session`: a job's run in the caller's own process, with a loop that the caller writes."""

import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from truetune.api.function_pin import function_pin
from truetune.api.hooks import refuse_trainer_hooks
from truetune.api.jobs import GivenJob
from truetune.api.opening import on_first_worker, on_stderr, open_run, together, without_progress_bars
from truetune.api.own_examples import OwnExample, own_step
from truetune.data.examples import Step
from truetune.data.randomness import key
from truetune.data.tokenize.asking import prompt_as_trained
from truetune.distributed.group import Group
from truetune.errors import InputError, TruetuneError, quote
from truetune.losses.objective import Objective
from truetune.losses.own_loss import LossFunction, OwnLoss
from truetune.losses.router import with_router_loss
from truetune.model.sampling.contract import Decoding, Prompt
from truetune.runs.departures import Departures
from truetune.runs.record import Departure, read_record
from truetune.runs.results.summary import Metrics, read_summary
from truetune.session.driver import export, finish_run
from truetune.session.worker import WorkerSession
from truetune.storage.location import Location

Loss = Callable[..., Any]


class Session(WorkerSession):
    """A job's run, driven a step at a time. This loop leaves a run folder with the bytes of `truetune train`:

        with truetune.Session("job.yaml", "train.epochs=2") as session:
            for step in session.steps():
                metrics = session.forward_backward(step)
                session.optim_step()
            summary = session.finish()

    Where torch.distributed is set up, as in a TorchTrainer function, every worker makes one, and makes the same calls.
    """

    def __init__(
        self,
        job: GivenJob,
        *overrides: str,
        loss: Loss | None = None,
        change_loss: bool = False,
        from_run: str | os.PathLike[str] | None = None,
        verbose: bool = True,
        track: bool = True,
    ) -> None:
        """Opens the job's run at its newest checkpoint.

        `job` is a path or a dict. `loss` is the default of `forward_backward`, and `change_loss` lets a run resume
        with another loss than it had. `from_run` is the command's `--from`. Without `verbose` it prints only warnings,
        and without `track` it leaves MLflow to a later `truetune sync`.
        """
        refuse_trainer_hooks(self)
        self._group, self._display = Group.world(), on_stderr(verbose)
        self._loss, self._may_change_loss = loss, change_loss
        self._summary: dict[str, Any] | None = None
        self._is_open = False
        self._planned_step: Step | None = None  # the latest from `steps`
        self._pending: list[Departure] = []  # those of the gradient that waits for its update
        self._sampled = Counter[tuple[int, int]]()  # how often each list of prompts has been sampled at each step
        if loss is not None:
            _loss_function(loss)  # for its refusals, which need no model
            if from_run is not None:
                raise InputError(
                    "from_run: it reuses steps of the job's own loss. Name yours in the job, as loss.function."
                )
        self._progress_bars = nullcontext if verbose else without_progress_bars
        with ExitStack() as resources, self._progress_bars():
            run = open_run(job, overrides, from_run, track, self._display, self._group, resources)
            super().__init__(run.config, run.host, self._group, run.log)
            resources.push(self._resources)
            self.planned, self.folder = run.planned, run.config.folder
            self._objective_of(loss)  # for its refusals
            record = read_record(self.folder)
            self._prompting = record.prompting
            self._group.wait()  # all have read the record before the first worker changes it
            writes = self._group.leads and not self._was_finished
            done = read_summary(self.folder)["total_steps"] if self._was_finished else self.state.step
            self._departures = Departures(self.folder, record.departures, done, writes)
            if loss is not None and not change_loss:
                self._departures.check_loss(self._pin_of(loss), done + 1)
            self._run_resources = resources.pop_all()
        self._is_open = True
        weakref.finalize(self, self._run_resources.close)  # so that one that is dropped frees its folder

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Saves the last whole step, and frees the run. The same program then carries on from there."""
        if not self._is_open:
            return
        self._is_open = False
        with ExitStack() as ending:
            ending.callback(self._run_resources.__exit__, kind, error, traceback)
            is_alone_in_failing = error is not None and self._group.size > 1  # the others might never join the save
            if not (self._was_finished or self._loop.is_updating or is_alone_in_failing):
                self._checkpointer.save()

    def close(self) -> None:
        """Does what the end of a `with` block does, for a notebook."""
        self.__exit__(None, None, None)

    @property
    def total_steps(self) -> int:
        """How many steps the job plans."""
        return self.trainer.total_steps

    @property
    def validations(self) -> list[Metrics]:
        """The metrics of each validation so far, from that of step 0 on."""
        return [self._method.shown(point) for point in self.state.history if "val_loss" in point]

    def steps(self) -> Iterator[Step]:
        """Yields the job's steps from the newest checkpoint on, until they or train.patience run out."""
        self._require_open()
        if self._was_finished:
            self._display.warn(
                f"{self.folder.path} is finished, so this loop trains nothing, and its model is the earlier one. "
                "To train with another loss or other examples, set another output."
            )
        return map(self._handed_out, super().steps())

    def _handed_out(self, step: Step) -> Step:
        self._planned_step = step
        return step

    def forward_backward(
        self,
        step: Step | Iterable[OwnExample] | None = None,
        *,
        loss: Loss | None = None,
        examples: Iterable[OwnExample] | None = None,
    ) -> Metrics:
        """Computes the gradient of a step, and returns its `loss` and its other metrics.

        `step` is one from `steps()`, or a list of rows of the caller's own. `examples` are such rows too, which take
        the place of a step's. `loss` is a function of an example's `logprobs` and `metadata`. As in torch, a second
        call before `optim_step` adds its gradient to the first's.
        """
        self._require_unfinished()
        own = examples if examples is not None or isinstance(step, Step) else step
        if own is not None or not isinstance(step, Step):
            number = step.number if isinstance(step, Step) else self.state.step + 1
            step = own_step(() if own is None else own, number, self.planned, self._prompting, self._group)
        elif step is not self._planned_step:  # the caller may have changed it, so no other run may reuse it
            step = replace(step, content="")
        loss = self._loss if loss is None else loss
        objective = self._objective_of(loss)
        pin = None if loss is None else self._pin_of(loss)
        if not self._may_change_loss:
            self._departures.check_loss(pin, step.number)
        accumulates = self._loop.has_gradient
        with self._working():
            metrics = self._loop.forward_backward(step, objective)
        if not accumulates:
            self._pending = []
        self._pending.append(Departure(what="loss", step=step.number, pin=pin))
        if own is not None:
            self._pending.append(Departure(what="examples", step=step.number))
        if accumulates:
            self._pending.append(Departure(what="accumulation", step=step.number))
        return self._method.shown(metrics)

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Updates the weights, at the rate `lr` or else the job's. Returns the step's metrics.

        It then validates and saves a checkpoint, if the job says that either is due.
        """
        self._require_unfinished()
        number = self.state.step + 1
        if lr is not None:
            lr = _number("lr", lr)
        if self._loop.has_gradient:
            if lr not in (None, self.trainer.schedule.rate(number)):
                self._pending.append(Departure(what="rate", step=number))
            # The caller's own losses go first: the job's is recorded only in a run that has another too.
            for departure in sorted(self._pending, key=lambda each: each.pin is None):
                self._departures.note(departure)
        return super().optim_step(lr)

    def zero_grad(self) -> None:
        """Forgets the gradient of the calls of `forward_backward` since the last `optim_step`."""
        self._loop.zero_grad()

    def sample(
        self,
        prompts: Sequence[str | Sequence[Mapping[str, Any]]],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """Returns the model's answer to each prompt, which is a string or a list of messages.

        A string is put to the model as `truetune generate` would. At temperature 0 the answers are greedy. Above it,
        the draws follow from `seed`, the job's seed, the step and the prompt's place in the list. The same
        call gives other answers when it is repeated.
        """
        self._require_weights()
        if isinstance(prompts, str | Mapping):
            raise InputError("prompts: it is one prompt. Put it in a list.")
        if not (isinstance(max_new_tokens, int) and max_new_tokens >= 1):
            raise InputError(f"max_new_tokens is {quote(max_new_tokens)}. Make it a whole number from 1.")
        info, asked = self.planned.info, []
        prompts = list(prompts)
        call = self.state.step, key(prompts, seed, temperature)
        self._sampled[call] += 1
        for position, prompt in enumerate(prompts):
            tokens, images = prompt_as_trained(prompt, info.tokenizer, self._prompting, f"prompts[{position}]")
            if images and not self.trainer.model.sight:
                raise InputError(f"prompts[{position}]: has an image, and none of the job's rows has. Leave it out.")
            room = min(max_new_tokens, info.context - len(tokens)) if info.context else max_new_tokens
            room = min(room, 1) if info.tokenizer.head else room
            if room < 1:
                raise InputError(
                    f"prompts[{position}]: is {len(tokens):,} tokens, and the model was made for {info.context:,}. "
                    "Shorten it."
                )
            draws = key(
                "sample", self.trainer.settings.seed, "session", seed, self.state.step, self._sampled[call], position
            )
            asked.append(Prompt(tokens, room, draws, images=images))
        if not asked:
            return []
        if any(each != asked for each in self._group.gather([asked])):
            raise InputError("prompts: the workers have different ones. Pass all of them on every worker.")
        decoding = Decoding(info.all_stops, _number("temperature", temperature), info.tokenizer.vocab_size)
        with self._working():
            answers = dict(self._group.gather(list(self.trainer.sampler(asked, decoding, self._group).items())))
        return [self.config.tasks.task.written(answers[position]) for position in range(len(asked))]

    def evaluate(self) -> Metrics:
        """Returns the `val_` metrics of the model as it is now. They stay out of the run's history."""
        self._require_weights()
        return super().evaluate()

    def save(self) -> Location | None:
        """Writes a checkpoint now, and returns its folder. Before the first step there is none."""
        self._require_unfinished()
        return super().save()

    def finish(self) -> dict[str, Any]:
        """Saves and merges the model, logs it to MLflow, closes the Session, and returns what summary.json holds."""
        if self._summary:
            return self._summary
        self._require_open()
        if not (self._was_finished or self.state.step):
            raise InputError("finish: no step has been taken, so there is no model. To leave the run, call close().")
        with self._closed_after(), self._progress_bars():
            if not self._was_finished:
                if not self.is_done:
                    self._departures.note(Departure(what="end", step=self.state.step))
                history = self._ship()
                on_first_worker(self._group, lambda: finish_run(self.planned, history, self._display))
            on_first_worker(self._group, lambda: export(self.planned.inputs, self._display))
        self._group.wait()  # for the first worker to write the MLflow run's id
        self._summary = together(self._group, lambda: read_summary(self.folder))
        return self._summary

    @contextmanager
    def _closed_after(self) -> Iterator[None]:
        """Frees the run after the block, with no checkpoint: saving the model has merged and rounded the weights."""
        self._is_open = False
        with self._run_resources:
            yield

    def _objective_of(self, loss: Loss | None) -> Objective | None:
        """Returns the objective that computes the caller's loss, or None for the job's own."""
        if loss is None:
            return None
        if not self._method.takes_own_loss:
            raise InputError(f"loss: the job's {self.planned.job.objective_key} section chooses the loss. Keep one.")
        function = _loss_function(loss)
        return with_router_loss(OwnLoss(None, self.trainer.model, self.trainer.forward, function=function))

    def _pin_of(self, loss: Loss) -> str:
        """Returns the first worker's pin of the function, which may read a number such as the worker's rank."""
        [pin] = self._group.gather([function_pin(loss)] if self._group.leads else [])
        return pin

    def _require_open(self) -> None:
        if not self._is_open:
            raise InputError("This Session is closed. Open another on the same job, which has the saved weights.")
        if self._loop.is_updating:
            raise TruetuneError(
                "An update of the weights was interrupted halfway. Close this Session and open another, which carries "
                "on from the last checkpoint."
            )

    def _require_unfinished(self) -> None:
        self._require_open()
        if self._was_finished:
            raise InputError(f"{self.folder.path}: the run is finished, so it takes no more steps. Set another output.")

    def _require_weights(self) -> None:
        self._require_open()
        if self._was_finished and not self.state.step:
            raise InputError(
                f"{self.folder.path}: the checkpoint of its kept step is gone or damaged. Use `truetune generate` "
                "and `truetune eval`, which read the saved model."
            )


def _loss_function(loss: Loss) -> LossFunction:
    name = quote(loss) if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return LossFunction(loss, f"loss: {name}")


def _number(name: str, value: Any) -> float:
    """Returns an argument as a float, and refuses one that is negative or no finite number."""
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} is {quote(value)}. Make it a number from 0.")
    return float(value)
