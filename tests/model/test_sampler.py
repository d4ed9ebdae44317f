"""The sampler. `test_families.py` compares every family's greedy answers with transformers'."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import plain, sessions, tiny
from truetune.data.randomness import key
from truetune.distributed.placement import Placement
from truetune.model.device import Device
from truetune.model.forward.contract import EagerForward
from truetune.model.sampling import sampler
from truetune.model.sampling.contract import Decoding, Prompt
from truetune.model.sampling.sampler import ModelSampler, plan_groups
from truetune.model.weights.loading import LoadedModel

OPENING = list(range(30, 60))


@pytest.fixture(params=[None, sessions.EAGER], ids=["our cache", "its own"])
def trainer(request, tmp_path, llama):
    return sessions.fresh(tiny.write_job(tmp_path, llama, tiny.rows(4)), recorded=request.param).trainer


def tokens_of(answers):
    return {index: answer.tokens for index, answer in answers.items()}


def test_greedy_answers_end_at_any_stop_token_and_ignore_the_generation_config(trainer, llama, monkeypatch):
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 5)
    trainer.model.module.generation_config.update(repetition_penalty=5.0, num_beams=3)
    prompts = [Prompt([*OPENING[: n % 3 * 15], *range(1 + n, 2 + 2 * n)], 12) for n in range(11)]
    model = plain.load(llama)
    stops = [plain.generate(model, prompts[n].tokens, n + 1, [])[-1] for n in (0, 4, 7)]
    expected = {n: plain.generate(model, each.tokens, each.room, stops) for n, each in enumerate(prompts)}
    assert len(set(map(len, expected.values()))) > 2
    assert tokens_of(trainer.sampler(prompts, Decoding(stops))) == expected


def test_draws_follow_the_softmax_and_their_keys_alone(trainer, llama):
    def draw(numbers, room):
        prompts = [Prompt([5, 6, 7], room, key("sample", 0, 1, n)) for n in numbers]
        return tokens_of(trainer.sampler(prompts, Decoding([], temperature=2.0)))

    top = (plain.load(llama)(torch.tensor([[5, 6, 7]])).logits[0, -1] / 2).softmax(-1).topk(50)
    drawn = torch.tensor(list(draw(range(300), 1).values()))
    assert torch.isin(drawn, top.indices).float().mean().item() == pytest.approx(top.values.sum().item(), abs=0.08)
    together = draw(range(4), 8)
    assert draw([2], 8)[0] == together[2] != together[3]
    assert len(set(together[2])) > 4


def test_a_shared_opening_is_computed_once_and_an_ended_row_no_more(tmp_path, llama):
    trainer, fed = sessions.fresh(tiny.write_job(tmp_path, llama, tiny.rows(4))).trainer, []
    trainer.model.module.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: fed.append(inputs[0].numel())
    )
    trainer.sampler([Prompt([*OPENING, n], room) for n, room in enumerate([1, 4, 2])], Decoding([]))
    assert fed == [len(OPENING) + 3, 2, 1, 1]


def test_groups_keep_within_their_rows_and_tokens():
    prompts = [Prompt([n % 2, *[9] * length], 4) for n, length in enumerate([5, 5, 5, 45, 5, 5, 5])]
    assert plan_groups(prompts, 3, 60) == [[0, 2, 4], [6, 1, 5], [3]]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bamba", {"attn_layer_indices": [1], "num_key_value_heads": 2, "mamba_n_heads": 8, "mamba_d_state": 8}),
        ("openai-gpt", {}),  # which has no cache
    ],
)
def test_a_models_own_cache_gives_what_no_cache_does(family, settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=99, initializer_range=0.3, **tiny.SIZE | settings)
    model, tokens = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval(), [5, 9, 44, 80]
    for _ in range(8):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    forward = EagerForward(model, Device(torch.device("cpu")))
    assert (
        ModelSampler(LoadedModel(model, Placement(model)), forward)([Prompt(tokens[:4], 8)], Decoding([]))[0].tokens
        == tokens[4:]
    )


def test_the_caches_size_counts_heads_that_are_wider_than_their_share(model_of):
    model = plain.load(model_of("qwen3", head_dim=40))
    cache = model(torch.tensor([[1]]), use_cache=True).past_key_values
    assert sampler.cached_per_token(model) == sum(each.keys.numel() + each.values.numel() for each in cache.layers)
