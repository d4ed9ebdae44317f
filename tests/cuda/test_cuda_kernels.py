"""The CUDA kernels against torch's: on a GPU, or on the CPU under `TRITON_INTERPRET=1`."""

import os

import numpy as np
import pytest
import torch

from tests import plain
from tests.cuda.devices import FALLBACKS, HAS_GPU, device_of, needs_liger
from truetune.data.examples import Example
from truetune.kernels import torch_ops
from truetune.kernels.check import failing_kernels
from truetune.kernels.key_values import KeyValues
from truetune.kernels.logits import IDENTITY, LogitTransform
from truetune.kernels.packed_batch import PackedBatch
from truetune.kernels.table import TORCH_KERNELS, cuda_kernels

pytestmark = pytest.mark.skipif(
    not (HAS_GPU or os.environ.get("TRITON_INTERPRET")), reason="needs a CUDA GPU or Triton's interpreter"
)
DEVICE, CUDA = torch.device("cuda" if HAS_GPU else "cpu"), cuda_kernels(compiled=True, has_flash=True)
# The interpreter truncates to bf16, where a GPU rounds.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3} | ({torch.bfloat16: 3e-2} if HAS_GPU else {})


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_same_function(ours, torchs, *inputs):
    """Forward and backward, within the inputs' precision of the result in fp32, and twice with the same bytes."""
    results, dtype = [], inputs[0].dtype
    for function, kind in ((ours, dtype), (ours, dtype), (torchs, torch.float32)):
        leaves = [each.to(kind).detach().requires_grad_() for each in inputs]
        out = function(*(each.clone() for each in leaves))
        grads = torch.autograd.grad(out, leaves, draw(*out.shape, dtype=dtype).to(kind))
        results.append([each.float() for each in (out, *grads)])
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    for found, expected in zip(*results[1:], strict=True):
        assert (found - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_start_up_check_passes(liger, dtype):
    assert tuple(failing_kernels(CUDA, DEVICE, dtype)) == FALLBACKS


@pytest.mark.parametrize("transform", [IDENTITY, LogitTransform(0.25), LogitTransform(2.0, 30.0)])
@pytest.mark.parametrize("width", [1, 4096, 4097, 9001])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_cross_entropy(dtype, width, transform):
    outputs, targets = draw(3, width + 2, dtype=dtype).mul_(8)[:, :width], torch.tensor([0, width // 2, width - 1])
    outputs[0, [width // 3, -1]] = 50  # of equals the first counts
    leaf = outputs.double().cpu().requires_grad_()
    logits = leaf * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    (16 * expected.sum()).backward()
    losses, likeliest = CUDA.cross_entropy(outputs, targets.to(DEVICE), transform, 16.0)
    assert likeliest.tolist() == logits.argmax(-1).tolist()
    torch.testing.assert_close(losses.cpu(), expected.float(), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(outputs.double().cpu(), leaf.grad, rtol=TOLERANCES[dtype], atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_logit_gives_a_bad_loss(value):
    outputs = draw(2, 5000)
    outputs[1, 4500] = value
    assert CUDA.cross_entropy(outputs, torch.tensor([1, 1], device=DEVICE))[0].isfinite().tolist() == [True, False]


@pytest.mark.parametrize("teachers_width", [5000, 5003, 4000])
@pytest.mark.parametrize("transform", [IDENTITY, LogitTransform(2.0, 30.0)])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_distillation(dtype, transform, teachers_width):
    outputs, teacher = draw(3, 5000, dtype=dtype).mul_(4), draw(3, teachers_width + 1, dtype=dtype).mul_(4)[:, 1:]
    targets = torch.tensor([0, 77, 3999], device=DEVICE)
    outputs[1, 77] = teacher[1, 77] = 20
    teacher[0, 5] = -torch.inf
    expected, grad = plain.distillation_figures(outputs, teacher, targets, transform, 2.0, 0.7)
    found = CUDA.distillation(outputs, teacher, targets, transform, 2.0, 0.7, 16.0)
    torch.testing.assert_close(found.double().cpu(), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(outputs.double().cpu(), 16 * grad, rtol=TOLERANCES[dtype], atol=1e-4)


@pytest.mark.parametrize(("rows", "depth", "rank"), [(1, 1, 1), (70, 130, 16), (1100, 20, 19)])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_lora_under_dropout(dtype, rows, depth, rank):
    x, a, grad_low = (draw(*shape, dtype=dtype) for shape in ((rows, depth), (rank, depth), (rows, rank)))
    keep, grad_x = (x.flip(0) > -1).byte(), x * 2
    kept = x.double() * keep
    expected = 0.5 * kept @ a.double().T, grad_low.double().T @ kept, grad_x + grad_low.double() @ a.double() * keep
    found = CUDA.lora_down(x, keep, a, 0.5), CUDA.lora_backward(x, keep, a, grad_low, grad_x), grad_x
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= TOLERANCES[dtype] * exact.norm()
    assert CUDA.lora_backward(x, keep, a, grad_low, None).equal(found[1])


@pytest.mark.parametrize(("shared", "window"), [(0, None), (70, None), (70, 100), (70, 1)])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_storing_and_decoding(dtype, shared, window):
    key, value = draw(2, 1, 2, 200, 24, dtype=dtype)  # every row has the same tokens, up to its own position
    cache, ends = KeyValues.of(key, value, 3, shared, 200 - shared), [70, 199, 135]
    for row, end in enumerate(ends):
        positions = torch.arange(shared, end + 1, device=DEVICE)
        CUDA.store(cache, key[:, :, positions], value[:, :, positions], torch.full_like(positions, row), positions)
    query = draw(1, 6, 3, 24, dtype=dtype)
    found = CUDA.decode(query, cache, torch.tensor(ends, device=DEVICE), 200, 0.2, window)
    for row, end in enumerate(ends):
        seen = slice(max(0, end + 1 - (window or 200)), end + 1)
        keys, values = (each[0, :, seen].repeat_interleave(3, 0).double() for each in (key, value))
        expected = ((query[0, :, row, None].double() @ keys.mT * 0.2).softmax(-1) @ values)[:, 0]
        assert (found[0, row] - expected).norm() <= TOLERANCES[dtype] * expected.norm()


def test_rounding_to_bf16_gives_torchs_bits():
    values = draw(7, 999) * 10.0 ** draw(7, 1).mul(5)
    ours, torchs = (torch.empty_like(values, dtype=torch.bfloat16) for _ in range(2))
    CUDA.store_rounded(ours, values, 2**30 - 1)
    TORCH_KERNELS.store_rounded(torchs, values, 2**30 - 1)
    assert ours.equal(torchs) and not ours.equal(values.bfloat16())


@pytest.mark.parametrize("length", [1, 4096, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_fixed_point_add_gives_the_bits_of_whole_numbers(dtype, length):
    sizes = 2.0 ** (torch.arange(length, device=DEVICE) % 60 - 50)
    values, total = (draw(3, length) * sizes).to(dtype), torch.arange(length + 1, device=DEVICE)
    values[0, ::7] = 2.0**-45 * 3  # a tie
    expected = [n + sum(round(x * 2**44) for x in column) for n, column in enumerate(values.T.tolist())]
    CUDA.add_fixed_point(total[:-1], values, 2.0**44)
    assert total.tolist() == [*expected, length]


@pytest.mark.parametrize("length", [1, 4096, 9000])
def test_sums_of_squares(length):
    values, scale = draw(length), torch.tensor(2.0**15, device=DEVICE)
    assert CUDA.sums_of_squares(values, scale).sum() == TORCH_KERNELS.sums_of_squares(values, scale).sum() > 0


@pytest.fixture
def liger(monkeypatch):
    """Gives the interpreter what Liger needs of the compiler: libdevice's `rsqrt`, and floats that are tensors."""
    if not HAS_GPU:
        import triton.language as tl
        from triton.runtime import interpreter

        def converted(value, convert=interpreter._implicit_cvt):
            return tl.full((), value, tl.float32) if isinstance(value, float) else convert(value)

        monkeypatch.setattr(interpreter, "_implicit_cvt", converted)
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))


@needs_liger
@pytest.mark.parametrize("width", [24, 128])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_norm_rotation_and_gate(liger, dtype, width):
    query, key = (draw(1, 5, heads, width, dtype=dtype).transpose(1, 2) for heads in (6, 2))
    angles = draw(1, 5, width // 2).repeat(1, 1, 2)

    def functions(kernels):
        def rotary(query, key):
            return torch.cat(kernels.rotary(query, key, angles.cos().to(key.dtype), angles.sin().to(key.dtype)), 1)

        return lambda x, weight: kernels.rms_norm(x, weight, 0.1), rotary, kernels.swiglu

    inputs = (query, draw(width, dtype=dtype)), (query, key), (query * 4, query.flip(2))
    for ours, torchs, each in zip(functions(CUDA), functions(TORCH_KERNELS), inputs, strict=True):
        assert_same_function(ours, torchs, *each)


def flash_on_the_cpu(query, key, value, query_starts, key_starts, *_, scale, window_size):
    """What the flash kernel is documented to do: a window of (left, right), with queries aligned to the last keys."""
    outputs = []
    for n in range(len(query_starts) - 1):
        q, (k, v) = query[slice(*query_starts[n : n + 2])], (x[slice(*key_starts[n : n + 2])] for x in (key, value))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).float() for x in (k, v))
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        hidden = (ahead > window_size[1]) | ((ahead < -window_size[0]) & (window_size[0] >= 0))
        weights = (torch.einsum("qhd,khd->hqk", q.float(), k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v).to(query.dtype))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 1, 40, 500])
@pytest.mark.parametrize("least_shared", [None, 16])
@pytest.mark.parametrize("alone", [(), (0, 2)])
def test_attention_over_shared_prefixes_and_windows(monkeypatch, alone, least_shared, window):
    monkeypatch.setattr("truetune.kernels.cuda._long_examples", lambda *_, **__: alone)
    if not HAS_GPU:
        monkeypatch.setattr("truetune.compat.varlen_attention", flash_on_the_cpu)
    elif not device_of("fp16").kernels.has_own("attention"):
        pytest.skip("this GPU has no flash kernel")
    tokens = [np.arange(300), np.append(np.arange(200), np.arange(70)), np.arange(2), np.arange(5, 134)]
    batch = PackedBatch.of([Example("", each, each >= 0) for each in tokens], DEVICE, least_shared)
    query, key = (draw(1, heads, batch.inputs.shape[1], 64, dtype=torch.float16) for heads in (4, 2))

    def attention(function):
        # With one key to see, the true gradients of queries and keys are zero, so all three count as one.
        return lambda x: function(*x.split([4, 2, 2], 1), batch, 0.1, window)

    assert_same_function(*map(attention, (CUDA.attention, torch_ops.attention)), torch.cat([query, key, -key], 1))
