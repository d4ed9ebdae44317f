"""Cuts a text into the words that `f1` counts."""

import unicodedata

import regex

from truetune.evaluation.scoring.notation import ascii_digits

# The scripts that put no spaces between words. Line_Break=SA is Thai, Lao, Khmer, Burmese and their relatives.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=SA}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}"
_UNSPACED_LETTER = regex.compile(rf"[[{_UNSPACED}]--\p{{P}}]\p{{M}}*", regex.VERSION1)
_WIDE_PUNCTUATION = regex.compile(r"(?<!\d)\p{P}(?<=\p{ea=W}|\p{ea=F})|\p{P}(?<=\p{ea=W}|\p{ea=F})(?!\d)")
_GROUPED = regex.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})++(?!\d)")
_ARTICLE = regex.compile(r"""(?<![\w'./-])(?:a|an|the)(?=\s++["'(\p{Pi}\p{Sc}]?\w)""")
_PUNCTUATION = regex.compile(
    r"""
    (?P<kept> (?<=\d) [-.,/:^+*] -? (?=\d)      # 2.5, 3/4 and 3:30
            | (?<![\w.)-]) (?:-\$?\.?|\.) (?=\d)   # -3 and .5
            | (?<=\de) - (?=\d)                 # 3e-4
            | (?<=\b[a-z]) (?:\+\+|\#) (?!\w)   # C++ and C#
            | (?<=\b(?:[abcdo]|ab)) [-+] (?=[.,]?\Z)   # O+ and B-, as the answer's end
    )
    | [\p{P}\p{Cf}$+<=>^`|~]
    """,
    regex.VERBOSE,
)


def words(text: str) -> list[str]:
    """Returns the words in lower case, with no punctuation or articles, much as SQuAD's evaluation does.

    Punctuation that is a part of a number stays. "A" is an article only before a word, so that it can be an answer.
    In a script without spaces, each letter with its marks is a word.
    """
    text = _WIDE_PUNCTUATION.sub(lambda found: found[0] if _is_minus(found[0]) else " ", text)
    # Full-width forms and ligatures become plain ones, but 2² mustn't become 22.
    text = regex.sub(r"\P{No}+", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = ascii_digits(text).casefold().replace("\N{MINUS SIGN}", "-").replace("\N{ZERO WIDTH SPACE}", " ")
    text = regex.sub(r"(?<=\d)\p{Pd}(?=\d)", "-", text)
    text = _UNSPACED_LETTER.sub(r" \g<0> ", text)
    text = _GROUPED.sub(lambda found: found[0].replace(",", ""), _ARTICLE.sub(" ", text))
    return _PUNCTUATION.sub(lambda found: (found["kept"] or "").replace("$", ""), text).split()


def _is_minus(char: str) -> bool:
    return unicodedata.normalize("NFKC", char) == "-"
