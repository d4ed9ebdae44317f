"""Prepared weights and LoRA's kernels against torch in double precision, at sizes around the edge of every tile."""

import ctypes
import itertools
import os
import platform
import subprocess
from dataclasses import replace

import pytest
import torch

from tests.kernels.test_kernels import assert_attention_is_plain
from truetune.kernels import compiler, cpu, packed_weight, torch_ops
from truetune.kernels.check import CPU_TRIALS, TRIALS, failing_kernels
from truetune.kernels.compiler import call, library, use_threads
from truetune.kernels.packed_weight import FLOATS, HALVES, PAIRS, PackedWeight, UnpackedWeight, pack_fp32
from truetune.kernels.prepared import LoraTerm
from truetune.kernels.table import BF16_MATMULS, CPU_MATMULS, TORCH_KERNELS, cpu_kernels
from truetune.model.device import choose_device

FORMATS = [pytest.param(FLOATS, id="floats"), pytest.param(HALVES, id="halves"), pytest.param(PAIRS, id="pairs")]
# Around the heights of the tiles (4, 6 and 8), the strips of four tiles, and FEW_ROWS.
ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 23, 24, 25, 47, 48, 49, 63, 64, 65, 100]
# Columns and depth. A panel has 16 columns, and a block is 96 or 192 wide and at most 576 deep.
EVEN_SHAPES = [(2, 2), (16, 576), (50, 578), (98, 30), (210, 1154)]
ODD_SHAPES = [(1, 1), (15, 577), (17, 3), (97, 1153), (193, 35)]


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    use_threads(1)
    yield
    use_threads(1)


def rounded(x):
    return x.bfloat16().float()


def shapes_of(format):
    return EVEN_SHAPES if format == HALVES else EVEN_SHAPES + ODD_SHAPES


def random_weight(columns, depth, format, is_transposed=False):
    weight = torch.randn(depth, columns).T if is_transposed else torch.randn(columns, depth)
    return rounded(weight) if format == HALVES else weight


def random_terms(rows, columns, start, rank):
    """Returns the keyword arguments of `times`. `start` is "bias", "onto" or None."""
    terms = {}
    if start:
        terms[start] = torch.randn(columns) if start == "bias" else torch.randn(rows, columns)
    if rank:  # the forward pass gives `up` transposed, and the backward pass doesn't
        up = torch.randn(columns, rank).T if start == "bias" else torch.randn(rank, columns)
        terms["lora"] = LoraTerm(torch.randn(rows, rank), up)
    return terms


def times(prepared, x, bias=None, lora=None, onto=None):
    return prepared.times(prepared.operand(x), bias, lora, None if onto is None else onto.clone())


def assert_product(prepared, x, **terms):
    """Under PAIRS, only `x` and the weight are rounded: the tolerance is that of fp32 sums in every format."""
    inputs = [x, prepared.weight]
    if prepared.format == PAIRS:
        inputs = [rounded(each) for each in inputs]
    expected = inputs[0].double() @ inputs[1].double().T + terms.get("bias", 0) + terms.get("onto", 0)
    if lora := terms.get("lora"):
        expected += lora.low.double() @ lora.up.double()
    torch.testing.assert_close(times(prepared, x, **terms), expected.float(), rtol=1e-5, atol=3e-4)


def assert_products_at_every_edge(format, is_transposed):
    for columns, depth in shapes_of(format):
        prepared = PackedWeight(random_weight(columns, depth, format, is_transposed), format)
        for rows in ROWS:
            assert_product(prepared, torch.randn(rows, depth))
            assert_product(prepared.transposed, torch.randn(columns, rows).T, **random_terms(rows, depth, "onto", 3))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_weight_multiplies_both_ways_round(format, is_transposed):
    assert_products_at_every_edge(format, is_transposed)


@pytest.mark.parametrize("rank", [0, 1, 19, 288, 289, 576, 600])
@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_weight_adds_a_bias_or_earlier_values_and_lora(format, rank):
    for columns, depth in shapes_of(format)[-2:]:
        prepared = PackedWeight(random_weight(columns, depth, format), format)
        for rows, start in itertools.product([0, 7, 65], [None, "bias", "onto"]):
            assert_product(prepared, torch.randn(rows, depth), **random_terms(rows, columns, start, rank))


@pytest.mark.parametrize("format", FORMATS)
def test_a_product_over_no_depth_is_what_it_is_added_to(format):
    prepared = PackedWeight(torch.empty(6, 0), format)
    for start in (None, "bias", "onto"):
        assert_product(prepared, torch.empty(3, 0), **random_terms(3, 6, start, rank=0))


@pytest.mark.parametrize("format", FORMATS)
def test_neither_packing_nor_the_number_of_threads_changes_a_byte(format):
    """A sharded weight is never packed, and must train to the bytes of one that is."""
    cases = [(1, None, 0), (8, "bias", 19), (48, "onto", 1), (49, "bias", 600), (100, "onto", 19)]
    for (columns, depth), (rows, start, rank) in itertools.product(shapes_of(format), cases):
        weight, x = random_weight(columns, depth, format, is_transposed=start == "onto"), torch.randn(rows, depth)
        terms = random_terms(rows, columns, start, rank)
        results = []
        for threads in (1, 3):
            use_threads(threads)
            results.append(times(PackedWeight(weight, format), x, **terms))
            if format != PAIRS:
                results.append(times(UnpackedWeight(weight), x, **terms))
        assert all(each.equal(results[0]) for each in results), (rows, columns, depth)


def test_a_weight_is_packed_in_half_the_memory_only_if_that_loses_nothing():
    def format_of(weight):
        return pack_fp32(weight, True, TORCH_KERNELS.products).format

    exact = rounded(torch.randn(100, 90))
    assert format_of(exact) == format_of(exact.T) == HALVES
    assert format_of(exact[:99]) == FLOATS
    exact[-1, -1] = 1 + 2**-20
    assert format_of(exact) == format_of(exact[:, 2:]) == FLOATS
    assert isinstance(pack_fp32(exact, False, TORCH_KERNELS.products), UnpackedWeight)


def test_rounding_to_bf16_is_torchs():
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 2 - 2**-9]
    values = torch.tensor([*ties, 0.0, torch.inf, -torch.inf, torch.finfo().max, *torch.randn(99)])[:, None]
    assert packed_weight.bf16_linear(values, torch.ones(1, 1)).equal(rounded(values))
    assert packed_weight.bf16_linear(torch.ones(1, 1), values).equal(rounded(values).T)


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7F800001, 0x7FFFFFFF, -1])
@pytest.mark.parametrize("matmul", CPU_MATMULS)
def test_a_nan_reaches_its_row_and_its_column_and_no_other(matmul, bits):
    """Adding half a unit to some NaNs' bits, as rounding does, would give infinity or zero."""
    kernels = cpu_kernels(True, matmul, bf16=matmul in BF16_MATMULS)
    x, weight = torch.ones(50, 6), torch.ones(20, 6)
    x.view(torch.int32)[3, 5] = weight.view(torch.int32)[17, 0] = bits
    expected = torch.zeros(50, 20, dtype=torch.bool)
    expected[3] = expected[:, 17] = True
    assert kernels.prepared(weight, lasts=True)(x).isnan().equal(expected)


def assert_lora_kernels(rows, depth, rank, has_mask):
    x, a, grad_low, start = map(torch.randn, [(rows, depth), (rank, depth), (rows, rank), (rows, depth)])
    keep = (torch.rand(rows, depth) > 0.3).byte() if has_mask else None
    mask = keep.double() if has_mask else 1
    expected = [1.5 * (x.double() * mask) @ a.double().T, grad_low.double().T @ (x.double() * mask)]
    if has_mask:
        expected.append(start + grad_low.double() @ a.double() * mask)

    def results(version, threads):
        use_threads(threads)
        grad_x = start.clone() if has_mask else None
        found = [version.lora_down(x, keep, a, 1.5), version.lora_backward(x, keep, a, grad_low, grad_x)]
        assert version.lora_backward(x, keep, a, grad_low, None).equal(found[1])
        return [*found, grad_x] if has_mask else found

    for version in (cpu, torch_ops):
        torch.testing.assert_close(results(version, 1), [each.float() for each in expected], rtol=1e-5, atol=3e-4)
    torch.testing.assert_close(results(cpu, 3), results(cpu, 1), rtol=0, atol=0)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("rank", [1, 16, 19, 600])
def test_loras_kernels_on_any_number_of_threads(rank, has_mask):
    for rows, depth in [(0, 8), (1, 1), (11, 97), (13, 576), (48, 47), (49, 1153), (100, 200)]:
        assert_lora_kernels(rows, depth, rank, has_mask)


@pytest.fixture
def _with_avx512s_tiles():
    """CC is restored before the cache is cleared, or another fixture's end could load this build for later tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"{os.environ.get('CC') or 'cc'} -DAS_AVX512")
        library.cache_clear()
        yield
    library.cache_clear()


@pytest.mark.usefixtures("_with_avx512s_tiles")
def test_avx512s_tiles_are_right_on_any_processor():
    for matmul in ("native", "native-bf16"):
        kernels = cpu_kernels(True, matmul, bf16=matmul in BF16_MATMULS)
        assert failing_kernels(kernels, torch.device("cpu"), torch.float32, CPU_TRIALS | TRIALS) == {}
    for format in (FLOATS, HALVES, PAIRS):
        assert_products_at_every_edge(format, is_transposed=False)
    assert_lora_kernels(49, 1153, 19, has_mask=True)
    assert_attention_is_plain([(0, 260), (181, 40)], (2, 1, 80), kernels)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs a compiler for x86")
def test_a_processor_with_bf16_gets_its_instruction():
    source = "".join(path.read_text("utf-8") for path in compiler.SOURCES)
    # The instruction is an intrinsic, so it shows without the optimiser's slow passes.
    command = ["cc", "-O1", "-fopenmp-simd", "-mavx512f", "-mavx512bf16", "-S", "-o", "-", "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "vdpbf16ps" in done.stdout


def test_a_call_that_doesnt_fit_the_c_signature_raises():
    values = torch.ones(4)
    assert call("fits_bf16", 4, values) == 1
    for arguments in [(4,), (4, values, values)]:
        with pytest.raises(TypeError, match=f"fits_bf16 takes 2 arguments, and got {len(arguments)}"):
            call("fits_bf16", *arguments)
    with pytest.raises(ctypes.ArgumentError, match=r"takes torch\.float32 on the CPU, and got torch\.float64"):
        call("fits_bf16", 4, values.double())
    for arguments in [(4, values.to("meta")), (4.0, values), (4, 4)]:
        with pytest.raises(ctypes.ArgumentError):
            call("fits_bf16", *arguments)


def plant_a_fault(monkeypatch, name, matmul):
    """Makes the CPU's version of one kernel 5% wrong, and leaves the functions that other kernels call as they are."""

    def faulty_kernels(*arguments):
        kernels = cpu_kernels(*arguments)
        assert kernels.matmul == matmul and kernels.has_own(name)
        sound = getattr(kernels, name)

        def faulty(first, *others, **options):
            return sound(first * 1.05, *others, **options)

        return replace(kernels, **{name: faulty})

    monkeypatch.setattr("truetune.model.device.cpu_kernels", faulty_kernels)


@pytest.mark.parametrize("name", CPU_TRIALS)
def test_a_faulty_kernel_falls_back_alone_with_a_warning(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    matmul = "torch" if name == "decode_linear" else "native"  # packed weights need no kernel for few rows
    sound, warnings = choose_device(False, "fp32", {"matmul": matmul})
    assert (sound.kernels.fallbacks, warnings) == ((), [])
    plant_a_fault(monkeypatch, name, sound.kernels.matmul)
    device, [warning] = choose_device(False, "fp32", {"matmul": matmul})
    assert device.kernels.fallbacks == (name,) and f"The {name} kernel" in warning
    assert device.kernels == sound.kernels.without([name])


@pytest.mark.parametrize("matmul", BF16_MATMULS)
def test_a_device_whose_bf16_matmul_fell_back_computes_in_the_precision_that_it_records(matmul, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CPU_BF16", "1")
    assert choose_device(False, "bf16", {"matmul": matmul})[1] == []
    plant_a_fault(monkeypatch, "prepare", matmul)
    device, _ = choose_device(False, "bf16", {"matmul": matmul})
    monkeypatch.undo()
    resumed, _ = choose_device(False, "bf16", device.environment)
    x, weight = torch.randn(9, 40), torch.randn(20, 40)
    first, later = (each.kernels.prepared(weight, lasts=True)(x) for each in (device, resumed))
    assert torch.allclose(first, x @ weight.T, atol=1e-4) == (device.environment["precision"] == "fp32")
    assert later.equal(first) and resumed.environment == device.environment
