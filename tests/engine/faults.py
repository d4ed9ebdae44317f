"""Wrong kernels, for the proof to catch."""

from dataclasses import replace

import torch

from truetune.engine.attention import packed_attention
from truetune.engine.layout import Span


def leaky_attention(module, query, *others, layout, **options):
    """Takes a pass for one example."""
    whole = replace(layout, spans=[Span(torch.arange(query.shape[2]), 0)])
    return packed_attention(module, query, *others, layout=whole, **options)


def prefix_blind_attention(module, query, *others, layout, **options):
    """Right only while nothing is shared."""
    blind = replace(layout, spans=[Span(span.places[span.shared :], 0) for span in layout.spans])
    return packed_attention(module, query, *others, layout=blind, **options)
