import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truetune.distributed.reducer import GradientSum

PACKS = 6


def total(gradients, exact=True):
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    summed = GradientSum([weight], PACKS, exact)
    for gradient in gradients:
        weight.grad = gradient.clone()
        assert summed.add_pack()
    summed.finish()
    return weight.grad


def gradients_of_many_sizes():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(50, 7, generator=generator) * 10.0**-size for size in range(-2, PACKS - 2)]


@given(st.permutations(range(PACKS)))
def test_the_order_of_packs_changes_no_bit(order):
    gradients = gradients_of_many_sizes()
    assert torch.equal(total([gradients[place] for place in order]), total(gradients))


def test_the_order_does_change_a_float_sum():
    gradients = gradients_of_many_sizes()
    assert not torch.equal(total(gradients[::-1], exact=False), total(gradients, exact=False))


def test_the_sum_is_right():
    gradients = gradients_of_many_sizes()
    torch.testing.assert_close(total(gradients), torch.stack(gradients).double().sum(0).float(), rtol=2e-7, atol=1e-12)


def test_the_largest_allowed_gradients_do_not_wrap_around():
    largest = 0.999 * 2**18 / PACKS
    assert total([torch.tensor([largest, -largest])] * PACKS).tolist() == pytest.approx(
        [PACKS * largest, -PACKS * largest]
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 2**18 / PACKS + 1, -1e30])
def test_what_would_not_survive_rounding_is_detected(value):
    weights = [torch.nn.Parameter(torch.zeros(3)) for _ in range(2)]
    summed = GradientSum(weights, PACKS, exact=True)
    weights[0].grad, weights[1].grad = torch.ones(3), torch.tensor([0.0, value, 1.0])
    assert not summed.add_pack()
    summed.finish()
    assert not any(weight.grad.any() for weight in weights)
