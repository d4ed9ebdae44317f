"""Finds the mathematical expression that a text gives as its answer, for math-verify to parse and compare."""

import functools
import logging
import re
from typing import Any

from truetune.evaluation.scoring.notation import ascii_digits, last_box
from truetune.evaluation.scoring.quantities import last_quantity

SECONDS = 5  # for parsing a text, and again for a comparison; an answer that needs more is wrong
TOLERANCE = 1e-5  # relative

_TEXT = re.compile(r"\\(?:text[a-z]{0,2}|mbox|mathrm|operatorname|begin|end) ?\{[^{}]{0,200}\}")
_PROSE = re.compile(
    r"""
    (?<![^\s*]) (?!(?:sin|cos|tan|cot|sec|csc|log|exp|mod|sqrt)\b)
    (?: [A-Za-z][A-Za-z']{2,}+ | [Ii][st] | [Ss]o | be | of | to ) (?=[.,:;!?*]{0,3}(?:\s|\Z))   # a word
    | (?![\u0370-\u03ff]) [^\W\d\x00-\x7f]                                # a letter that is neither ASCII nor Greek
    | \#{4} | </?[a-z]{3,20}>
    """,
    re.VERBOSE,
)
_ENCLOSED = re.compile(r"\$\$[^$]++\$\$|(?<!\\)\$[^$\n]++\$(?!\d)|\\\(.{1,500}?\\\)|\\\[.{1,2000}?\\\]", re.DOTALL)
_MATHEMATICAL = re.compile(r"[\d^=π√∞]|\\[A-Za-z]|\b[a-z] ?[-+] ?[a-z]\b")
_EQUATION = re.compile(r"(?:\d[a-z]\b|\b[a-z] ?[-+^])[^=<\n]{0,200}=")  # with a variable, as in 2x + y = 0
# Spellings that math-verify would misread, each with its LaTeX
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)[eE]([-+]?\d{1,4})(?![\d.])", r"\\times 10^{\1}"),
        (r"(?<=\d)\\,(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)(?![cmk]?[mglL]\b|st|nd|rd|th)([a-z]{1,2})(?=[}$.]*\Z)", r"(\1)"),  # 2ab has no unit
        (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
        ("\N{MINUS SIGN}", "-"),
        ("²", "^2"),
        ("³", "^3"),
    ]
]


def same_expression(answer: str, reference: str) -> bool:
    from math_verify import verify

    if (said := last_quantity(answer)) and (wanted := last_quantity(reference)):
        if said.equals(wanted):
            return True
        if said.value == wanted.value:  # in another unit, which math-verify would drop
            return False
    given, right = expression(answer), expression(reference)
    if given is None or right is None:
        return False
    return verify(right, given, timeout_seconds=SECONDS) and not _are_small_but_unequal(given, right)


@functools.lru_cache(maxsize=64)  # a reference is read for each of a prompt's answers
def expression(text: str) -> Any:
    """Returns the text's answer as a SymPy object, or None."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print each answer that runs out of time
    text = ascii_digits(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    settings = [LatexExtractionConfig(boxed_match_priority=0)]
    found = parse(_as_latex(text), settings, "no_fallback", "first_match", SECONDS)
    return found[0] if found else None


def _as_latex(text: str) -> str:
    """Returns the answer within LaTeX's delimiters. Without them, math-verify would take `2\\sqrt{3}` for 2."""
    if (box := last_box(text)) is not None:
        return text if box else ""
    enclosed = [found for found in _ENCLOSED.finditer(text) if len(_between_words(found[0])) == 1]
    if enclosed and not _MATHEMATICAL.search(text, enclosed[-1].end()):
        return text
    pieces = _between_words(text)
    if len(pieces) == 1:
        return _boxed(text)
    formula = next(filter(_MATHEMATICAL.search, reversed(pieces)), "")
    if not _EQUATION.search(formula.strip().rpartition("\n")[2]) and (quantity := last_quantity(text)):
        value, sign = quantity.value, r"\%" if quantity.is_percentage else ""
        if max(abs(value.numerator), value.denominator) > 10**1000:  # Python refuses to print a very long integer
            return ""
        return _boxed(f"{value}{sign}")
    return "" if last_quantity(formula) else _boxed(formula)  # such a number is a part, as in "17 or 18"


def _between_words(text: str) -> list[str]:
    """Cuts the text at its words, but for those within LaTeX's own commands."""
    masked = _TEXT.sub(lambda found: "_" * len(found[0]), text)
    edges = [0, *(edge for word in _PROSE.finditer(masked) for edge in word.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _boxed(formula: str) -> str:
    formula = " ".join(formula.split()).strip(" :,*\N{IDEOGRAPHIC FULL STOP}").removesuffix(".")
    return f"$\\boxed{{{formula}}}$" if formula else ""


def _are_small_but_unequal(given: Any, right: Any) -> bool:
    """math-verify rounds to 6 decimal places, which would make 0.0000001 equal to 0.0000002, and to 0."""
    from sympy import UnevaluatedExpr

    if not all(getattr(each, "is_number", False) and not each.has(UnevaluatedExpr) for each in (given, right)):
        return False  # a percentage is an UnevaluatedExpr
    one, other = given.evalf(30), right.evalf(30)
    try:
        return bool(abs(one - other) > TOLERANCE * abs(other))
    except TypeError:  # infinite, or with no numerical value
        return False
