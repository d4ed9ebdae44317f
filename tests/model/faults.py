"""Wrong kernels, for the proof to catch."""

from dataclasses import replace

import torch

from truetune.model.attention import packed_attention
from truetune.model.packed_batch import Span


def leaky_attention(module, query, *others, batch, **options):
    """Takes a pass for one example."""
    whole = replace(batch, spans=[Span(torch.arange(query.shape[2]), 0)])
    return packed_attention(module, query, *others, batch=whole, **options)


def prefix_blind_attention(module, query, *others, batch, **options):
    """Right only while nothing is shared."""
    blind = replace(batch, spans=[Span(span.places[span.shared :], 0) for span in batch.spans])
    return packed_attention(module, query, *others, batch=blind, **options)
