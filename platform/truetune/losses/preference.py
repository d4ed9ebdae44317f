"""Preference tuning on pairs of answers: DPO, IPO and SimPO, as TRL defines them."""

import torch.nn.functional as F
from torch import Tensor

from truetune.losses.pairs import PairLogprobs, PairObjective


class PreferenceLoss(PairObjective):
    """The DPO, IPO or SimPO loss, as the job's `preference.loss` chooses."""

    def pair_losses(self, pairs: PairLogprobs) -> tuple[Tensor, dict[str, Tensor]]:
        kind, beta = self.settings.loss, self.settings.beta
        rewards = beta * (pairs.sums / pairs.counts if kind == "simpo" else pairs.sums - pairs.at_start)
        if kind == "ipo":
            of_chosen, of_rejected = ((pairs.sums - pairs.at_start) / pairs.counts).T
            losses = (of_chosen - of_rejected - 1 / (2 * beta)).square()
        else:
            margin = self.settings.gamma if kind == "simpo" else 0.0
            losses = -F.logsigmoid(rewards[:, 0] - rewards[:, 1] - margin)
        chosen, rejected = rewards.detach().T
        metrics = {
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return losses + self.settings.sft_weight * pairs.ce_losses, metrics
