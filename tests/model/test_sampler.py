"""A model's answers depend on its weights and our settings, and on nothing in its generation config."""

import pytest
import torch

from tests import plain
from truetune.model.sampler import sample

PROMPT = [5, 6, 7]


@pytest.mark.parametrize(
    "inherited",
    [{"repetition_penalty": 5.0}, {"no_repeat_ngram_size": 1}, {"num_beams": 3}, {"suppress_tokens": [*range(1, 300)]}],
)
def test_greedy_takes_the_likeliest_token(llama, inherited):
    model, tokens = plain.load(llama), list(PROMPT)
    for _ in range(30):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    model.generation_config.update(**inherited)
    assert PROMPT + sample(model, PROMPT, [], 30) == tokens


def test_a_temperature_samples_from_the_whole_vocabulary(llama):
    model = plain.load(llama)
    model.generation_config.update(do_sample=True, top_p=0.1)
    probs = (model(torch.tensor([PROMPT])).logits[0, -1] / 2).softmax(-1)
    top = probs.topk(50)
    torch.manual_seed(0)
    drawn = torch.tensor([sample(model, PROMPT, [], 1, temperature=2.0) for _ in range(200)])
    assert torch.isin(drawn, top.indices).float().mean().item() == pytest.approx(top.values.sum().item(), abs=0.1)
