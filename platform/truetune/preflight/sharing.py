"""Counts the tokens that a step computes once shared prefixes are left out, from the tokens of a few steps."""

from truetune.data.examples import Example
from truetune.data.index import SplitIndex
from truetune.data.packing import split_into_packs
from truetune.data.plan import Plan
from truetune.data.prefixes import LEAST_SHARED, shared_with_previous
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import TokenRow, encode_rows, example_of
from truetune.model.forward.packed import split_pack


def computed_per_step(plan: Plan, index: SplitIndex, tokenizer: RowTokenizer, limit: int) -> float:
    """Returns how many of `plan.tokens_per_step` the fast path computes. `limit` is a micro-batch's, in tokens."""
    batches = plan.sampled_batches()
    packs = [pack for batch in batches for pack in split_into_packs(batch, min(plan.packs_per_step, len(batch)))]
    sharing = [pack.rows.tolist() for pack in packs if shared_with_previous(pack.marks).any()]
    examples = _examples_at([position for pack in sharing for position in pack], index, tokenizer)
    saved = 0
    for pack in sharing:
        parts = split_pack([examples[position] for position in pack], limit, LEAST_SHARED)
        saved += sum(reused for _, reused in parts)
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
