"""KTO, as TRL defines it: raises good answers and lowers bad ones, each against a baseline for the whole step.

An answer's log-ratio compares the model with its start. The baseline estimates the KL between the two: it is the mean
log-ratio of mismatched answers, where each prompt gets the answer of the row before it in the step.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from truetune.data.examples import Example, Step
from truetune.errors import BadNumbers
from truetune.kernels.transfer import to_device
from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward.contract import ForwardOutput

UNITS = 2**20  # log-ratios are added up as integers, in so many parts of a nat


class KtoLoss(Objective):
    metrics = ("kl", "reward_margin")
    filler = (Objective.filler[0].with_inputs(good=True, start_logprob=0.0, kl=0.0),)
    chunk_scale = 3
    is_one_kernel = True
    validates_with_start = True

    def divisor(self, step: Step) -> int:
        return step.examples

    def rollout(self, step: Step, is_training: bool) -> Step:
        """Returns the step with the baseline, and each answer's log-probability at the start, among the inputs."""
        assert self.passes
        own, group = [example for pack in step.packs for example in pack.examples], self.model.placement.group
        answers = dict(group.gather([(each.loss_inputs["place"], _answer(each)) for each in own]))
        mismatched = [self._with_answer(each, *answers[(each.loss_inputs["place"] - 1) % len(answers)]) for each in own]
        both = [replace(each, alternatives=(other,)) for each, other in zip(own, mismatched, strict=True)]
        with self.passes.at_start():
            at_start = self._summed(step.with_examples(both))
        now = self._summed(step.with_examples(mismatched))
        ratios = np.array([after - before for [after], (_, before) in zip(now, at_start, strict=True)])
        if group.any(not np.isfinite(ratios).all()):
            raise BadNumbers(f"Step {step.number}: the KL is NaN. Start again with a lower train.learning_rate.")
        total = sum(group.gather([round(ratio * UNITS) for ratio in ratios]))
        kl = max(0.0, total / UNITS / step.examples)
        known = [each.with_inputs(start_logprob=start, kl=kl) for each, (start, _) in zip(own, at_start, strict=True)]
        return step.with_examples(known)

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        logprobs, _, backward = output.sequence_logprobs(self.chunk_scale)
        counts, settings = [len(each.targets) for each in examples], self.settings
        inputs = np.array([[x.loss_inputs[name] for name in ("good", "start_logprob", "kl")] for x in examples])
        good, at_start, kl = to_device(inputs.T.astype(np.float32), logprobs.device)
        sums = torch.stack([each.sum() for each in logprobs.split(counts)]).requires_grad_()
        with torch.enable_grad():
            margins = (2 * good - 1) * settings.beta * (sums - at_start - kl)
            losses = (good * settings.good_weight + (1 - good) * settings.bad_weight) * torch.sigmoid(-margins)
            [grad] = torch.autograd.grad(losses.sum(), sums)
        backward(grad[to_device(np.repeat(np.arange(len(counts)), counts), grad.device)])
        return LossOutput(losses.detach(), margins.detach() > 0, {"kl": kl, "reward_margin": margins.detach()})

    def _summed(self, step: Step) -> list[list[float]]:
        assert self.passes
        return [sums for _, some in self.passes.apply(step, self.summed_logprobs) for sums in some]

    def _with_answer(self, example: Example, tokens: np.ndarray, supervised: np.ndarray) -> Example:
        """Returns the example's prompt with another's answer, as much of it as the model has positions for."""
        prompt = int(example.supervised.argmax())
        context = getattr(self.model.module.config.get_text_config(), "max_position_embeddings", None)
        joined = np.append(example.tokens[:prompt], tokens), np.append(example.supervised[:prompt], supervised)
        tokens, supervised = (each[: context and max(context, prompt) + 1] for each in joined)
        images = tuple(image for image in example.images if image.start < prompt)
        return Example(example.id, tokens, supervised, shares_prompt=True, images=images)


def _answer(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens and the mask of the example's first supervised stretch."""
    start = int(example.supervised.argmax())
    end = start + int(np.append(example.supervised[start:], False).argmin())
    return example.tokens[start:end], example.supervised[start:end]
