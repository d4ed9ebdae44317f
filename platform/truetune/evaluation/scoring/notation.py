"""Rewrites the many spellings of numbers, in LaTeX, Markdown and Unicode, as one plain spelling."""

import functools
import re
import unicodedata

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z]|\{ *\}) *")  # an empty one only names the form
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+")
_CHARACTERS = {
    "\N{MINUS SIGN}": "-",
    "\N{HYPHEN}": "-",
    "\N{FIGURE DASH}": "-",
    "\N{EN DASH}": "-",
    "\N{FRACTION SLASH}": "/",
    "\N{DIVISION SLASH}": "/",
    "\N{MULTIPLICATION SIGN}": "*",
    "\N{MIDDLE DOT}": "*",
    "\N{DOT OPERATOR}": "*",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{ARABIC DECIMAL SEPARATOR}": ".",
    "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    "\N{ARABIC PERCENT SIGN}": "%",
}
# Each pattern with its replacement, in the order in which they apply.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{1,200}>>", ""),  # GSM8K's notes for a calculator
        (r"</?[A-Za-z|][\w|]{0,30}>|[-=]>", "\n"),  # tags and arrows
        (r"\\\\(?![A-Za-z])", " & "),  # a new row of a matrix
        (r"\{([,.])\}", r"\1"),
        (r"\\! ?|\\(?:left|right|displaystyle)(?![A-Za-z])", ""),
        (r"\\[,;: ()\[\]]|\\q?quad|[~\t`]", " "),
        (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]{0,3}\}|\\(?:Rightarrow|implies|therefore)", "\n"),
        (r"& ?=|\\approx|≈", "="),
        (r"\^ ?\{? ?\\circ ?\}?|\\degree", "°"),
        (r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm|it)|mbox) ?\{((?:[^{}]|\{[^{}]{0,20}\}){0,200})\}", r" \1"),
        (r"\\([$%{}])", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\*\*|__", ""),  # bold
        (r"\\times|\\cdot(?!s)", "*"),
        (r" {2,}", " "),
    ]
]


def plain(text: str) -> str:
    """Returns the text with ASCII digits and signs, `^` for powers, `*` for products, and none of LaTeX's layout."""
    text = _SUPERSCRIPTS.sub(lambda found: "^{" + unicodedata.normalize("NFKC", found[0]) + "}", text)
    text = "".join(map(_plain_character, text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def ascii_digits(text: str) -> str:
    """Returns the text with every script's digits as 0 to 9."""
    return re.sub(r"(?![0-9])\d", lambda found: str(int(found[0])), text)


def last_box(text: str) -> str | None:
    """Returns what the last `\\boxed{...}` holds, which is nothing if it isn't closed; or None without a box."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    rest, depth = text[boxes[-1].end() :], 0
    if not rest.startswith("{"):
        return re.split(r"[$\n]", rest, maxsplit=1)[0]
    for brace in re.finditer(r"(?<!\\)[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[1 : brace.start()]
    return ""


@functools.lru_cache(maxsize=4096)
def _plain_character(char: str) -> str:
    if unicodedata.category(char) == "Cf":  # invisible, such as a mark of direction
        return ""
    kind = unicodedata.decomposition(char).partition(" ")[0]
    before = {"<fraction>": " ", "<sub>": "_"}.get(kind, "")  # so that 2½ isn't 21/2
    return before + "".join(_CHARACTERS.get(each, each) for each in ascii_digits(unicodedata.normalize("NFKC", char)))
