"""Replaces a model's norms, rotary embeddings, gated MLPs and delta rules with our kernels, where they compute alike.

A norm or a rotary embedding is recognised by running it on test values, and a gated MLP by the attributes that its
`forward` uses. The parity check then tests the whole model.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from truetune.kernels import torch_ops
from truetune.kernels.table import Kernels
from truetune.model.forward.fused_linear import is_linear, side_by_side
from truetune.model.forward.prepared_weights import PreparedWeights

ROTARY = "apply_rotary_pos_emb"  # the global function that attention layers call in transformers' model files
DELTA_RULE = "torch_chunk_gated_delta_rule"  # and the two that Qwen3.5's linear attention calls
CONVOLUTION = "causal_conv1d_forward"
# The attributes that the `forward` of a Llama-style MLP uses.
GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}
PROJECTIONS = ["q_proj", "k_proj", "v_proj"]  # of an attention layer


def fused_layer(module: Any, weights: PreparedWeights) -> Callable[..., Any] | None:
    """Returns a replacement for the module's `forward` that uses our kernels, or None if none applies."""
    kernels = weights.device.kernels
    forward = inspect.unwrap(type(module).forward)
    names = forward.__code__.co_names
    if type(module).__name__.endswith("RMSNorm") and kernels.has_own("rms_norm"):
        return _fused_norm(module, kernels)
    if set(names) == GATED and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation") and kernels.has_own("swiglu"):
        gate_and_up = module.gate_proj, module.up_proj
        if _can_run_side_by_side(gate_and_up, weights):
            return lambda x: module.down_proj(kernels.swiglu(*side_by_side(gate_and_up, weights, x)))
        return lambda x: module.down_proj(kernels.swiglu(module.gate_proj(x), module.up_proj(x)))
    if ROTARY in names and kernels.has_own("rotary") and _rotates_halves(forward.__globals__.get(ROTARY)):
        function = _with_globals(forward, {ROTARY: _fused_rotary}, kernels)
        # Some layers take their keys from an earlier one. The order matters for dropout's draws.
        projects_all = [name for name in names if name in PROJECTIONS] == PROJECTIONS and "shared" not in "".join(names)
        if projects_all and _can_run_side_by_side([getattr(module, name, None) for name in PROJECTIONS], weights):
            return partial(_attention_layer, function, module, weights)
        return MethodType(function, module)
    if DELTA_RULE in names and (kernels.delta_rule or kernels.convolution):
        ours = {DELTA_RULE: _fused_delta_rule, CONVOLUTION: _fused_convolution}
        return MethodType(_with_globals(forward, {name: ours[name] for name in ours if name in names}, kernels), module)
    return None


def _with_globals(forward: Any, ours: Mapping[str, Any], kernels: Kernels) -> Callable[..., Any]:
    """Returns a layer's own code with a copy of its globals, in which each name calls `ours(original, kernels, ...)`.

    Patching transformers' module instead would affect every other model in the process.
    """
    scope = forward.__globals__ | {
        name: partial(each, forward.__globals__[name], kernels) for name, each in ours.items()
    }
    return FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)


def _fused_convolution(
    own: Any, kernels: Kernels, layer: Any, x: Tensor, cache: Any, *more: Any, **options: Any
) -> Any:
    """Runs a causal convolution and SiLU on x[B, C, T] in our kernel. Any other call goes to `own`."""
    is_plain = cache is None and layer.bias is None and options.get("activation") == "silu"
    if not (is_plain and kernels.convolution):
        return own(layer, x, cache, *more, **options)
    return kernels.convolution(x.mT, layer.weight[:, 0].T).mT


def _fused_delta_rule(own: Any, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """Runs the gated delta rule in our kernel. A call that reads or keeps a state goes to `own`."""
    has_state = options.get("initial_state") is not None or options.get("output_final_state")
    if has_state or not options.get("use_qk_l2norm_in_kernel") or not kernels.delta_rule:
        return own(query, key, value, **options)
    ones = query.new_ones(width := query.shape[-1])
    # A unit vector is an RMSNorm's result over the root of the width. Queries are scaled by that root once more.
    query, key = (kernels.rms_norm(x, ones * width**power, 1e-6 / width) for x, power in ((query, -1), (key, -0.5)))
    if (repeats := value.shape[2] // key.shape[2]) > 1:
        query, key = (x.repeat_interleave(repeats, 2) for x in (query, key))
    return kernels.delta_rule(query, key, value, options["g"], options["beta"]), None


def _can_run_side_by_side(layers: Sequence[object], weights: PreparedWeights) -> bool:
    return weights.device.torch_device.type == "cpu" and all(map(is_linear, layers))


def _attention_layer(
    forward: Callable[..., Any],
    module: Any,
    weights: PreparedWeights,
    hidden_states: Tensor,
    *more: Any,
    **options: Any,
) -> Any:
    """Runs an attention layer's own `forward`, with its queries, keys and values computed together beforehand."""
    layers = [getattr(module, name) for name in PROJECTIONS]
    ready = side_by_side(layers, weights, hidden_states)

    def project(number: int, x: Tensor) -> Tensor:
        return ready[number] if x is hidden_states else layers[number](x)

    # A twin of the layer for this call alone, since several threads may be running the model.
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **{name: partial(project, number) for number, name in enumerate(PROJECTIONS)})
    return forward(twin, hidden_states, *more, **options)


def _fused_norm(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """Returns a `forward` that uses the RMSNorm kernel, or None if the module gives other results in a test."""
    with suppress(Exception), torch.no_grad():  # a norm of another kind can fail in any way
        if len(inspect.signature(module.forward).parameters) != 1:
            return None
        [width] = module.weight.shape
        eps = getattr(module, "variance_epsilon", None) or module.eps
        weight = _test_values(width)
        trial = copy.copy(module)
        vars(trial)["weight"] = weight  # shadows the parameter in this copy only
        x = _test_values(2, width) * torch.tensor([[1], [eps**0.5]])  # the second row is small enough to test `eps`
        found = type(module).forward(trial, x)
        if torch.allclose(found, torch_ops.rms_norm(x, weight, eps), atol=1e-5):
            return lambda x: kernels.rms_norm(x, module.weight, eps)
        if torch.allclose(found, torch_ops.rms_norm(x, weight + 1, eps), atol=1e-5):  # Gemma adds 1 to the weight
            return lambda x: kernels.rms_norm(x, module.weight.float() + 1, eps)
    return None


def _rotates_halves(function: Any) -> bool:
    """Returns whether a model's rotary function gives the same results as `torch_ops.rotary` on test values."""
    query, key = _test_values(1, 2, 3, 8), _test_values(1, 1, 3, 8)
    cos, sin = _test_values(2, 1, 3, 8)
    with suppress(Exception):  # a function of another kind can fail in any way
        pairs = zip(function(query, key, cos, sin), torch_ops.rotary(query, key, cos, sin), strict=True)
        return all(torch.allclose(found, expected, atol=1e-5) for found, expected in pairs)
    return False


def _test_values(*shape: int) -> Tensor:
    """Returns fixed, irregular values between -1 and 1, without using a random generator."""
    return torch.arange(1, torch.Size(shape).numel() + 1).square().sin().view(shape)


def _fused_rotary(
    own: Any, kernels: Kernels, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any
) -> Any:
    """Applies the rotary kernel to query[1, H, T, D] and key[1, K, T, D].

    A call with other shapes or further arguments goes to `own`, the model's original function.
    """
    fits = all(len(x) == 1 and cos.shape == sin.shape == (1, *x.shape[2:]) for x in (query, key))
    if more or options or not fits or cos.requires_grad:
        return own(query, key, cos, sin, *more, **options)
    return kernels.rotary(query, key, cos, sin)
