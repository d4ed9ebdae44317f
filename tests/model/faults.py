"""Wrong attention, for the parity check to catch."""

from dataclasses import replace

import torch

from truetune.kernels.packed_batch import Span
from truetune.model.forward.packed import packed_attention


def leaky_attention(module, query, *others, batch, **options):
    """Takes a micro-batch for one example."""
    whole = replace(batch, spans=[Span(torch.arange(query.shape[2]), 0)])
    return packed_attention(module, query, *others, batch=whole, **options)


def prefix_blind_attention(module, query, *others, batch, **options):
    """Right only while nothing is shared."""
    blind = replace(batch, spans=[Span(span.indices[span.shared :], 0) for span in batch.spans])
    return packed_attention(module, query, *others, batch=blind, **options)
