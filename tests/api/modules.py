"""A user's own small models, and batches for them."""

from types import SimpleNamespace

import torch
from torch import nn

VOCABULARY = 23


class Bigram(nn.Module):
    """It takes no mask, and returns a tensor."""

    def __init__(self, width=8, vocabulary=VOCABULARY, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Embedding(vocabulary, width), nn.Dropout(dropout), nn.Linear(width, vocabulary))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.layers(x)


class Tupled(Bigram):
    def forward(self, x):
        return self.layers(x), None


class Masked(Bigram):
    def forward(self, tokens, attention_mask=None):
        return SimpleNamespace(
            logits=self.layers(tokens) * (1 if attention_mask is None else attention_mask[..., None])
        )


def pairs(count, seed=0, rows=3):
    """Batches with uneven numbers of labels that count."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for _ in range(count):
        tokens = torch.randint(VOCABULARY, (rows, 7), generator=generator)
        ignored = torch.rand(rows, 6, generator=generator) < 0.8 * torch.rand((), generator=generator)
        made.append((tokens[:, :-1], tokens[:, 1:].masked_fill(ignored, -100)))
    return made


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])
