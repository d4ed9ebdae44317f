"""The torch and CPU kernels against the same maths in double precision, at sizes around the edge of every tile."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import plain, sessions, tiny
from tests.commands import ROOT
from truetune.data.examples import Example
from truetune.kernels import cpu
from truetune.kernels.check import failing_kernels
from truetune.kernels.compiler import library, use_threads
from truetune.kernels.logits import IDENTITY
from truetune.kernels.packed_batch import PackedBatch
from truetune.kernels.table import TORCH_KERNELS, cpu_kernels
from truetune.model.device import choose_device

SIZES = st.sampled_from([0, 1, 2, 5, 6, 12, 13, 16, 17, 47, 96, 97, 600, 1200])
VERSIONS = [TORCH_KERNELS, cpu_kernels(compiled=True)]


def assert_same_function(ours, torchs, *inputs):
    results = []
    for function, dtype in ((ours, torch.float32), (torchs, torch.float64)):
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
    torch.testing.assert_close(cpu.matmul(a, b, start if adds else None), expected.float(), rtol=1e-4, atol=3e-4)


@given(
    st.lists(st.tuples(st.integers(0, 70), st.integers(2, 60)), min_size=1, max_size=4),
    st.sampled_from([(1, 1, 8), (6, 2, 64), (2, 2, 20)]),
    st.sampled_from(VERSIONS),
)
def test_attention_sees_each_example_and_its_prefix_alone(shapes, heads, kernels):
    assert_attention_is_plain(shapes, heads, kernels)


@pytest.mark.parametrize(
    ("length", "width"),
    [(191, 8), (192, 24), (193, 64), (193, 80), (385, 80), (767, 8), (768, 24), (769, 80), (770, 64), (1000, 24)],
)
def test_attention_across_its_blocks_of_queries_and_keys(length, width):
    assert_attention_is_plain([(0, length + 1)], (2, 1, width), cpu_kernels(compiled=True))


@pytest.mark.parametrize(
    ("shapes", "width"),
    [
        ([(0, 260), (181, 40), (191, 3), (192, 30), (193, 210)], 24),
        ([(0, 400), (383, 2), (101, 100)], 80),
        ([(0, 700), (650, 130), (767, 9)], 8),  # the later examples are long enough for the large blocks of queries
        ([(0, 160), (150, 700)], 64),
    ],
)
def test_attention_after_a_shared_prefix_that_ends_inside_a_block(shapes, width):
    assert_attention_is_plain(shapes, (2, 1, width), cpu_kernels(compiled=True))


def assert_attention_is_plain(shapes, heads, kernels):
    """Each of `shapes` is how many tokens an example shares with the previous one, and how many follow those."""
    torch.manual_seed(0)
    tokens, examples = np.arange(0), []
    for number, (shared, own) in enumerate(shapes):
        tokens = np.concatenate([tokens[:shared], 1000 * (number + 1) + np.arange(own)])
        examples.append(Example("", tokens, tokens > 0))
    batch = PackedBatch.of(examples, torch.device("cpu"), least_shared=1)
    total, (queries, groups, width) = batch.inputs.shape[1], heads
    seen = torch.zeros(total, total, dtype=torch.bool)
    for example, span in zip(examples, batch.spans, strict=True):
        assert batch.inputs[0, span.indices].tolist() == example.tokens[:-1].tolist()
        seen[span.indices[:, None], span.indices] |= torch.ones(len(span.indices), len(span.indices)).tril().bool()

    def written_out(query, key, value):
        key, value = (each.repeat_interleave(queries // groups, 1) for each in (key, value))
        return ((query @ key.mT * 0.3).masked_fill(~seen, -torch.inf).softmax(-1) @ value).transpose(1, 2)

    def ours(*states):
        return kernels.attention(*states, batch, 0.3, None)

    assert_same_function(
        ours, written_out, *(torch.randn(1, count, total, width) for count in (queries, groups, groups))
    )


@pytest.mark.parametrize("width", [2, 30, 576])
@pytest.mark.parametrize("kernels", VERSIONS)
def test_norm_rotation_and_gate(width, kernels):
    torch.manual_seed(0)
    x, other, cos, sin = (torch.randn(*shape, width) for shape in [(1, 3, 5), (1, 3, 5), (1, 5), (1, 5)])

    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def normed(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    assert_same_function(lambda x, weight: kernels.rms_norm(x, weight, 0.1), normed, x, torch.randn(width))
    assert_same_function(
        lambda *both: torch.cat(kernels.rotary(*both, cos, sin)), lambda *both: rotated(torch.cat(both)), x, other
    )
    for spread in (1, 100):
        assert_same_function(kernels.swiglu, lambda gate, up: gate * gate.sigmoid() * up, x * spread, other)


def test_a_nan_is_not_lost_on_the_way():
    x = torch.ones(1, 1, 20, 8)
    x[0, 0, 3, 1] = torch.nan
    batch = PackedBatch.of([Example("", np.arange(21), np.arange(21) > 0)], torch.device("cpu"))
    out = cpu.attention(torch.ones_like(x), x, torch.ones_like(x), batch, 1.0, None)
    assert out[0, :, 0, 0].isnan().tolist() == [False] * 3 + [True] * 17
    assert cpu.SwiGLU.apply(x, torch.ones_like(x)).isnan().sum() == 1


@pytest.mark.parametrize("kernels", VERSIONS)
def test_cross_entropy_leaves_its_gradient_and_takes_the_first_of_equals(kernels):
    torch.manual_seed(0)
    logits, targets = torch.randn(5, 300) * 30, torch.arange(5)
    logits[:, [7, 9]] = logits.amax(-1, keepdim=True) + 1
    expected = torch.nn.functional.cross_entropy(leaf := logits.double().requires_grad_(), targets, reduction="none")
    expected.sum().backward()
    losses, likeliest = kernels.cross_entropy(logits, targets)
    torch.testing.assert_close((losses, logits), (expected.float(), leaf.grad.float()))
    assert likeliest.tolist() == [7] * 5


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("length", "keys", "values"), [(1, 1, 1), (8, 5, 7), (17, 16, 70), (30, 24, 128)])
def test_the_delta_rule(length, keys, values, threads):
    def written_out(query, key, value, gate, beta):
        state, outputs = value.new_zeros(2, 3, keys, values), []
        for q, k, v, g, b in zip(*(each.unbind(1) for each in (query, key, value, gate, beta)), strict=True):
            state = state * g.exp()[..., None, None]
            state = state + k[..., None] * (b[..., None] * (v - (k[..., None] * state).sum(-2)))[..., None, :]
            outputs.append((q[..., None] * state).sum(-2))
        return torch.stack(outputs, 1)

    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, 2, length, 3, keys), dim=-1)
    inputs = query, key, torch.randn(2, length, 3, values), -torch.rand(2, length, 3), torch.rand(2, length, 3)
    use_threads(threads)
    try:
        assert_same_function(cpu_kernels(True).delta_rule, written_out, *inputs)
    finally:
        use_threads(1)


@pytest.mark.parametrize(("length", "channels"), [(1, 1), (3, 16), (9, 37)])
def test_the_causal_convolution(length, channels):
    def written_out(x, weight):
        padded = torch.nn.functional.pad(x.mT, (3, 0))
        return torch.nn.functional.silu(torch.conv1d(padded, weight.T[:, None], groups=channels)).mT

    torch.manual_seed(0)
    inputs = torch.randn(2, length, channels), torch.randn(4, channels)
    assert_same_function(cpu_kernels(True).convolution, written_out, *inputs)


@pytest.mark.parametrize("teachers_width", [1000, 1003, 700])
@pytest.mark.parametrize("compiled", [False, True])
def test_distillation_in_one_kernel(compiled, teachers_width):
    torch.manual_seed(0)
    outputs, teacher, targets = torch.randn(3, 1000) * 4, torch.randn(3, teachers_width) * 4, torch.tensor([0, 77, 699])
    outputs[1, 77] = teacher[1, 77] = 20
    teacher[0, 5] = -torch.inf
    expected, grad = plain.distillation_figures(outputs, teacher, targets, IDENTITY, 2.0, 0.7)
    found = cpu_kernels(compiled).distillation(outputs, teacher, targets, IDENTITY, 2.0, 0.7, 16.0)
    torch.testing.assert_close((found.double(), outputs.double()), (expected, 16 * grad), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("compiler", ["/no/such/cc", "false"])
def test_without_a_compiler_the_device_says_so_and_does_without(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    library.cache_clear()
    device, [warning] = choose_device(False, "fp32", {"matmul": "native"})
    assert (device.kernels.has_own("swiglu"), device.environment["compiler"]) == (False, "none")
    assert device.kernels.matmul in ("torch", "onednn")
    assert "Install gcc, or set CC" in warning


def test_a_run_that_began_without_the_kernels_stays_without():
    assert choose_device(False, "fp32")[0].kernels.has_own("swiglu")
    assert not choose_device(False, "fp32", {"compiler": "none"})[0].kernels.has_own("swiglu")


def test_the_number_of_threads_changes_no_byte(tmp_path, model_of):
    model = model_of("llama", hidden_size=200, intermediate_size=300, head_dim=20)
    weights = []
    for lora in (None, {"r": 4}):
        job = tiny.write_job(tmp_path, model, tiny.alike_rows(16), lora=lora, train={"packs_per_step": 1})
        try:
            for threads in (1, 2, 3):
                session = sessions.fresh(job, device=choose_device(False, "fp32", {"matmul": "native"}, threads)[0])
                assert session.environment["path"] == "fast" and session.trainer.device.kernels.has_own("swiglu")
                sessions.train(session)
                weights.append(sessions.weights(session))
        finally:
            use_threads(1)
        assert weights[-3].equal(weights[-2]) and weights[-3].equal(weights[-1])


def test_the_cuda_column_in_tritons_interpreter():
    """It has to be chosen before Triton is imported."""
    command = [sys.executable, "-m", "pytest", "--confcutdir=tests/cuda", "tests/cuda/test_cuda_kernels.py"]
    variables = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout and " skipped" not in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("name", "faulty", "reason"),
    [
        (
            "add_fixed_point",
            lambda total, x, scale: total.add_((x.float() * scale + 0.5).floor().long().sum(0)),
            "differ",
        ),
        (
            "cross_entropy",
            lambda x, targets, _, scale: TORCH_KERNELS.cross_entropy(x, targets, grad_scale=scale),
            "differ",
        ),
        ("largest_magnitude", lambda tensors: torch.stack(tensors).nan_to_num(0).abs().max().float(), "differ"),
        ("sums_of_squares", lambda *_: torch.randint(2**60, (1,)), "other bytes the second time"),
        ("sums_of_squares", lambda *_: __import__("no_triton"), "raised ModuleNotFoundError"),
        ("rotary", lambda *_: __import__("no_liger"), "raised ModuleNotFoundError"),
    ],
)
def test_the_start_up_check_finds_a_faulty_kernel_and_no_other(name, faulty, reason):
    [(found, why)] = failing_kernels(
        replace(TORCH_KERNELS, **{name: faulty}), torch.device("cpu"), torch.bfloat16
    ).items()
    assert found == name and reason in why


@pytest.mark.parametrize("count", [1, 1025, 2**18 + 3])
def test_the_sums_kernels_give_torchs_bytes(count):
    total = torch.randint(-(2**50), 2**50, (count,), generator=torch.Generator().manual_seed(0))
    expected = total * 2.0**-44
    assert TORCH_KERNELS.from_fixed_point(total.clone(), 2.0**-44).equal(expected)
    assert cpu.from_fixed_point(total, 2.0**-44).equal(expected)
    scale = torch.tensor(2.0**15)
    assert cpu.sums_of_squares(expected, scale).equal(TORCH_KERNELS.sums_of_squares(expected, scale))


@pytest.mark.parametrize("rows", [1, 7, 16, 17, 32, 50])
@pytest.mark.parametrize(("columns", "depth", "rank"), [(48, 64, 0), (29, 13, 3), (5, 600, 16)])
def test_a_samplers_linear_layer_is_the_plain_one_on_any_number_of_threads(rows, columns, depth, rank):
    shapes = (rows, depth), (columns, depth), (columns,), (rank, depth), (columns, rank)
    x, weight, bias, a, b = (
        torch.randn(shape, generator=torch.Generator().manual_seed(n)) for n, shape in enumerate(shapes)
    )
    expected = x.double() @ (weight + 0.5 * b @ a).double().T + bias * bool(rank)
    results = []
    for threads in 3, 1:
        use_threads(threads)
        results.append(cpu.decode_linear(x, weight, *((bias, a, b, 0.5) if rank else [None])))
    assert results[0].equal(results[1])
    torch.testing.assert_close(results[0].double(), expected, rtol=1e-4, atol=1e-3)
    assert cpu.decode_linear(x, weight.T.contiguous().T, None) is None
