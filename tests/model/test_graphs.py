"""A decoding step that is recorded once and replayed, with a recording of torch's operators for a CUDA graph."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import core
from truetune.model.device import Device
from truetune.model.forward.packed import PackedForward
from truetune.model.sampling import graphs, sampler
from truetune.model.sampling.contract import Decoding, Prompt
from truetune.model.sampling.decoders import CachedDecoder
from truetune.model.weights.loading import load_model

CPU = Device(torch.device("cpu"))  # with torch's kernels, since the recording can't see C
PROMPTS = [Prompt([*range(20), *range(30 + n, 33 + 2 * n)], room=3 + n % 5, key=n) for n in range(9)]


class Recording(TorchDispatchMode):
    """Like a graph, it keeps each operator with its very tensors and numbers, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **kwargs or {})))
        return result


def capture(step):
    with Recording() as recording:
        logits = step()

    def replay():
        for operator, args, kwargs, result in recording.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return logits

    return replay


@pytest.fixture
def answer(monkeypatch, model_of):
    """Samples in 4 rows, so that rows are freed and filled again. `fastest` is as `CachedDecoder` takes it."""
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 4)
    monkeypatch.setattr(graphs, "capture", capture)

    def answer(fastest, family="llama"):
        model = load_model(core.files(model_of(family)), CPU, core.lora(2))
        monkeypatch.setattr(sampler, "CachedDecoder", lambda forward, _: CachedDecoder(forward, fastest))
        return sampler.ModelSampler(model, PackedForward(model, CPU), 1)(PROMPTS, Decoding((), temperature=1))

    return answer


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_replays_give_the_plain_steps_answers(answer, family):
    made = graphs.Graphs(pytest.fail)
    replayed, whole, usual = (answer(each, family) for each in (made.fastest, lambda step: step, None))
    assert replayed == whole and not made.has_failed
    for index, found in replayed.items():
        assert found.tokens == usual[index].tokens and found.logprobs == pytest.approx(usual[index].logprobs, abs=1e-4)


@pytest.mark.parametrize("fault", ["other bytes", "synchronizing"])
def test_a_step_that_cant_be_replayed_runs_plainly_with_one_warning(answer, monkeypatch, fault):
    if fault == "other bytes":
        monkeypatch.setattr(graphs, "capture", lambda step: lambda: step() * 1.0001)
    else:
        monkeypatch.setattr(graphs, "capture", lambda step: capture(lambda: step().sum().item()))
    warnings = []
    made = graphs.Graphs(warnings.append)
    assert answer(made.fastest) == answer(made.fastest) == answer(lambda step: step)
    assert len(warnings) == 1 and fault in warnings[0]


def test_the_caches_size_decides_how_many_rows_share_a_step(llama, monkeypatch):
    model = load_model(core.files(llama), CPU, frozen=True)
    usual, rows, advance = sampler.ModelSampler(model, PackedForward(model, CPU)), [], CachedDecoder.advance
    monkeypatch.setattr(
        CachedDecoder, "advance", lambda self, tokens: rows.append(len(tokens)) or advance(self, tokens)
    )
    prompts = [Prompt([n] * 8, room=2) for n in range(9)]
    for count in (9, 3):
        rows.clear()
        replace(usual, cache_gib=count * 10 * 4 * sampler.cached_per_token(model.module) / 2**30)(prompts, Decoding(()))
        assert max(rows) == count
