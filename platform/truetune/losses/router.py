"""A mixture of experts' load-balancing loss, for a model whose config asks for it."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.errors import InputError
from truetune.kernels.transfer import to_device
from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward.contract import ForwardOutput
from truetune.model.weights.architecture import text_body


def router_weight(config: Any) -> float:
    """Returns the coefficient of the router's loss. As in transformers, it is 0 without `output_router_logits`."""
    text = config.get_text_config()
    return getattr(text, "router_aux_loss_coef", 0) if getattr(text, "output_router_logits", False) else 0


def balancing_loss_of(model: Any) -> Any:
    """Returns transformers' `load_balancing_loss_func` for the model, or None if the model has no router loss."""
    function = getattr(sys.modules[type(text_body(model)).__module__], "load_balancing_loss_func", None)
    return function if router_weight(model.config) else None


def with_router_loss(objective: Objective) -> Objective:
    """Returns the objective with the router's loss added, if the model's config asks for one."""
    return WithRouterLoss(objective) if balancing_loss_of(objective.model.module) else objective


def check_takes_router_loss(objective: type[Objective]) -> None:
    """Raises InputError if the router's loss can't be added to this objective.

    `WithRouterLoss` doesn't pass on the methods checked here, so the objective must not override them.
    """
    for step in ("divisor", "rollout", "start_step", "run"):
        if getattr(objective, step) is not getattr(Objective, step):
            raise InputError(
                "model.name: its config asks for a router's loss, which only a loss over a manifest's tokens can take. "
                "Set output_router_logits to false in its config.json."
            )


class WithRouterLoss(Objective):
    """Adds the router's loss to another objective's.

    The router's loss is computed for each example alone, so packing can't change it. An example's router loss is added
    to the loss of each of its supervised tokens.
    """

    def __init__(self, inner: Objective) -> None:
        check_takes_router_loss(type(inner))
        super().__init__(inner.settings, inner.model, inner.forward)
        module = inner.model.module
        self._inner = inner
        self._loss = balancing_loss_of(module)
        self._weight = router_weight(module.config)
        self._top_k = module.config.get_text_config().num_experts_per_tok
        self.metrics = (*dict.fromkeys(["ce_loss", *inner.metrics]), "router_loss")
        self.validation_metric = "ce_loss"

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return self._inner.micro_batches(examples)

    def prepare(self, examples: Sequence[Example]) -> Any:
        return self._inner.prepare(examples), [len(example.targets) for example in examples]

    def run(self, examples: Sequence[Example], grad_scale: float | None) -> ForwardOutput:
        """Runs the model with a dummy token appended to each example, and keeps the routers' logits.

        An example's last token predicts nothing, so it is normally not fed in. But the router's loss counts it.
        """
        longer = [
            replace(x, tokens=np.append(x.tokens, 0), supervised=np.append(x.supervised, False)) for x in examples
        ]
        return self.forward(longer, grad_scale, routers=True)

    def loss_and_backward(self, output: ForwardOutput, prepared: Any) -> LossOutput:
        prepared, counts = prepared
        balance = torch.stack([self._balance(logits) for logits in output.router_logits])
        by_token = balance[to_device(np.repeat(np.arange(len(counts)), counts), balance.device)]
        inner = self._inner.loss_and_backward(replace(output, other_loss=self._weight * by_token.sum()), prepared)
        metrics = {"ce_loss": inner.losses} | inner.metrics | {"router_loss": by_token.detach()}
        return LossOutput(inner.losses + self._weight * by_token.detach(), inner.correct, metrics, inner.failure)

    def _balance(self, logits: tuple[Tensor, ...]) -> Tensor:
        """Returns one example's load-balancing loss, given its router logits in each layer."""
        return self._loss(tuple(each.float() for each in logits), logits[0].shape[-1], self._top_k)
