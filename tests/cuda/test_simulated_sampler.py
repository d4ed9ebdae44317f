"""The sampler on the simulated GPU: what one token of 128 rows costs."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import core
from tests.cuda import llamas
from tests.cuda.devices import HAS_GPU, needs_liger
from tests.cuda.simulator import simulated_gpu
from truetune.model.device import choose_device, configure_torch
from truetune.model.sampling.contract import Decoding, Prompt
from truetune.model.sampling.decoders import CachedDecoder
from truetune.model.sampling.graphs import Graphs
from truetune.model.sampling.sampler import ModelSampler, cached_per_token

pytestmark = [pytest.mark.skipif(HAS_GPU, reason="a real GPU is better"), needs_liger]
ROWS, LENGTH, ROOM = 128, 400, 4
SAMPLERS = {
    "LoRA": {"lora": core.lora()},
    "every weight": {},
    "every weight, sharded": {"shard": True, "workers": 8},
}


def decoding_step(layers=2, workers=1, has_graphs=False, without=(), on_launch=None, **settings):
    """Returns what the last token of a group of prompts took, and all events from the group's start."""
    config = core.config(llamas.folder_of("8B", num_hidden_layers=layers), llamas.random_steps("8B", 1, 1), **settings)
    prompts = [Prompt([*range(30), *range(row + 30, row + LENGTH)], ROOM) for row in range(ROWS)]
    step, advance = SimpleNamespace(events=[]), CachedDecoder.advance

    def counted(decoder, tokens):
        step.events += counts.events
        counts.reset()
        logits = advance(decoder, tokens)
        step.operations, step.moved, step.sent = counts.operations.total(), counts.moved.total(), counts.sent
        step.last = list(counts.events)
        return logits

    with simulated_gpu("H100", workers, on_launch) as counts, mock.patch.object(CachedDecoder, "advance", counted):
        device = choose_device(True, "bf16")[0].without(without)
        configure_torch(device, torch.get_num_threads(), exact=True)
        trainer = llamas.ours(config, device)
        counts.reset()
        ModelSampler(trainer.model, trainer.forward, graphs=Graphs(pytest.fail, not has_graphs))(prompts, Decoding(()))
    step.cache = 2 * ROWS * LENGTH * cached_per_token(trainer.model.module)
    return step


@pytest.mark.parametrize("settings", [*SAMPLERS.values(), {"lora": core.lora(use_dora=True)}])
def test_a_token_takes_few_operations_and_no_pass_over_the_cache_or_the_weights(settings):
    fewer, more = (decoding_step(layers, **settings) for layers in (2, 4))
    limit = 80 if getattr(settings.get("lora"), "use_dora", False) else 60
    assert 0 < (more.operations - fewer.operations) / 2 <= limit
    assert more.moved - fewer.moved < 0.6 * fewer.cache  # a layer's weights are twice its cache
    assert more.sent == 0 and "blocking copy" not in more.events and "read" not in more.last


def test_without_triton_the_cache_isnt_copied_either():
    ours, torchs = (decoding_step(without=kernels) for kernels in ([], ["store"]))
    assert "index_put_" in torchs.last and torchs.moved - ours.moved < ours.cache / 50


def test_the_simulator_shows_what_determinism_does_to_an_indexed_write():
    with simulated_gpu() as counts:
        cache, rows = torch.empty(8, 2, 1000, 16, device="cuda"), torch.arange(8, device="cuda")
        moved = []
        for is_deterministic in (False, True):
            torch.use_deterministic_algorithms(is_deterministic)
            counts.reset()
            cache[rows, :, rows] = cache.new_empty(8, 2, 16)
            moved.append(counts.moved.total())
    assert moved[0] < cache.nbytes / 100 and moved[1] > 4 * cache.nbytes


def test_a_later_token_is_one_replay():
    step = decoding_step(has_graphs=True, lora=core.lora())
    assert step.last.count("graph") == 1 and step.operations <= 2  # and the copies of its inputs
