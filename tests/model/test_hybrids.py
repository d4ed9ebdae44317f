"""Hybrids in a pack: each example's state starts empty, and the parity check sees it if not."""

import pytest
import torch

from tests import core, families
from truetune.model.device import choose_device
from truetune.model.forward import packed
from truetune.model.forward.contract import EagerForward
from truetune.model.forward.parity import choose_forward
from truetune.model.weights.loading import load_model

EXAMPLES = core.examples_of([(range(n, n + length), 2) for n, length in enumerate([9, 70, 3, 66, 10, 30])])


def load(folder, family):
    device = choose_device(False, "fp32")[0]
    return load_model(core.files(families.save_model(folder, family)), device), device


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1"])
def test_a_pack_gives_each_examples_own_losses_and_gradient(tmp_path, family, checkpointing):
    model, device = load(tmp_path, family)
    eager = EagerForward(model.module, device)
    expected = torch.cat([eager([example], 1.0).cross_entropy()[0] for example in EXAMPLES])
    gradient = torch.cat([weight.grad.flatten() for weight in model.trained.values()])
    model.module.zero_grad()
    forward, _ = choose_forward(model, device, 70)
    if checkpointing:
        model.checkpoint_activations()
        model.module.train()
    assert forward.name == "unshared" and len(list(forward.micro_batches(EXAMPLES))) == 1
    torch.testing.assert_close(forward(EXAMPLES, 1.0).cross_entropy()[0], expected, rtol=1e-4, atol=1e-5)
    found = torch.cat([weight.grad.flatten() for weight in model.trained.values()])
    assert (found - gradient).norm() < 1e-4 * gradient.norm()


def test_a_state_that_leaks_from_one_example_to_the_next_costs_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "run_mixer", lambda mixer, _, hidden_states, **__: mixer(hidden_states))
    forward, reason = choose_forward(*load(tmp_path, "qwen3_5_text"), 70)
    assert (forward.name, reason) == ("unpacked", "the examples of a pack would see each other")
