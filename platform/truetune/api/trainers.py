"""The job's loop and objectives, for a caller's own `nn.Module` and `DataLoader`s."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import nn

from truetune.api.hooks import refuse_trainer_hooks
from truetune.api.loaders import Loader
from truetune.api.module_forward import ModuleForward
from truetune.distributed.group import Group
from truetune.distributed.placement import Placement
from truetune.errors import InputError, nearest, quote
from truetune.job.file import broken_rule
from truetune.job.method import FINE_TUNING
from truetune.job.schema import Blend, Train
from truetune.job.section import Section
from truetune.losses.cross_entropy import CrossEntropy
from truetune.losses.distillation import Distillation
from truetune.losses.objective import Objective
from truetune.losses.teacher import LiveTeacher
from truetune.model.device import NO_KERNELS, Device, choose_device
from truetune.model.gpus import count_gpus, has_cuda, require_driver, uses_gpu
from truetune.model.weights.loading import LoadedModel
from truetune.runs.results.summary import summarise
from truetune.signals.event import TRAIN_SAMPLE
from truetune.train.loop import Loop, Report
from truetune.train.state import TrainState
from truetune.train.torch_settings import torch_borrowed
from truetune.train.trainer import Trainer

S = TypeVar("S", bound=Section)
NOT_HERE = dict.fromkeys(["batch_size", "packs_per_step", "shuffle"], "The loader decides that") | dict.fromkeys(
    ["checkpoint_every", "checkpoint_minutes"], "Only a job or a Session saves checkpoints"
)
NOT_HERE["require_fast_path"] = "Only a job or a Session has a fast path"
NOT_HERE |= dict.fromkeys(["keep", "best_by", "patience"], "Only a job or a Session chooses among its steps")
NOT_HERE["samples"] = "Only a job or a Session has a tokenizer to answer prompts with"


class LanguageModelTrainer:
    """Trains `model` in place, on cross-entropy. `settings` are the keys of a job's `train` section.

    Where torch.distributed is set up, as in a TorchTrainer function, every worker calls `train` with its
    own share of the batches, and all end with the same weights.
    """

    _role = "model"  # in messages

    def __init__(
        self,
        model: nn.Module,
        *,
        gradient_accumulation_steps: int = 1,
        device: str | torch.device | None = None,
        pad_token_id: int | None = None,
        **settings: Any,
    ) -> None:
        refuse_trainer_hooks(self)
        self.model = _unwrapped(model)
        self.history: list[dict[str, float]] = []  # each step's metrics, in the last call of `train`
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise InputError("model: none of its parameters requires a gradient, so there is nothing to train.")
        if not (isinstance(gradient_accumulation_steps, int) and gradient_accumulation_steps >= 1):
            raise InputError(f"gradient_accumulation_steps is {quote(gradient_accumulation_steps)}. Make it 1 or more.")
        if name := min(settings.keys() & NOT_HERE.keys(), default=None):
            raise InputError(f"{name} isn't a setting of a trainer. {NOT_HERE[name]}, so leave it out.")
        if all(weight.requires_grad for weight in self.model.parameters()):
            settings.setdefault("learning_rate", FINE_TUNING.rates.every_weight)
        self._settings = _checked(Train, settings)
        self._accumulation, self._pad_token_id = gradient_accumulation_steps, pad_token_id
        self._device = _device(device, self._settings.precision)

    def train(
        self, train_loader: Iterable[Any], val_loader: Iterable[Any] | None = None, *, verbose: bool = False
    ) -> dict[str, Any]:
        """Returns what a run's summary.json holds. With `verbose`, the first worker prints a line for each epoch."""
        refuse_trainer_hooks(self)
        with torch_borrowed(self._device, torch.get_num_threads(), self._settings.exact):
            return self._train(train_loader, val_loader, verbose)

    def _train(self, train_loader: Iterable[Any], val_loader: Iterable[Any] | None, verbose: bool) -> dict[str, Any]:
        settings, device, group, state = self._settings, self._device, Group.world(), TrainState()
        training = Loader(train_loader, "train_loader", self._pad_token_id, self._accumulation, group)
        if val_loader is None:
            validation = training.sample()
        else:
            validation = Loader(val_loader, "val_loader", self._pad_token_id, group=group)
        total_steps = settings.max_steps or settings.epochs * training.steps_per_epoch()
        self.history = []
        _make_ready(self.model, device, group)
        model = LoadedModel(self.model, Placement(self.model, group))
        forward = ModuleForward(self.model, device, self._role)
        packs = self._accumulation * group.size
        epoch_steps = (training.steps_per_epoch(),) * 2 if settings.lr_scheduler == "wsd" else None
        objective = self._objective(model, forward)
        trainer = Trainer(model, forward, objective, device, settings, total_steps, packs, epoch_steps=epoch_steps)

        def on_report(report: Report) -> None:
            if report.kind == "training_step":
                self.history.append(report.metrics)
            elif report.kind == "training" and verbose and group.leads:
                print(_describe(state.history[-2] | report.metrics, val_loader is not None), flush=True)

        loop = Loop(trainer, state, validation.steps, on_report)
        for step in loop.steps(training.epochs(settings.epochs, settings.max_steps)):
            loop.forward_backward(step)
            loop.optim_step()
        summary = summarise(state.history, val_loader is not None, *group.combine([validation.rows]))
        return summary | {"validated_on": summary["validated_on"].replace("val manifest", "val_loader")}

    def _objective(self, model: LoadedModel, forward: ModuleForward) -> Objective:
        return CrossEntropy(None, model, forward)


class DistillationTrainer(LanguageModelTrainer):
    """Trains `student` on `alpha * T² * KL(teacher ‖ student) + (1 - alpha) * CE`.

    The teacher is moved to the device and put in evaluation mode, and gets no gradient.
    """

    _role = "student"

    def __init__(
        self, student: nn.Module, teacher: nn.Module, temperature: float = 2.0, alpha: float = 0.7, **options: Any
    ) -> None:
        super().__init__(student, **options)
        self.student, self.teacher = self.model, _unwrapped(teacher)
        self._blend = _checked(Blend, {"temperature": temperature, "alpha": alpha})
        trained = {weight for weight in self.student.parameters() if weight.requires_grad}
        if trained.intersection(self.teacher.parameters()):
            raise InputError("teacher: it shares weights that the student trains. Pass copy.deepcopy(teacher).")

    def _objective(self, model: LoadedModel, forward: ModuleForward) -> Objective:
        teacher = self.teacher.to(self._device.torch_device).eval()
        live = LiveTeacher(ModuleForward(teacher, self._device, "teacher"), Placement(teacher))
        return Distillation(self._blend, model, forward, lambda: live)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Returns the module without the DistributedDataParallel of `prepare_model`: the trainer sums gradients itself."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def _checked(section: type[S], values: dict[str, Any]) -> S:
    try:
        return section.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
    name = str(error["loc"][0])
    if error["type"] != "extra_forbidden":
        raise InputError(f"{name} is {quote(error['input'])}, but {broken_rule(error)}.")
    known = [each for each in section.model_fields if each not in NOT_HERE]
    match = "learning_rate" if name == "lr" else nearest(name, [*known, "gradient_accumulation_steps"])
    raise InputError(f"Unknown setting {name}. " + (f"Did you mean {match}?" if match else f"Use {', '.join(known)}."))


def _device(name: str | torch.device | None, precision: str) -> Device:
    wanted = None if name in (None, "auto") else torch.device(name)
    if wanted and wanted.type != "cpu":
        require_driver()
        if wanted.type != ("cuda" if has_cuda() else "mps") or (wanted.index or 0) >= count_gpus():
            raise InputError(
                f'device is "{wanted}", which torch doesn\'t find. Leave it out to take the best there is.'
            )
        if wanted.type == "cuda" and wanted.index is not None:
            torch.cuda.set_device(wanted)
    on_gpu = wanted.type != "cpu" if wanted else uses_gpu()
    if on_gpu:
        device, cautions = choose_device(True, precision)
    else:  # a CPU's bf16 is in our own layers, which the caller's module doesn't use
        device, cautions = choose_device(False, "fp32", NO_KERNELS)
        if precision not in ("auto", "fp32"):
            cautions.append(f"precision is {precision}, which needs CUDA. Training in fp32.")
    for warning in cautions:
        warnings.warn(warning.removeprefix("train."), stacklevel=3)
    return device


@torch.no_grad()
def _make_ready(model: nn.Module, device: Device, group: Group) -> None:
    """Moves the model to the device, widens trained weights to fp32, and gives every worker the first one's."""
    model.to(device.torch_device).zero_grad()
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype in (torch.float16, torch.bfloat16):
            weight.data = weight.data.float()
    if group.size == 1:
        return
    for tensor in (*model.parameters(), *model.buffers()):
        first = tensor.detach().contiguous()
        dist.broadcast(first, src=0)
        tensor.copy_(first)


def _describe(epoch: dict[str, float], has_val: bool) -> str:
    split = "val" if has_val else TRAIN_SAMPLE
    return (
        f"epoch {epoch['epoch']}: train_loss {epoch['train_loss']:.4f}, {split}_loss {epoch['val_loss']:.4f}, "
        f"{split}_perplexity {epoch['val_perplexity']:.2f}, token accuracy {epoch['val_accuracy']:.1%}, "
        f"lr {epoch['lr']:.2e}, {epoch['epoch_time_s']:.1f} s"
    )
