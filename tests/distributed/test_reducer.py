import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truetune.distributed.placement import Placement
from truetune.kernels.table import TORCH_KERNELS, cpu_kernels

PACKS = 6


def reducer_of(*weights, exact=True, kernels=TORCH_KERNELS):
    reducer = Placement(torch.nn.ParameterList(weights)).reducer(kernels, PACKS, exact)
    reducer.start_step(loss_scale=1.0)
    return reducer


def add_pack(reducer, *micro_batches):
    """Each micro-batch is a gradient for each weight."""
    for gradients in micro_batches:
        reducer.start_micro_batch()
        for weight, gradient in zip(reducer.weights.values(), gradients, strict=True):
            weight.grad = gradient.clone()
        reducer.add_gradient()
    return reducer.is_in_range(reducer.end_pack())


def total(gradients, **options):
    reducer = reducer_of(torch.zeros_like(gradients[0]), **options)
    assert all([add_pack(reducer, [gradient]) for gradient in gradients])  # noqa: C419
    gradient = reducer.reduce()
    [grad] = gradient.by_weight.values()
    assert reducer.norm(gradient.squares) == pytest.approx(grad.double().norm().item(), rel=1e-6)
    return grad


def gradients_of_many_sizes():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(50, 7, generator=generator) * 10.0**-size for size in range(-2, PACKS - 2)]


@given(st.permutations(range(PACKS)))
def test_the_order_of_packs_changes_no_bit(order):
    gradients = gradients_of_many_sizes()
    assert torch.equal(total([gradients[index] for index in order]), total(gradients))


def test_the_order_does_change_a_float_sum():
    gradients = gradients_of_many_sizes()
    assert not torch.equal(total(gradients[::-1], exact=False), total(gradients, exact=False))


def test_the_sum_is_right():
    gradients = gradients_of_many_sizes()
    torch.testing.assert_close(total(gradients), torch.stack(gradients).double().sum(0).float(), rtol=2e-7, atol=1e-12)


@pytest.mark.parametrize("size", [1, 1e-9, 1e-13, 0])
def test_the_c_kernel_gives_torchs_bits(size):
    gradients = [gradient * size for gradient in gradients_of_many_sizes()]
    assert torch.equal(total(gradients, kernels=cpu_kernels(compiled=True)), total(gradients))


def test_the_largest_allowed_gradients_do_not_wrap_around():
    largest = 0.999 * 2**18 / PACKS
    summed = total([torch.tensor([largest, -largest]).repeat(2**18)] * PACKS)
    assert summed[:2].tolist() == pytest.approx([PACKS * largest, -PACKS * largest])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 2**18 / PACKS + 1, -1e30])
def test_what_would_not_survive_rounding_is_detected(value):
    reducer = reducer_of(torch.zeros(3), torch.zeros(3))
    assert not add_pack(reducer, [torch.ones(3), torch.tensor([0.0, value, 1.0])])
    reducer.start_step(loss_scale=1.0)
    assert add_pack(reducer, [torch.ones(3), torch.ones(3)])
    assert reducer.norm(reducer.reduce().squares) == pytest.approx(6**0.5)


def test_a_packs_micro_batches_share_its_limit():
    most = [torch.tensor([0.6 * 2**18 / PACKS])]
    assert add_pack(reducer_of(torch.zeros(1)), most)
    assert not add_pack(reducer_of(torch.zeros(1)), most, most)
