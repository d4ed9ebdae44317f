"""The C kernels against torch in double precision, at sizes on both sides of every tile's and block's edge."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truetune.data.packs import Example
from truetune.kernels.cpu import thin
from truetune.model import fused_layers
from truetune.model.attention import Window, packed_attention
from truetune.model.device import choose_device
from truetune.model.packed_batch import PackedBatch, passes

SIZES = st.sampled_from([0, 1, 2, 5, 6, 12, 13, 16, 17, 47, 96, 97, 600, 1200])


def assert_same_function(ours, plain, *inputs):
    results = []
    for function, dtype in ((ours, torch.float32), (plain, torch.float64)):
        leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
        out = function(*leaves)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        results.append([each.float() for each in (out, *torch.autograd.grad(out, leaves, grad))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.booleans())
def test_matmul(rows, columns, depth, turns_a, turns_b, adds):
    torch.manual_seed(0)
    a = torch.randn(depth, rows).T if turns_a else torch.randn(rows, depth)
    b = torch.randn(columns, depth).T if turns_b else torch.randn(depth, columns)
    start = torch.randn(rows, columns)
    expected = a.double() @ b.double() + start * adds
    torch.testing.assert_close(thin(True, a, b, start if adds else None), expected.float(), rtol=1e-4, atol=3e-4)


@given(
    st.lists(st.tuples(st.integers(0, 70), st.integers(2, 60)), min_size=1, max_size=4),
    st.sampled_from([(1, 1, 8), (6, 2, 64), (2, 2, 20)]),
    st.booleans(),
)
def test_attention_sees_each_example_and_its_prefix_alone(shapes, heads, is_native):
    torch.manual_seed(0)
    tokens, examples = np.arange(0), []
    for number, (shared, own) in enumerate(shapes):
        tokens = np.concatenate([tokens[:shared], 1000 * (number + 1) + np.arange(own)])
        examples.append(Example("", tokens, tokens > 0))
    batch = PackedBatch.of(examples, torch.device("cpu"), least_shared=1)
    total, (queries, groups, width) = batch.inputs.shape[1], heads
    seen = torch.zeros(total, total, dtype=torch.bool)
    for example, span in zip(examples, batch.spans, strict=True):
        assert batch.inputs[0, span.places].tolist() == example.tokens[:-1].tolist()
        seen[span.places[:, None], span.places] |= torch.ones(len(span.places), len(span.places)).tril().bool()

    def plain(query, key, value):
        key, value = (each.repeat_interleave(queries // groups, 1) for each in (key, value))
        return ((query @ key.mT * 0.3).masked_fill(~seen, -torch.inf).softmax(-1) @ value).transpose(1, 2)

    def ours(*states):
        return packed_attention(None, *states, Window(None), batch=batch, native=is_native, scaling=0.3)[0]

    assert_same_function(ours, plain, *(torch.randn(1, count, total, width) for count in (queries, groups, groups)))


@pytest.mark.parametrize("width", [2, 30, 576])
def test_norm_rotation_and_gate(width):
    torch.manual_seed(0)
    x, other, cos, sin = (torch.randn(*shape, width) for shape in [(1, 3, 5), (1, 3, 5), (1, 5), (1, 5)])

    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def normed(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    assert_same_function(lambda x, weight: fused_layers._Norm.apply(x, weight, 0.1), normed, x, torch.randn(width))
    assert_same_function(lambda x: fused_layers._Rotary.apply(x, cos, sin), rotated, x)
    for spread in (1, 100):
        assert_same_function(fused_layers._Gate.apply, lambda gate, up: gate * gate.sigmoid() * up, x * spread, other)


def test_a_nan_is_not_lost_on_the_way():
    x = torch.ones(1, 1, 20, 8)
    x[0, 0, 3, 1] = torch.nan
    batch = PackedBatch.of([Example("", np.arange(21), np.arange(21) > 0)], torch.device("cpu"))
    out, _ = packed_attention(None, torch.ones_like(x), x, torch.ones_like(x), Window(None), batch=batch, native=True)
    assert out[0, :, 0, 0].isnan().tolist() == [False] * 3 + [True] * 17
    assert fused_layers._Gate.apply(x, torch.ones_like(x)).isnan().sum() == 1


def test_a_pass_goes_past_its_limit_only_to_keep_a_prefix():
    def sizes(shared):
        tokens = [np.concatenate([np.zeros(shared), np.full(100 - shared, n + 1)]) for n in range(16)]
        return [len(some) for some in passes([Example("", each, each > 0) for each in tokens], 100, 16)]

    assert sizes(0) == [1] * 16
    assert sizes(80) == [13, 3]  # 100 + 12 * 20 tokens, which is the limit and three prefixes


@pytest.mark.parametrize("compiler", ["/no/such/cc", "false"])
def test_without_a_compiler_the_device_says_so_and_does_without(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    library.cache_clear()
    device, [warning] = choose_device(False, "fp32", {"matmul": "native"})
    assert (device.fused, device.kernel, device.environment["compiler"]) == (False, "torch", "none")
    assert "Install gcc, or set CC" in warning


def test_a_run_that_began_without_the_kernels_or_has_several_threads_stays_without():
    assert choose_device(False, "fp32")[0].fused
    assert not choose_device(False, "fp32", {"compiler": "none"})[0].fused
    assert not choose_device(False, "fp32", threads=2)[0].fused
