"""Tells, by a field's name and its values, whether people rejected an answer: thumbs, ratings, flags and statuses."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from truetune.data.importing.fields import number_in
from truetune.data.importing.unused import Unused


def _words(text: str) -> frozenset[str]:
    return frozenset(word.replace("_", " ") for word in text.split())


# Values. The first kind rejects under any name; the second also in a field that holds mostly verdicts;
# the third only under a name for feedback.
_ALWAYS_BAD = _words("👎 thumbs_down thumb_down thumbsdown downvote downvoted discarded unhelpful not_helpful 点踩")
_BAD = _words(
    "down bad poor terrible dislike disliked reject rejected discard declined denied disapproved not_approved "
    "cancelled canceled incorrect wrong inaccurate undesirable unacceptable not_useful hallucinated hallucination "
    "flagged fail failed ❌ ✗ 差 差评 踩 错误 拒绝 schlecht falsch mauvais malo incorrecto"
)
_BAD_AS_FEEDBACK = _words("negative neg no n false low skipped deleted spam invalid unsatisfied - 否")
_OTHER_VERDICTS = _words(
    "👍 thumbs_up thumb_up up upvote good great excellent ok okay fine fair average neutral like liked accept accepted "
    "approve approved submitted completed done pending draft reviewed validated edited fixed correct right accurate "
    "partial partially_correct helpful useful desirable acceptable chosen keep pass passed positive yes true none "
    "null unknown unrated unsure n/a ✅ ✓ 好 好评 赞 点赞 正确 通过 gut richtig bon bueno correcto"
)
_GOOD = _words(
    "👍 thumbs_up thumb_up thumbsup up upvote upvoted good great excellent like liked accept accepted approve approved "
    "correct right helpful useful desirable chosen pass passed positive pos yes y true ✅ ✓ 好 好评 赞 点赞 正确"
)
_MOSTLY = 0.8  # the share of a field's values that must be verdicts
_VERDICTS = _ALWAYS_BAD | _BAD | _BAD_AS_FEEDBACK | _OTHER_VERDICTS

# Names, by the last word that says anything.
_PHRASES = {  # which are first replaced by one word
    r"thumbs? (up|down)": r"thumbs\1",
    r"\b(negative|bad|poor) (feedback|rating|quality|vote)$|\bnot (helpful|useful|correct|good|approved)$": "bad",
    r"^(has|needs?|requires?|awaits|pending|no) (\w+ )?(feedback|rating|approval|vote)$": "other",
    r"^((in)?correct|wrong) (answer|response|label)s?$": "other",  # these hold an answer
    r"(?<=ed) by (user|human|reviewer)$": "",
    r"\bstate$": "status",
}
_WORD_BREAK = r"(?<=[a-z])(?=[A-Z])|\.responses$"  # Argilla exports a question as QUESTION.responses
_FILLERS = _words(
    "is was has value values string avg mean choices type result results responses label labels tag flag text "
    "score scores stats status answer response"
)
_WITHDRAWN = _words("cancelled canceled discarded rejected deleted skipped excluded")
_BAD_IF_TRUE = _WITHDRAWN | _words(
    "flagged disliked dislike downvoted downvote thumbsdown bad wrong incorrect unhelpful hallucinated"
)
_BAD_IF_FALSE = _words(
    "accepted approved liked like upvoted thumbsup good correct helpful useful satisfied acceptable chosen preferred "
    "desirable passed ok keep valid success verdict approval decision judgement judgment vote reaction reward"
)
_STEPS = _words("review evaluation eval qa qc annotation")  # their results are verdicts
_FEEDBACK = _words("thumb thumbs feedback csat helpfulness correctness satisfaction 反馈 评价")
_GRADES = _words("rating ratings stars quality 评分")  # of the answer, unless it is a credit_rating or the like
_RATERS = _words("user human annotator reviewer expert customer overall final answer response feedback star my qa")
_SUBJECTS = _words("sentiment emotion direction trend movement polarity stance condition weather")
_REVIEWS = re.compile(r"review|sentiment|product|movie")  # a rating beside these is of what was reviewed


class Feedback:
    """Judges unused values. `sample` has those of a file's first rows, which show each field's words and scale."""

    def __init__(self, sample: Iterable[Unused] = ()) -> None:
        self._seen: dict[tuple[str, ...], Counter[str | float]] = defaultdict(Counter)
        # Of a field's ratings so far, those that decide what is low: the ends, and the lowest that isn't low yet.
        self._ratings: dict[tuple[str, ...], set[float]] = {}
        for found in sample:
            if (value := _plain(found.value)) is not None:
                self._seen[found.words][value] += 1

    def rejects(self, found: Unused, used: str = "") -> bool:
        """Returns whether a value says that the row's answer is bad. `used` names the columns that were read."""
        if (value := _plain(found.value)) is None:
            return False
        head, before = _name(found.words)
        if self.withdraws(found) or (head in _BAD_IF_TRUE and value in (1, "yes", "y")):
            return True
        is_graded = _is_graded(found, used)
        is_feedback = is_graded or head in _BAD_IF_FALSE or (head == "score" and before <= _RATERS)
        seen = self._seen.get(found.words) or Counter([value])
        if isinstance(value, str):
            if is_feedback and (value in _BAD or (value in _BAD_AS_FEEDBACK and not _REVIEWS.search(used))):
                return True
            if value not in _BAD or head in _SUBJECTS or found.keys == ("choices",):  # a question's options
                return False
            if head in _STEPS or (found.keys[-1] == "tags" and value in _WITHDRAWN):
                return True
            return sum(count for each, count in seen.items() if each in _VERDICTS) >= _MOSTLY * seen.total()
        numbers = {value, *self._numbers(found)}
        if head == "label" and len(found.keys) > 1:
            return found.value is False
        if head == "score" and not before and numbers == {0}:  # a column that nobody filled in
            return False
        is_flag = is_feedback and numbers <= {-1, 0, 1}
        return (is_graded or is_flag) and _is_low(value, numbers)

    def changes_scale(self, found: Unused, used: str = "") -> bool:
        """Returns whether a rating shows that some of the first rows' were low after all, as in a sorted file.

        It remembers the rating, since the sample may have had none.
        """
        if not _is_graded(found, used) or not isinstance(value := _plain(found.value), int | float):
            return False
        first = self._numbers(found)
        scale = first | {value}
        fair = (each for each in scale if not _is_low(each, scale))
        self._ratings[found.words] = {min(scale), max(scale), min(fair, default=value)}
        return any(_is_low(each, scale) and not _is_low(each, first) for each in first)

    def _numbers(self, found: Unused) -> set[float]:
        if found.words in self._ratings:
            return self._ratings[found.words]
        return {each for each in self._seen.get(found.words, ()) if not isinstance(each, str)}

    def withdraws(self, found: Unused) -> bool:
        """Returns whether a value rejects the whole row, whatever kind of row it is."""
        if (value := _plain(found.value)) is None:
            return False
        head, before = _name(found.words)
        if head in _WITHDRAWN and before <= _RATERS and value in (1, "yes", "y"):
            return found.value is True or not found.words[-1].casefold().startswith(("score", "rejected_", "label"))
        return value in _ALWAYS_BAD or (head == "status" and before <= _RATERS and value in _WITHDRAWN)


def as_thumb(value: Any) -> bool | None:
    """Returns whether a value is a thumb up or a thumb down, or None if it is neither."""
    plain = _plain(value)
    if plain in (0, -1) or plain in _ALWAYS_BAD | _BAD | _words("negative neg no n false 否"):
        return False
    return True if plain == 1 or plain in _GOOD else None


def _is_graded(found: Unused, used: str) -> bool:
    head, before = _name(found.words)
    return head in _FEEDBACK or (head in _GRADES and before <= _RATERS and not _REVIEWS.search(used))


def _is_low(value: float, scale: set[float]) -> bool:
    """Returns whether a number is low among a field's: negative, 0 of 1, 1 of 3, 2 of 5 or 4 of 10."""
    if min(scale) < 0:  # then 0 is neutral
        return value < 0
    top = max(1, *scale)
    return value <= 0.4 * top or value == 1 < top


def _plain(value: Any) -> str | float | None:
    """Returns a number, or a text in one spelling; None for what is empty or no single value."""
    if (number := number_in(value)) is not None:
        return number
    if not isinstance(value, str):
        return None
    if grade := re.fullmatch(r"\s*(\d{1,2}) ?(/ ?(5|10)|stars?)\s*", value):
        return float(grade[1])
    text = re.sub("[\ufe0f\U0001f3fb-\U0001f3ff]", "", value[:40])  # an emoji's variants
    return (
        "👎" if text.strip().startswith("👎") else re.sub(r"(?<=\w)[\s_-]+", " ", text).strip(" .!:").casefold() or None
    )


@functools.lru_cache(maxsize=4096)
def _name(words: tuple[str, ...]) -> tuple[str, frozenset[str]]:
    """Returns the word that says what a field is, and those before it: "rating" and {"user"}, for userRating.value."""
    fillers: list[str] = []
    for depth, name in enumerate(reversed(words)):
        spaced = " ".join(re.findall(r"[^\W_]+", re.sub(_WORD_BREAK, " ", name).casefold()))
        for pattern, word in _PHRASES.items():
            spaced = re.sub(pattern, word, spaced)
        fillers += [part for part in reversed(spaced.split()) if part in ("status", "score", "label")]
        if not (telling := [part for part in spaced.split() if part not in _FILLERS]):
            continue
        head, before = telling[-1], frozenset(telling[:-1])
        if head in _STEPS and (depth or not spaced.endswith(head)):  # qa_result, but not is_qa
            return "verdict", before
        if head in ("sentiment", "positive") and _name(words[: -depth - 1])[0] in _FEEDBACK:
            return "verdict", before
        if fillers and head not in _BAD_IF_TRUE | _BAD_IF_FALSE | _FEEDBACK | _GRADES | _SUBJECTS:
            is_a_holder = depth and (fillers[0] != "score" or head in ("meta", "metadata", "data", "info"))
            return fillers[0], frozenset(() if is_a_holder else telling)
        return head, before
    return fillers[0] if fillers else "", frozenset()
