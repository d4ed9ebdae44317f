"""Tests a device's kernels before training, by comparing their results on fixed inputs with torch's.

The test involves no other worker, so a worker that lacks a library finds out before the others wait for it. The layers'
kernels get only a loose test here: `model/forward/parity.py` checks their numbers inside the real model.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from truetune.errors import first_line
from truetune.kernels.key_values import KeyValues
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.prepared import LoraTerm
from truetune.kernels.table import TORCH_KERNELS, Kernels

WIDTH = 9008  # of the test inputs: more than two of Triton's blocks


def failing_kernels(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, trials: "Trials | None" = None
) -> dict[str, str]:
    """Tests each kernel that `trials` names, and returns the reason for each failure, by the kernel's name.

    A kernel fails if it raises, gives different bytes on two calls, or differs from torch's version by more than its
    tolerance. Each is tried in `dtype` and in fp32. `trials` defaults to TRIALS, which are a GPU's.
    """
    draws = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    failing = {}
    for name, (trial, tolerance) in (trials or TRIALS).items():
        try:
            for tried_dtype in dict.fromkeys([dtype, torch.float32]):  # without repeats
                values = draws.to(tried_dtype)
                expected = trial(TORCH_KERNELS, values.clone()).cpu()
                first = trial(kernels, values.clone()).cpu()
                second = trial(kernels, values.clone()).cpu()
                if not first.equal(second):
                    failing[name] = "it gave other bytes the second time"
                elif not ((first - expected).abs() <= tolerance * (expected.abs() + tolerance)).all():
                    failing[name] = "its results differ from torch's"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as a missing Triton, or no C compiler for its launcher
            failing[name] = f"it raised {type(error).__name__}: {first_line(error)}"
    return failing


def _cross_entropy(kernels: Kernels, values: Tensor) -> Tensor:
    """Returns the kernel's losses, likeliest tokens and gradients in one vector, without and with a soft cap."""
    targets = torch.arange(4, device=values.device) * (WIDTH // 4)
    results = []
    values[:2, 3000::3000] = 6  # ties for the likeliest token
    for transform in (IDENTITY, LogitTransform(0.5, 4.0)):
        grad = values * 2
        losses, likeliest = kernels.cross_entropy(grad, targets, transform, 64.0)
        results += [losses.exp(), likeliest % 7, grad.flatten().float()]
    return torch.cat(results)


def _distillation(kernels: Kernels, values: Tensor) -> Tensor:
    """Returns the kernel's figures and gradients in one vector, with a teacher of fewer tokens and with a soft cap."""
    targets = torch.arange(4, device=values.device) * (WIDTH // 4)
    results = []
    for transform, tokens in ((IDENTITY, WIDTH - 8), (LogitTransform(0.5, 4.0), WIDTH)):
        grad, teacher = values * 2, values.flip(0)[:, :tokens] * 3
        figures = kernels.distillation(grad, teacher, targets, transform, 2.0, 0.7, 4.0)
        results += [figures.flatten(), grad.flatten().float()]
    return torch.cat(results)


def _store_rounded(kernels: Kernels, values: Tensor) -> Tensor:
    target = torch.empty_like(values, dtype=torch.bfloat16)
    kernels.store_rounded(target, values.float() / 3, 12345)
    return target.float()


def _add_fixed_point(kernels: Kernels, values: Tensor) -> Tensor:
    total = torch.arange(WIDTH, device=values.device)
    for scale in (2.0**44, 64.0):  # at a scale of 64, some values fall halfway between two integers
        kernels.add_fixed_point(total, values.clone(), scale)
        kernels.add_fixed_point(total, values[:1].clone(), scale)
    return total


def _sums_of_squares(kernels: Kernels, values: Tensor) -> Tensor:
    return kernels.sums_of_squares(values.flatten().float(), torch.tensor(2.0**12, device=values.device)).sum()


def _largest_magnitude(kernels: Kernels, values: Tensor) -> Tensor:
    """Returns the kernel's results for rows without a NaN and for rows with one. A NaN result becomes -1."""
    values[1, -1] = -9
    values[3, 77] = torch.nan
    return torch.stack([kernels.largest_magnitude(list(rows)) for rows in (values[:3], values)]).nan_to_num(-1)


def _layer_trial(name: str, kernels: Kernels, values: Tensor) -> Tensor:
    """Runs a layer kernel forward and backward. Returns its output's sum of squares and its gradient's norm."""
    x = values[:, :128].reshape(1, 2, 4, 64).requires_grad_()
    angles = values[None, :, :32].repeat(1, 1, 2)
    arguments = {
        "rms_norm": (x, values[0, :64], 0.1),
        "swiglu": (x * 2, x + 1),
        "rotary": (x * 2, x + 1, angles.cos(), angles.sin()),
    }
    with torch.enable_grad():
        result = torch.cat([*getattr(kernels, name)(*arguments[name])]).float().square().sum()
    return torch.stack([result.detach(), torch.autograd.grad(result, x)[0].float().norm()])


def _cache(values: Tensor) -> tuple[KeyValues, Tensor]:
    """Returns a cache of 3 rows of unequal lengths, with 5 shared tokens and 2 key heads, and each row's position."""
    shared_keys, shared_values = values[0, :480].view(2, 2, 5, 24)
    own_keys, own_values = values[1, :5760].view(2, 3, 2, 20, 24)
    return KeyValues(shared_keys, shared_values, own_keys, own_values), torch.tensor([5, 24, 11]).to(values.device)


def _store(kernels: Kernels, values: Tensor) -> Tensor:
    cache, positions = _cache(values)
    key, value = values[2, :288].view(2, 1, 3, 2, 24).transpose(2, 3)
    kernels.store(cache, key, value, torch.arange(3, device=values.device).flip(0), positions)
    return torch.cat([cache.keys, cache.values]).float()


def _decode(kernels: Kernels, values: Tensor) -> Tensor:
    """Runs the decode kernel with 2 query heads for each key head.

    In 16 bits a result near zero is mostly rounding, so an offset keeps the results away from it.
    """
    found = kernels.decode(values[2, :288].view(1, 4, 3, 24), *_cache(values), 25, 0.2, None)
    return found.float() + 4 if values.itemsize == 2 else found


def _decode_linear(kernels: Kernels, values: Tensor) -> Tensor:
    """Runs the sampler's linear kernel with LoRA. Where the kernel returns None, computes the same in torch."""
    x = values[0, :760].view(19, 40)
    weight = values[1, :1480].view(37, 40)
    bias = values[2, :37]
    a = values[3, :120].view(3, 40)
    b = values[3, 120:231].view(37, 3)
    found = kernels.decode_linear(x, weight, bias, a, b, 0.5)
    return x @ weight.T + bias + 0.5 * x @ a.T @ b.T if found is None else found


def _whole_numbers(values: Tensor, *shapes: tuple[int, int]) -> list[Tensor]:
    """Returns a matrix of each shape, of -1, 0 and 1. Their products are exact in any order, and in bf16 too."""
    pool = values.flatten().repeat(2).round().clamp(-1, 1)
    return [pool[7 * n :][: rows * columns].view(rows, columns) for n, (rows, columns) in enumerate(shapes)]


def _prepare(kernels: Kernels, values: Tensor) -> Tensor:
    """Multiplies few rows and many by a prepared weight, both ways round, with a bias and LoRA."""
    x, weight, bias, low, up = _whole_numbers(values, (61, 602), (70, 602), (1, 70), (61, 5), (5, 70))
    odd = weight[:69]
    results = []
    for matrix, lasts in ((weight, True), (weight, False), (odd, True)):  # fp32 packs an odd side in another format
        prepared = kernels.prepare(matrix, lasts, TORCH_KERNELS.products)
        columns = len(matrix)
        for rows in (7, 61):
            lora = LoraTerm(low[:rows], up[:, :columns])
            results.append(prepared.times(prepared.operand(x[:rows]), bias[0, :columns], lora))
            back = prepared.transposed
            results.append(back.times(back.operand(x[:rows, :columns]), onto=x[:rows].clone()))
    return torch.cat([each.flatten() for each in results])


def _linear(kernels: Kernels, values: Tensor) -> Tensor:
    """Runs the kernel as a layer's forward pass, its input's gradient and its weight's gradient do."""
    x, weight, bias, grad = _whole_numbers(values, (61, 90), (70, 90), (1, 70), (61, 70))
    products = kernels.linear(x, weight, bias[0]), kernels.linear(grad, weight.T), kernels.linear(grad.T, x.T)
    return torch.cat([each.flatten() for each in products])


def _lora_matmul(kernels: Kernels, values: Tensor) -> Tensor:
    grad, b, low = _whole_numbers(values, (61, 70), (70, 5), (61, 5))
    matmul = kernels.lora_matmul
    products = matmul(grad, b), matmul(grad.T, low), matmul(low, b.T, onto=grad.clone())
    return torch.cat([each.flatten() for each in products])


def _lora_down(kernels: Kernels, values: Tensor) -> Tensor:
    x, a, mask = _whole_numbers(values, (61, 602), (19, 602), (61, 602))
    return torch.cat([kernels.lora_down(x, keep, a, 2.0) for keep in (None, mask.abs().byte())])


def _lora_backward(kernels: Kernels, values: Tensor) -> Tensor:
    x, a, mask, grad_low = _whole_numbers(values, (61, 202), (19, 202), (61, 202), (61, 19))
    grad_x = x.clone()
    grads = [
        kernels.lora_backward(x, keep, a, grad_low, onto) for keep, onto in ((None, None), (mask.abs().byte(), grad_x))
    ]
    return torch.cat([*grads, grad_x])


# By a kernel's name: a function that runs the kernel on random values[4, WIDTH], and the relative error allowed.
Trials = dict[str, tuple[Callable[[Kernels, Tensor], Tensor], float]]
SHARED_TRIALS: Trials = {
    "lora_down": (_lora_down, 0),
    "lora_backward": (_lora_backward, 0),
    "decode": (_decode, 1e-2),
    "distillation": (_distillation, 2e-2),
}
CPU_TRIALS: Trials = SHARED_TRIALS | {
    "prepare": (_prepare, 0),
    "linear": (_linear, 0),
    "lora_matmul": (_lora_matmul, 0),
    "decode_linear": (_decode_linear, 1e-2),
}
TRIALS: Trials = SHARED_TRIALS | {
    "store": (_store, 0),
    "store_rounded": (_store_rounded, 0),
    "cross_entropy": (_cross_entropy, 1e-2),
    "add_fixed_point": (_add_fixed_point, 0),
    "sums_of_squares": (_sums_of_squares, 0),
    "largest_magnitude": (_largest_magnitude, 0),
    **{name: (partial(_layer_trial, name), 0.1) for name in ("rms_norm", "rotary", "swiglu")},
}
