"""Chooses the checkpoints that a run keeps for other runs to start from, with `--from` or `truetune forget`."""

from truetune.data.plan import Plan
from truetune.job.schema import Job
from truetune.train.schedule import Schedule

# Of the first epoch, the most useful first. Each row is first used there, so later checkpoints can't help to forget it.
SHARES = (1, 1 / 2, 3 / 4, 1 / 4)
LATER_EPOCHS = 3  # the most of their ends that are kept, at which another run can validate on other rows


def lasting_steps(job: Job, plan: Plan, trained_weights: int) -> frozenset[int]:
    """Returns the start of a `wsd` decay, and under LoRA as many evenly spaced steps as the job's budget holds."""
    if not job.train.exact:
        return frozenset()
    decay_start = Schedule(job.train, plan.total_steps, plan.epoch_steps).decay_start
    spaced = [round(share * min(plan.steps_in(1), plan.total_steps)) for share in SHARES]
    last_epoch = plan.epoch_of(plan.total_steps)
    every = -(-last_epoch // (LATER_EPOCHS + 1))
    spaced += [plan.steps_before(epoch + 1) for epoch in range(every, last_epoch, every)]
    spaced = [step for step in dict.fromkeys(spaced) if 0 < step < plan.total_steps and step != decay_start]
    each = trained_weights * (8 if job.train.moments == "bf16" else 12)
    room = int(job.train.checkpoint_budget_gib * 2**30 // max(each, 1)) if job.lora else 0
    return frozenset([*spaced[:room], *([decay_start] if decay_start else [])])
