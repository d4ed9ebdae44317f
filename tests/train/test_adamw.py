import pytest
import torch

from truetune.kernels import torch_ops
from truetune.train.adamw import AdamW


def stepped(weight, grads, cuts=()):
    shards = dict(enumerate(part.clone() for part in weight.tensor_split(cuts)))
    optimizer = AdamW(shards, weight_decay=0.1)
    for grad in grads:
        optimizer.step(dict(enumerate(part.clone() for part in grad.tensor_split(cuts))), 0.01)
    return torch.cat(list(shards.values()))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(64, 8), (37, 5)])
def test_it_is_torchs_adamw_and_no_cut_changes_a_bit(shape, transposed):
    torch.manual_seed(0)
    weight, *grads = torch.randn(21, *shape)
    weight = weight.T.contiguous().T if transposed else weight
    reference = torch.optim.AdamW([expected := weight.double()], lr=0.01, weight_decay=0.1)
    for grad in grads:
        expected.grad = grad.double()
        reference.step()
    whole = stepped(weight, grads)
    torch.testing.assert_close(whole, expected.float())
    for cuts in ([1], [13, 13, 30], range(1, shape[0])):
        assert torch.equal(stepped(weight, grads, list(cuts)), whole)


def test_moments_in_bf16_decay_as_they_should():
    """Rounded to the nearest, a square's mean would stay where it is, since it falls by only a thousandth a step."""
    weight = torch.zeros(64, 64)
    optimizer = AdamW({"a": weight}, 0, store_rounded=torch_ops.store_rounded)
    squares = optimizer.state_of("a")["exp_avg_sq"].copy_(torch.linspace(1, 2, 64)[:, None])
    start = squares.float()
    for number in range(1, 501):
        optimizer.step({"a": torch.zeros_like(weight)}, 0.01, number)
    shares = squares.float() / start / 0.999**500
    assert (squares.dtype, optimizer.state["a"]["step"]) == (torch.bfloat16, 500)
    assert shares.mean() == pytest.approx(1, abs=0.005) and shares.std() < 0.08
