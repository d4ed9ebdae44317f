"""Counts the tokens that a step computes once shared prefixes are left out, from the tokens of a few steps."""

from collections.abc import Sequence

from truetune.data.examples import Example
from truetune.data.index import SplitIndex
from truetune.data.packing import split_into_packs
from truetune.data.plan import Plan
from truetune.data.prefixes import LEAST_SHARED, shared_with_previous
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import TokenRow, encode_rows, example_of
from truetune.kernels.packed_batch import shared_prefixes
from truetune.model.forward.packed import PREFIX_ALLOWANCE


def computed_per_step(plan: Plan, index: SplitIndex, tokenizer: RowTokenizer, limit: int) -> float:
    """Returns how many of `plan.tokens_per_step` the fast path computes. `limit` is a micro-batch's, in tokens."""
    batches = plan.sampled_batches()
    packs = [pack for batch in batches for pack in split_into_packs(batch, plan.packs_per_step)]
    sharing = [pack.rows.tolist() for pack in packs if shared_with_previous(pack.marks).any()]
    examples = _examples_at([position for pack in sharing for position in pack], index, tokenizer)
    saved = sum(_saved_tokens([examples[position] for position in pack], limit) for pack in sharing)
    return plan.tokens_per_step * (1 - saved / sum(int(batch.tokens.sum()) for batch in batches))


def _examples_at(positions: list[int], index: SplitIndex, tokenizer: RowTokenizer) -> dict[int, Example]:
    """Returns the examples at these positions in the token tables. Each manifest row is tokenised once."""
    if not positions:
        return {}
    rows = sorted(set(map(index.row_of, positions)))
    token_rows: dict[int, TokenRow] = {}
    for row, encoded in zip(rows, encode_rows(list(index.rows_at(rows)), tokenizer), strict=True):
        token_rows.update(enumerate(encoded, int(index.line_starts[row])))
    return {position: example_of(token_rows[position]) for position in positions}


def _saved_tokens(pack: Sequence[Example], limit: int) -> int:
    """Returns how many tokens a pack's examples take from the example before, as `PackedForward` splits the pack."""
    sharing = shared_prefixes([each for example in pack for each in example.sequences], LEAST_SHARED)
    saved = 0
    in_micro_batch = 0
    for example in pack:
        shared, *within = (next(sharing) for _ in example.sequences)
        length = sum(len(each.tokens) for each in example.sequences) - sum(within)
        if in_micro_batch + length - shared <= limit + PREFIX_ALLOWANCE * shared:
            in_micro_batch += length - shared
            saved += shared
        else:  # a new micro-batch, which computes the prefix again
            in_micro_batch = length
    return saved
