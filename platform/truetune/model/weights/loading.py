"""Loads a model as transformers builds it, with LoRA from PEFT."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedModel
from transformers.utils import logging

from truetune import compat
from truetune.distributed.group import ALONE, Group
from truetune.distributed.placement import Placement
from truetune.errors import InputError, refusing
from truetune.job.model_files import ModelFiles
from truetune.job.model_head import LAYER
from truetune.model.device import Device
from truetune.model.weights.architecture import (
    auto_class,
    carried_weights,
    is_plain_experts,
    layers_of,
    text_body,
    vision_weights,
)
from truetune.model.weights.dequantised import dense
from truetune.model.weights.dora import reset_magnitudes
from truetune.model.weights.experts import copied_stacks, replace_experts
from truetune.model.weights.lora import add_lora
from truetune.model.weights.quantised import empty_layers, fill_layers, quantised_layers
from truetune.model.weights.quantised_experts import empty_stacks, fill_stacks, quantised_stacks, stacks_as_parameters
from truetune.model.weights.score_head import has_head, is_new, start_head, use_as_output_layer, with_head
from truetune.model.weights.token_rows import frozen_layer, make_room

if TYPE_CHECKING:
    from truetune.job.schema import Lora


@dataclass(frozen=True)
class Sizes:
    """A model's dimensions and counts of parameters, for estimates of memory and for sizing micro-batches."""

    total: int  # all parameters
    trainable: int
    carried: int  # the frozen parameters outside the text model, such as a vision tower's
    ends: int  # the parameters of the embedding and the head
    traffic: int  # the inputs plus outputs of all the layers' matrices, for one token
    layers: int
    width: int  # of the embedding
    vocabulary: int
    heads: int  # attention heads in a layer
    linear: int = 0  # the parameters that are, or could be, held in 4 bits
    is_quantised: bool = False
    experts: int = 0  # as `linear`, for a mixture's stacks of experts
    copied: int = 0  # the experts' parameters of which PEFT's own LoRA keeps a second copy

    @property
    def trains_every_weight(self) -> bool:
        """Whether the whole text model is trained, as in full fine-tuning."""
        return self.trainable == self.total - self.carried


@dataclass(frozen=True)
class LoadedModel:
    """A model in memory, with how its weights are spread over the workers, and PEFT's wrapper if it has LoRA."""

    module: Any  # transformers' model, with the LoRA layers in place; or the module of the Python API's caller
    placement: Placement
    adapter: PeftModel | None = None
    sight: Any = None  # its `Sight`, if it is to be given images

    @property
    def trained(self) -> dict[str, torch.nn.Parameter]:
        """The weights that require a gradient, by name."""
        return self.placement.trained

    def checkpoint_activations(self, layers: int | None = None) -> None:
        """Turns on activation checkpointing for so many layers, or for all. Raises InputError if the model lacks it.

        Of those layers, only the input is kept. The backward pass recomputes the rest, with the same dropout masks.
        """
        if not getattr(self.module, "supports_gradient_checkpointing", False):
            raise InputError("train.activation_checkpointing: this model doesn't support it. Set it to false.")
        compat.checkpoint_activations(self.module)
        if layers is not None:  # the last layers keep their activations, since those are freed first
            for layer in list(layers_of(text_body(self.module)))[layers:]:
                layer.gradient_checkpointing = False  # type: ignore[assignment]

    def set_training(self, dropout: bool) -> None:
        """Prepares the model for training steps, with or without dropout.

        Without `dropout` the model is put in evaluation mode. Layers that checkpoint their activations keep their own
        `training` flag, because transformers checkpoints only when that is set.
        """
        if not (dropout and self.module.training):
            self.module.train(dropout)
        if dropout:
            return
        for layer in self.module.modules():
            if getattr(layer, "gradient_checkpointing", False):
                layer.training = True  # unlike `train()`, this leaves the layer's submodules in evaluation mode
                # A few families apply dropout in the layer itself, at a rate that is one of its attributes.
                rates = [name for name, value in vars(layer).items() if "drop" in name and type(value) is float]
                for name in rates:
                    setattr(layer, name, 0.0)

    def matrices(self) -> Iterator[tuple[str, torch.Tensor, int]]:
        """Yields (name, weight, count) for each weight matrix in the text model's layers.

        `count` is how many of the weight's matrices a token passes through: 1, or for a stack of experts the number of
        experts per token. Embeddings and the head are left out. A quantised layer yields a meta tensor of its shape.
        """
        model = self.module
        config = model.config.get_text_config()
        ends: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
        tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        left_out = {weight for module in filter(None, ends + tables) for weight in module.parameters()}
        left_out |= carried_weights(model)
        experts_per_token = getattr(config, "num_experts_per_tok", None) or 1
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and weight not in left_out:
                yield name, weight, experts_per_token if weight.ndim == 3 else 1
        for layer in quantised_layers(model):
            yield "quantised", torch.empty(layer.out_features, layer.in_features, device="meta"), 1
        for _, _, stack in quantised_stacks(model):
            yield "quantised", torch.empty(stack.shape, device="meta"), experts_per_token

    @property
    def sizes(self) -> Sizes:
        """The model's dimensions and counts of parameters. They are those of the whole model, even if it is sharded."""
        config = self.module.config.get_text_config()
        vocabulary, width = frozen_layer(self.module.get_input_embeddings()).weight.shape
        is_tied = getattr(config, "tie_word_embeddings", False)
        base_matrices = [(weight, count) for name, weight, count in self.matrices() if "lora_" not in name]
        quantised = sum(layer.out_features * layer.in_features for layer in quantised_layers(self.module))
        linear = sum(weight.numel() for weight, _ in base_matrices if weight.ndim == 2)
        in_stacks = sum(stack.shape.numel() for _, _, stack in quantised_stacks(self.module))
        plain_experts = filter(is_plain_experts, self.module.modules())
        dense_stacks = sum(weight.numel() for each in plain_experts for weight in each.parameters() if weight.ndim == 3)
        return Sizes(
            total=sum(weight.numel() for weight in self.placement.weights.values()) + quantised + in_stacks,
            trainable=sum(weight.numel() for weight in self.trained.values()),
            carried=sum(weight.numel() for weight in carried_weights(self.module) if not weight.requires_grad),
            ends=vocabulary * width * (1 if is_tied else 2),
            traffic=sum(sum(weight.shape[-2:]) * count for weight, count in base_matrices),
            layers=getattr(config, "num_hidden_layers", None) or 1,
            width=width,
            vocabulary=vocabulary,
            heads=getattr(config, "num_attention_heads", 0),
            linear=quantised or linear,
            is_quantised=bool(quantised),
            experts=in_stacks if quantised else dense_stacks,
            copied=sum(stack.numel() for stack in copied_stacks(self.module)),
        )


def load_model(
    base: ModelFiles,
    device: Device,
    lora: "Lora | None" = None,
    seed: int = 0,
    frozen: bool = False,
    group: Group = ALONE,
) -> LoadedModel:
    """Loads a whole model onto the device, adding LoRA if `lora` is given.

    Trained weights are fp32, and frozen ones are in the device's precision. `seed` decides LoRA's initial values. With
    `frozen`, as for a teacher, no weight of the base is trained. `group` is the workers that train the model together.
    """
    base = dense(base)
    dtype = device.dtype if lora or frozen else torch.float32
    once_built = partial(_empty_quantised, lora=lora, base=base, dtype=dtype, has_files=True) if base.quantize else None
    module = load_weights(base, dtype, once_built)
    make_room(module, base.trained_tokens)
    adapter = choose_trained(module, lora, base, seed, frozen)  # on the CPU, so LoRA starts alike on any device
    torch.nn.Module.to(module, device.torch_device)
    align(module)
    start_head(module, base)
    fill_layers(module, device.torch_device)
    fill_stacks(module, device.torch_device)
    reset_magnitudes(module)
    return LoadedModel(module, Placement(module, group), adapter)


def align(module: torch.nn.Module) -> None:
    """Copies each weight that is mapped from its file at an unaligned address, on which MKL's rounding can depend.

    A copy is aligned, as shards are, so both ways of loading give the same bytes.
    """
    for weight in module.parameters():
        if weight.data_ptr() % 64:
            weight.data = weight.data.clone()


def load_meta_model(base: ModelFiles, config: Any, lora: "Lora | None") -> LoadedModel:
    """Builds the model on the meta device, where weights take no memory, so that a job can be checked against it."""
    problem = f"{base.name_setting}: {base.name} can't be built as a causal language model"
    fix = "Name another model." if base.has_weights else "Check model.config."
    with torch.device("meta"):
        with refusing(problem, fix, ValueError, RuntimeError, TypeError, LookupError, ArithmeticError):
            model = auto_class(config).from_config(config, trust_remote_code=base.trust_remote_code)
        use_as_output_layer(model, base)
        if base.quantize:
            _empty_quantised(model, lora, base, torch.float32, has_files=False)
        make_room(model, base.trained_tokens)
        adapter = choose_trained(model, lora, base)
    return LoadedModel(model, Placement(model), adapter)


def choose_trained(
    model: PreTrainedModel, lora: "Lora | None", base: ModelFiles, seed: int = 0, frozen: bool = False
) -> PeftModel | None:
    """Sets which weights are trained, and returns PEFT's wrapper if it adds LoRA.

    With `lora`, the adapter is trained. Otherwise the whole text model is, or with `frozen` nothing.
    model.train_vision adds to either, as does a head for labels or scores.
    """
    carried = carried_weights(model)
    for weight in model.parameters():
        weight.requires_grad_(not frozen and weight not in carried)
    with stacks_as_parameters(model):
        adapter = add_lora(model, lora, base, seed)
    replace_experts(model)
    seeing = vision_weights(model, base.train_vision)
    if base.train_vision != "none" and not seeing:
        raise InputError(f"model.train_vision: {base.name} has no such weights. Leave it out, or name another model.")
    head = set(model.get_output_embeddings().parameters()) if has_head(model) and not frozen else set()
    for weight in seeing | head:
        weight.data = weight.data.float()
        weight.requires_grad_()
    return adapter


def _empty_quantised(model: Any, lora: "Lora | None", base: ModelFiles, dtype: torch.dtype, has_files: bool) -> None:
    """Puts unfilled layers and stacks of experts in place of the weights that are to be in 4 bits."""
    empty_layers(model, lora, base, dtype, has_files)
    if base.quantize_experts:
        empty_stacks(model, lora, base, dtype, has_files)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides transformers' report of the weights that it found or lacked. `load_weights` judges those itself."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def load_weights(
    base: ModelFiles, dtype: torch.dtype, once_built: Callable[[Any], None] | None = None
) -> PreTrainedModel:
    """Loads the model with `from_pretrained`, and raises InputError if its files lack a weight or have a wrong shape.

    `once_built(model)` is called after the modules are built and before any weight is read, so it can replace layers.
    """
    config = with_head(AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code), base)
    loader = auto_class(config)
    if once_built:
        # `from_pretrained` has no hook at that point, so load through a subclass whose constructor makes the call.
        kind: Any = type(load_meta_model(replace(base, trained_tokens=(), quantize=None), config, None).module)

        def build(model: PreTrainedModel, *arguments: Any, **options: Any) -> None:
            model.__class__ = kind
            kind.__init__(model, *arguments, **options)
            use_as_output_layer(model, base)
            once_built(model)
            vars(model).pop("get_output_embeddings", None)  # or loading would tie such a head to the embedding

        loader = type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
    problem = f"{base.name_setting}: the weights of {base.name} can't be read"
    with refusing(problem, "Fetch them again.", OSError, SafetensorError), _quietly():
        model, report = loader.from_pretrained(
            base.folder,
            **({"config": config} if base.head else {}),
            dtype=dtype,
            attn_implementation="eager",
            # By default, layers are swapped for unpinned code from the hub, and again at each `train()` and `eval()`.
            use_kernels=False,
            use_safetensors=True,
            trust_remote_code=base.trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers fills these with random numbers and carries on.
    unfilled = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if unfilled := [name for name in unfilled if not (name.startswith(f"{LAYER}.") and is_new(base))]:
        raise InputError(
            f"{base.name_setting}: {base.name} has no weights of the right shape for {len(unfilled)} tensors, such as "
            f"{unfilled[0]}. Name a whole causal language model whose config.json fits its weights."
        )
    use_as_output_layer(model, base)
    return model
