"""Loads a model as transformers builds it, with LoRA from PEFT."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedModel

from truetune import compat
from truetune.distributed.group import ALONE, Group
from truetune.distributed.placement import Placement
from truetune.errors import InputError, refusing
from truetune.job.model_files import ModelFiles
from truetune.model.device import Device
from truetune.model.weights.architecture import auto_class, carried_weights
from truetune.model.weights.dequantised import dense
from truetune.model.weights.dora import reset_magnitudes
from truetune.model.weights.lora import add_lora
from truetune.model.weights.quantised import empty_layers, fill_layers, quantised_layers
from truetune.model.weights.token_rows import frozen_layer, make_room

if TYPE_CHECKING:
    from truetune.job.schema import Lora


@dataclass(frozen=True)
class Sizes:
    total: int  # weights
    trainable: int
    carried: int  # the weights outside the text model
    ends: int  # the weights of the embeddings and the head
    traffic: int  # the numbers that enter or leave the layers' matrices for one token
    layers: int
    width: int
    vocabulary: int
    heads: int  # of attention
    linear: int = 0  # the weights that can be held in 4 bits
    is_quantised: bool = False

    @property
    def trains_every_weight(self) -> bool:
        return self.trainable == self.total - self.carried


@dataclass(frozen=True)
class LoadedModel:
    module: Any  # transformers' model, with the LoRA layers in place; or the module of the Python API's caller
    placement: Placement
    adapter: PeftModel | None = None

    @property
    def trained(self) -> dict[str, torch.nn.Parameter]:
        return self.placement.trained

    def checkpoint_activations(self) -> None:
        """Keeps each layer's input only, and computes the rest again in the backward pass, with the same dropout."""
        if not getattr(self.module, "supports_gradient_checkpointing", False):
            raise InputError("train.activation_checkpointing: this model doesn't support it. Set it to false.")
        compat.checkpoint_activations(self.module)

    def set_training(self, dropout: bool) -> None:
        """Puts the model in training mode. With no `dropout` it computes as in evaluation, but keeps checkpointing."""
        if not (dropout and self.module.training):
            self.module.train(dropout)
        for layer in () if dropout else self.module.modules():
            if getattr(layer, "gradient_checkpointing", False):
                layer.training = (
                    True  # and not its parts. A few families drop in the layer itself, by a rate of its own
                )
                vars(layer).update({x: 0.0 for x, rate in vars(layer).items() if "drop" in x and type(rate) is float})

    def matrices(self) -> Iterator[tuple[str, torch.Tensor, int]]:
        """Yields the layers' weight matrices, each with how many a token meets: one, or some of a stack of experts."""
        model, config = self.module, self.module.config.get_text_config()
        ends: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
        tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        apart = {weight for module in filter(None, ends + tables) for weight in module.parameters()}
        apart |= carried_weights(model)
        experts = getattr(config, "num_experts_per_tok", None)
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and weight not in apart:
                yield name, weight, (experts or 1) if weight.ndim == 3 else 1
        for layer in quantised_layers(model):
            yield "quantised", torch.empty(layer.out_features, layer.in_features, device="meta"), 1

    @property
    def sizes(self) -> Sizes:
        traffic = sum(sum(weight.shape[-2:]) * met for name, weight, met in self.matrices() if "lora_" not in name)
        vocabulary, width = frozen_layer(self.module.get_input_embeddings()).weight.shape
        config = self.module.config.get_text_config()
        layers, heads = getattr(config, "num_hidden_layers", None) or 1, getattr(config, "num_attention_heads", 0)
        total, trained = (sum(map(torch.numel, each.values())) for each in (self.placement.weights, self.trained))
        tied, carried = getattr(config, "tie_word_embeddings", False), carried_weights(self.module)
        quantised = sum(layer.out_features * layer.in_features for layer in quantised_layers(self.module))
        linear = sum(x.numel() for name, x, _ in self.matrices() if x.ndim == 2 and "lora_" not in name)
        return Sizes(
            total + quantised,
            trained,
            sum(map(torch.numel, carried)),
            vocabulary * width * (2 - tied),
            traffic,
            layers,
            width,
            vocabulary,
            heads,
            quantised or linear,
            bool(quantised),
        )


def load_model(
    base: ModelFiles,
    device: Device,
    lora: "Lora | None" = None,
    seed: int = 0,
    frozen: bool = False,
    group: Group = ALONE,
) -> LoadedModel:
    """Loads a model onto the device. Trained weights are fp32, and frozen ones are in the device's precision."""
    base, dtype = dense(base), device.dtype if lora or frozen else torch.float32
    module = load_weights(
        base, dtype, partial(empty_layers, lora=lora, base=base, dtype=dtype, has_files=True) if base.quantize else None
    )
    make_room(module, base.trained_tokens)
    adapter = choose_trained(module, lora, base, seed, frozen)  # on the CPU, so that it starts alike on any device
    torch.nn.Module.to(module, device.torch_device)
    for weight in module.parameters():
        if weight.data_ptr() % 64:  # mapped from its file; MKL's rounding may follow alignment, and shards are aligned
            weight.data = weight.data.clone()
    fill_layers(module, device.torch_device)
    reset_magnitudes(module)
    return LoadedModel(module, Placement(module, group), adapter)


def load_meta_model(base: ModelFiles, config: Any, lora: "Lora | None") -> LoadedModel:
    """Builds the modules with no weights, to check the job against."""
    problem = f"{base.name_setting}: {base.name} can't be built as a causal language model"
    fix = "Name another model." if base.has_weights else "Check model.config."
    with torch.device("meta"):
        with refusing(problem, fix, ValueError, RuntimeError, TypeError, LookupError, ArithmeticError):
            model = auto_class(config).from_config(config, trust_remote_code=base.trust_remote_code)
        if base.quantize:
            empty_layers(model, lora, base, torch.float32, has_files=False)
        make_room(model, base.trained_tokens)
        adapter = choose_trained(model, lora, base)
    return LoadedModel(model, Placement(model), adapter)


def choose_trained(
    model: PreTrainedModel, lora: "Lora | None", base: ModelFiles, seed: int = 0, frozen: bool = False
) -> PeftModel | None:
    """Leaves only the text model's weights trainable, or its LoRA's, or none. Returns PEFT's wrapper, if any."""
    carried = carried_weights(model)
    for weight in model.parameters():
        weight.requires_grad_(not frozen and weight not in carried)
    return add_lora(model, lora, base, seed)


def load_weights(
    base: ModelFiles, dtype: torch.dtype, once_built: Callable[[Any], None] | None = None
) -> PreTrainedModel:
    """Calls `from_pretrained`, and refuses files that leave any weight out. `once_built` gets the model while empty."""
    config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
    loader = auto_class(config)
    if once_built:
        kind: Any = type(load_meta_model(replace(base, trained_tokens=(), quantize=None), config, None).module)

        def build(model: PreTrainedModel, *arguments: Any, **options: Any) -> None:
            model.__class__ = kind
            kind.__init__(model, *arguments, **options)
            once_built(model)

        loader = type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
    problem = f"{base.name_setting}: the weights of {base.name} can't be read"
    with refusing(problem, "Fetch them again.", OSError, SafetensorError):
        model, report = loader.from_pretrained(
            base.folder,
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
    if unfilled := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"{base.name_setting}: {base.name} has no weights of the right shape for {len(unfilled)} tensors, such as "
            f"{unfilled[0]}. Name a whole causal language model whose config.json fits its weights."
        )
    return model
