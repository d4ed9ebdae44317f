"""Refuses the methods that people override in transformers' and TRL's trainers, since nothing here would call them."""

from truetune.errors import InputError

OWN_LOSS = "Pass loss= to a truetune.Session, or name the function in a job's loss.function"
OWN_LOOP = "Write the loop yourself, with a truetune.Session's steps, forward_backward and optim_step"
INSTEAD = {
    "compute_loss": OWN_LOSS,
    "compute_loss_func": OWN_LOSS,
    "get_batch_loss_metrics": OWN_LOSS,
    "training_step": OWN_LOOP,
    "prediction_step": OWN_LOOP,
    "get_train_dataloader": OWN_LOOP,
    "create_optimizer": "The optimizer is AdamW, with the settings of a job's train section",
    "create_scheduler": "Pass lr= to a truetune.Session's optim_step",
    "create_optimizer_and_scheduler": "Pass lr= to a truetune.Session's optim_step",
    "compute_metrics": "Name the function in a job's eval.metrics",
}


def refuse_trainer_hooks(trainer: object) -> None:
    """Raises if a subclass of ours, or an instance, has been given such a method."""
    if hooks := [name for name in INSTEAD if hasattr(trainer, name)]:
        raise InputError(f"{type(trainer).__name__}.{hooks[0]}: Truetune would never call it. {INSTEAD[hooks[0]]}.")
