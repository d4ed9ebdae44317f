"""A loss of the user's own: a function of one example's log-probabilities, under autograd."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.errors import InputError, quote
from truetune.job.user_code import UserFunction, describe_error
from truetune.losses.cross_entropy import CrossEntropy
from truetune.losses.objective import LossOutput
from truetune.model.forward.contract import ForwardOutput

KEY = "loss.function"
KEYWORDS = ("logprobs", "metadata", "targets", "logits")
LOGIT_COPIES = 5  # the logits, their log-softmax, the gradients of both, and one more for the function's own use


class LossFunction:
    """Calls a user's function on one example, and refuses a result that can't be trained on."""

    def __init__(self, function: Callable[..., Any], where: str) -> None:
        """`where` says how the user named the function, for messages."""
        if not callable(function):
            raise InputError(f"{where} isn't a function. Pass the function itself, or name its file in {KEY}.")
        self._function, self._where = function, where
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        if unknown := [name for name, each in named.items() if name not in KEYWORDS and each.default is each.empty]:
            raise InputError(
                f"{where} names {unknown[0]}, which it can't be given. It may name any of {', '.join(KEYWORDS)}."
            )
        self.takes_logits = "logits" in named  # they are costly, so `**kwargs` doesn't get them
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._keywords = set(KEYWORDS) if takes_any else set(named)

    @staticmethod
    def in_job(functions: Mapping[str, UserFunction]) -> "LossFunction":
        function = functions[KEY]
        return LossFunction(function.resolve(), f"{KEY}: {function.file}:{function.name}")

    @torch.enable_grad()
    def of_logprobs(self, logprobs: Tensor, targets: Tensor, example: Example) -> tuple[Tensor, Tensor]:
        """Returns the example's loss, and its gradient with respect to logprobs[T]."""
        logprobs = logprobs.detach().requires_grad_()
        return self._differentiate(logprobs, example, logprobs=logprobs.clone(), targets=targets.clone())

    @torch.enable_grad()
    def of_logits(self, logits: Tensor, targets: Tensor, example: Example) -> tuple[Tensor, Tensor]:
        """Returns the example's loss, and its gradient with respect to logits[T, V]."""
        logits = logits.detach().requires_grad_()
        logprobs = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        return self._differentiate(logits, example, logprobs=logprobs, targets=targets.clone(), logits=logits)

    def _differentiate(self, variable: Tensor, example: Example, **offered: Any) -> tuple[Tensor, Tensor]:
        if not example.id:  # a sharded worker's filler is no row of the user's
            return variable.new_zeros(()), torch.zeros_like(variable)
        where = f"{self._where}, on the row {quote(example.id)},"
        offered["metadata"] = deepcopy(example.loss_inputs.get("metadata", {}))
        try:
            loss = self._function(**{name: value for name, value in offered.items() if name in self._keywords})
            grad = None
            if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
                [grad] = torch.autograd.grad(loss.sum(), variable, allow_unused=True)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            file = getattr(getattr(self._function, "__code__", None), "co_filename", "")
            raise InputError(f"{where} raised {describe_error(error, file)}. Correct it.") from error
        if not isinstance(loss, Tensor | int | float) or isinstance(loss, bool):
            raise InputError(f"{where} returned a {type(loss).__name__}. Make it return a scalar tensor.")
        if isinstance(loss, Tensor) and loss.ndim:
            raise InputError(f"{where} returned the shape {list(loss.shape)}. Sum it, so that it returns a scalar.")
        if grad is not None:
            return torch.as_tensor(loss).detach().float(), grad
        if loss != 0:  # a plain zero leaves a row out
            raise InputError(
                f"{where} returned a value with no gradient, so the model would learn nothing. Compute it from "
                "logprobs or logits with torch's operators, and not with .item(), .detach() or NumPy."
            )
        return variable.new_zeros(()), torch.zeros_like(variable)


@dataclass
class OwnLoss(CrossEntropy):
    """A step's loss is the sum of the function's values, divided by the step's supervised tokens.

    A validation doesn't call the function: it measures cross-entropy, so that `val_loss` compares with any other run's.
    """

    function: LossFunction | None = None  # a Session's; left out, the job's

    metrics = ("ce_loss",)
    validation_metric = "ce_loss"

    def __post_init__(self) -> None:
        self._function = self.function or LossFunction.in_job(self.functions)

    @classmethod
    def check(cls, functions: Mapping[str, UserFunction], example: Example, vocabulary: int) -> None:
        """Calls the function once, on the predictions of a model that knows nothing."""
        function, targets = LossFunction.in_job(functions), torch.from_numpy(example.targets).long()
        if function.takes_logits:
            function.of_logits(torch.zeros(len(targets), vocabulary), targets, example)
        else:
            function.of_logprobs(-torch.full(targets.shape, float(vocabulary)).log(), targets, example)

    @classmethod
    def whole_logit_copies(cls, functions: Mapping[str, UserFunction]) -> float:
        return LOGIT_COPIES if LossFunction.in_job(functions).takes_logits else 0

    def loss_and_backward(self, output: ForwardOutput, examples: Any) -> LossOutput:
        if output.grad_scale is None:
            plain = super().loss_and_backward(output, examples)
            return LossOutput(plain.losses, plain.correct, {"ce_loss": plain.losses})
        ends = accumulate(len(example.targets) for example in examples)
        spans = [slice(start, end) for start, end in pairwise([0, *ends])]  # each example's supervised tokens
        compute = self._from_logits if self._function.takes_logits else self._from_logprobs
        return LossOutput.join(compute(output, examples, spans))

    def _from_logprobs(
        self, output: ForwardOutput, examples: Sequence[Example], spans: list[slice]
    ) -> list[LossOutput]:
        logprobs, correct, backward = output.sequence_logprobs(self.chunk_scale)
        results, grads = [], []
        for example, span in zip(examples, spans, strict=True):
            loss, grad, failure = _attempt(self._function.of_logprobs, logprobs[span], output.targets[span], example)
            results.append(_by_token(loss, -logprobs[span], correct[span], failure))
            grads.append(grad)
        backward(torch.cat(grads))
        return results

    def _from_logits(self, output: ForwardOutput, examples: Sequence[Example], spans: list[slice]) -> list[LossOutput]:
        """Runs the head on one example at a time, so that only that example's logits exist."""
        in_order = iter(examples)

        def example_loss(logits: Tensor, span: slice) -> LossOutput:
            loss, grad, failure = _attempt(self._function.of_logits, logits, output.targets[span], next(in_order))
            ce_losses, correct = output.cross_entropy_in_place(logits, span)
            logits.copy_(grad)
            return _by_token(loss, ce_losses, correct, failure)

        return output.apply_loss(example_loss, chunks=spans)


def _attempt(
    differentiate: Callable[..., tuple[Tensor, Tensor]], values: Tensor, targets: Tensor, example: Example
) -> tuple[Tensor, Tensor, InputError | None]:
    """Returns an example's loss and gradient; or, if the function fails, a loss of NaN, no gradient and the error."""
    try:
        return *differentiate(values, targets, example), None
    except InputError as error:
        return values.new_full((), torch.nan), torch.zeros_like(values), error


def _by_token(loss: Tensor, ce_losses: Tensor, correct: Tensor, failure: InputError | None) -> LossOutput:
    """Shares an example's loss out among its supervised tokens, which are what a step's sums count."""
    return LossOutput((loss / len(ce_losses)).expand(len(ce_losses)), correct, {"ce_loss": ce_losses}, failure)
