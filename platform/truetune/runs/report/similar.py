"""Finds the texts that are most like others, by the cosine of their words' and word pairs' TF-IDF weights."""

from collections.abc import Iterator, Sequence

import numpy as np

WORD = r"[\u3040-\u9fff]|\w+"  # Chinese and Japanese have no spaces, so each character counts as a word
ENDING = 2000  # characters of a text that are compared
SIMILARITIES = 2**22  # that are held at once


def nearest_texts(texts: Sequence[str], among: Sequence[str], count: int) -> Iterator[list[tuple[int, float]]]:
    """Yields, for each text, the indices in `among` of up to `count` like it, each with its similarity from 0 to 1."""
    if not texts:
        return
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    counts = HashingVectorizer(token_pattern=WORD, ngram_range=(1, 2), alternate_sign=False, norm=None)
    weights = TfidfTransformer(sublinear_tf=True).fit_transform(counts.transform(x[-ENDING:] for x in (*texts, *among)))
    asked, others = weights[: len(texts)], weights[len(texts) :].T.tocsr()
    at_once = max(1, SIMILARITIES // max(len(among), 1))
    for start in range(0, len(texts), at_once):
        for similar in (asked[start : start + at_once] @ others).toarray():
            best = np.argpartition(-similar, count - 1)[:count] if len(similar) > count else np.arange(len(similar))
            yield [
                (int(at), float(similar[at])) for at in sorted(best, key=lambda at: (-similar[at], at)) if similar[at]
            ]
