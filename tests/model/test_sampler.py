"""The sampler. `test_families.py` compares every family's greedy answers with transformers'."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import plain, sessions, tiny
from truetune.data.randomness import key
from truetune.distributed.group import Group
from truetune.distributed.placement import Placement
from truetune.model.device import Device
from truetune.model.forward.contract import EagerForward
from truetune.model.forward.packed import PackedForward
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


def uneven_prompts(count, opening=OPENING):
    """The first is the opening alone, some are equal, and some share more than the opening."""
    endings = [[*[3] * 17 * (n % 2), *range(60 + n % 7, 61 + 2 * (n % 7))] for n in range(1, count)]
    return [
        Prompt([*opening, *each], 1 + n * 5 % 9, key(n)) for n, each in enumerate([[] if opening else [9], *endings])
    ]


def count_fed(model):
    """Returns a list that gets the number of tokens in each forward pass."""
    fed = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    return fed


@pytest.fixture
def cached(tmp_path, llama):
    """A sampler with our cache, and the C kernels where there is a compiler."""
    return sessions.fresh(tiny.write_job(tmp_path, llama, tiny.rows(4))).trainer.sampler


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


def test_a_shared_opening_is_computed_once_and_an_ended_row_no_more(cached):
    fed = count_fed(cached.model.module)
    cached([Prompt([*OPENING, n], room) for n, room in enumerate([1, 4, 2])], Decoding([]))
    assert fed == [len(OPENING) + 3, 2, 1, 1]


def test_waiting_prompts_save_passes_and_are_fed_without_the_opening(cached, monkeypatch):
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 2)
    announced = []
    monkeypatch.setattr(Group, "any", lambda _, flag: announced.append(flag))
    fed = count_fed(cached.model.module)
    prompts = [Prompt([*OPENING, n], room) for n, room in enumerate([6, 2, 2, 5])]
    cached(prompts, Decoding([]))  # in two groups
    assert fed == [len(OPENING) + 2, 2, 1, 1, 1, 1, len(OPENING) + 2, 2, 1, 1, 1]
    fed.clear()
    announced.clear()
    replace(cached, workers_to_fill=1)(prompts, Decoding([]))
    assert fed == [len(OPENING) + 2, 2, 1, 2, 1, 2, 2, 2, 1]
    assert announced.count(True) == len(fed)


def test_prompts_are_admitted_a_few_at_a_time(cached):
    fed = count_fed(cached.model.module)
    prompts = [Prompt([*OPENING, n], min(1 + n, 8) if n < 32 else 1) for n in range(37)]
    replace(cached, workers_to_fill=1)(prompts, Decoding([]))
    assert fed[:6] == [len(OPENING) + 32, 31, 30, 29, 4, 1]


@pytest.mark.parametrize(("rows", "opening"), [(2, OPENING), (3, []), (9, OPENING)])
def test_admitted_prompts_get_transformers_answers(cached, llama, monkeypatch, rows, opening):
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", rows)
    prompts = uneven_prompts(20, opening)
    model = plain.load(llama)
    stops = [plain.generate(model, prompts[n].tokens, 3, [])[-1] for n in (1, 5)]
    expected = {n: plain.generate(model, each.tokens, each.room, stops) for n, each in enumerate(prompts)}
    assert tokens_of(replace(cached, workers_to_fill=1)(prompts, Decoding(stops))) == expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1}),  # which has sinks
    ],
)
def test_admission_with_torchs_kernels_keeps_windows_soft_caps_and_sinks(family, settings, monkeypatch):
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 3)
    torch.manual_seed(0)
    settings = tiny.SIZE | {"num_key_value_heads": 2, "head_dim": 16} | settings
    config = AutoConfig.for_model(family, vocab_size=99, initializer_range=0.3, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    prompts = uneven_prompts(10)
    expected = {n: plain.generate(model, each.tokens, each.room, []) for n, each in enumerate(prompts)}
    loaded = LoadedModel(model, Placement(model))
    fed = count_fed(model)
    answer = ModelSampler(loaded, PackedForward(loaded, Device(torch.device("cpu"))), workers_to_fill=1)
    assert tokens_of(answer(prompts, Decoding([]))) == expected
    assert sum(fed) < len(OPENING) + sum(len(each.tokens) - len(OPENING) + each.room for each in prompts)


def test_draws_are_the_same_on_any_number_of_workers_and_wherever_a_prompt_is_admitted(cached, monkeypatch):
    prompts = uneven_prompts(24)
    decoding = Decoding([], temperature=1.5)
    side_by_side = cached(prompts, decoding)
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 2)
    alone = cached(prompts, decoding)
    assert tokens_of(alone) == tokens_of(side_by_side)
    for size in (2, 3):
        shares = [cached(prompts, decoding, Group(rank, size)) for rank in range(size)]
        assert {index: answer for share in shares for index, answer in share.items()} == alone


def test_long_prompts_wait_for_room_in_the_cache(cached, monkeypatch):
    prompts = [Prompt([n] * 20, 4) for n in range(6)]
    expected = cached(prompts, Decoding([]))
    monkeypatch.setitem(sampler.GROUP_ROWS, "cpu", 4)
    cache_gib = 50 * 4 * sampler.cached_per_token(cached.model.module) / 2**30
    fed = count_fed(cached.model.module)
    assert replace(cached, workers_to_fill=1, cache_gib=cache_gib)(prompts, Decoding([])) == expected
    assert fed == [40, 2, 2, 2] * 3


@pytest.mark.parametrize(
    ("count", "sizes"), [(32, [32]), (48, [32, 16]), (64, [32, 32]), (200, [50] * 4), (1000, [125] * 8)]
)
def test_groups_grow_once_four_workers_have_one_each_and_whatever_other_packs_there_are(count, sizes):
    prompts = [Prompt([n], 4, pack=pack) for pack in (0, 1) for n in range(count)]
    assert [len(group) for group in plan_groups(prompts, 32, 10**6)] == sizes * 2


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
