"""Reads the last whole quantity of a text, such as `-3 1/2`, `42{,}000` or `8e-4 m^2`, as an exact value.

Every repetition in the patterns is bounded or can't be entered twice, so the time is linear in the text's length.
"""

import re
from collections import deque
from dataclasses import dataclass
from fractions import Fraction

from truetune.evaluation.scoring.notation import last_box, plain
from truetune.evaluation.scoring.units import EAST_ASIAN_SCALES, SCALES, SHORT_SCALES, unit_named

NEAR = 80  # characters on each side of a quantity that show whether it stands alone
LONGEST = 1000  # characters of a quantity, and the largest exponent

_DECIMAL = r"""(?:
    (?: [1-9]\d{0,2} (?:,\d\d){0,9} (?:,\d{3}){1,99} (?!\d)     # 1,000,000 and 10,00,000
      | [1-9]\d{0,2} (?:[ '_]\d{3}){1,99} (?![\d/])             # 6 400 and 6'400
      | \d++
    ) (?: \.\d++ (?:(?<=\.\d{3})(?:[ ]\d{3}(?!\d)){1,99})? )?   # 0.5 and 0.000 001
  | (?<![\w.)]) \.\d++
)"""
_EXPONENT = r"(?: [-+]?\d++ (?!\.\d) | \{[ ]?[-+]?\d++[ ]?\} | \([-+]?\d++\) )"
_EAST_ASIAN = f"[{''.join(EAST_ASIAN_SCALES)}]"
_FUNCTION = r"(?:sqrt|log|ln|exp|sin|cos|tan|pi)"
_QUANTITY = re.compile(
    rf"""
    (?: (?P<minus> (?<![A-Za-z0-9)\]}}%°-])- | (?:(?<==)|(?<==[ ])|(?<=^\$))-[ ]
                 | (?ai:negative|minus)[ ] | 负 | 負 | マイナス | 零下 )
      | (?P<hundredths> 百分之 )
    )?
    (?: (?P<currency> [$€£¥₹] | (?<![A-Za-z])(?:USD|EUR|GBP|INR|Rs\.?) ) [ ]? (?P<late_minus>-)? )?
    (?: (?:(?P<whole>\d++)[ ]?)? \\frac [ ]?                    # \frac{{3}}{{4}}, \frac34 and 1\frac{{1}}{{2}}
        (?P<top> \d | \{{[ ]?-?{_DECIMAL}[ ]?\}} ) [ ]? (?P<bottom> \d | \{{[ ]?-?{_DECIMAL}[ ]?\}} )
      | (?P<mixed_whole>\d++) (?:[ ]and[ ]|[ ]) (?P<mixed_top>\d{{1,2}}) / (?P<mixed_bottom>\d++)
      | (?P<asian_bottom>\d++) 分[之の] (?P<asian_top>\d++)      # the denominator comes first
      | (?P<asian> (?:{_DECIMAL} {_EAST_ASIAN}{{1,2}} (?![米克瓦])     # 3万5000, but not 3千米 (km)
                   (?:[ ](?=\d{{1,4}}{_EAST_ASIAN}))? ){{1,6}} (?:\d++)? )
      | (?P<first>{_DECIMAL})
        (?: (?:[ ]?/[ ]?|[ ]out[ ]of[ ]) (?P<divisor>-?{_DECIMAL})
          | [eE] (?P<tens>[-+]?\d++)
          | [ ]?[*x][ ]?10[ ]?\^[ ]? (?P<written_tens>{_EXPONENT})
          | [ ]?\^[ ]? (?P<power>{_EXPONENT})
          | (?P<half> [ ]and[ ]a[ ]half )
        )?
    )
    (?P<scales> (?:[ ](?ai:{"|".join(SCALES)})s?\b){{1,3}} | (?(currency)(?:{"|".join(SHORT_SCALES)})\b) )?
    (?P<percent> [ ]?(?:%|(?ai:per[ ]?cent)\b) )?
    """,
    re.VERBOSE,
)
_UNIT = re.compile(rf"\$?[ -]? (?P<word> [A-Za-z]++ | [°¢€£¥₹] ) (?:[ ]?\^(?P<power>{_EXPONENT}))?", re.VERBOSE)
_LAST_WORD = re.compile(r"(?<![A-Za-z\\]) (?P<word>[A-Za-z]++) (?P<raised>[ ]?\^[{(]?)? \Z", re.VERBOSE)
_WORD = re.compile(r"(?<![A-Za-z\\])[A-Za-z]{2}|(?![\u0370-\u03ff])[^\W\x00-\x7f]")  # Greek letters are symbols
_TERM = r"(?: [\d)\]}%°\u0370-\u03ff] | (?<![A-Za-z'])[A-Za-z] | \\[A-Za-z]+ )"  # how an operand ends
# What stands before a number that is only a part of something, any opening brackets aside.
_PART_BEFORE = re.compile(
    rf"""
    (?: (?: [/^_÷±∓√∛≤≥≠<&] | (?<=[^\n])> | \\[A-Za-z]+ | \b{_FUNCTION} | \broot[ ]of )
      | {_TERM} [ $]{{0,2}} [-+*]                               # x + 1, and 3-4
      | \w [ ] [-+*] [ ]                                        # apples + 1
      | \d [ ] (?: x | times | plus | over | divided[ ]by )
    ) [ $(\[{{|+-]* \Z
    | \d [.,:] \Z | \d [ ] : [ ] \Z                             # 1.2.3, 3,5 and 3:30
    | [A-Za-z0-9}})\]] [(\[{{]+ \Z | [\d}}|] \Z                 # f(3), and a denominator
    | - [(\[{{]+ \Z                                             # -(3)
    """,
    re.VERBOSE,
)
# What stands after such a number, any closing brackets aside.
_PART_AFTER = re.compile(
    rf"""
    [ )\]}}]*
    (?: [\^_÷±∓√∛≤≥≠<>&‰] | \\[A-Za-z] | [π∞θ] | {_FUNCTION}\b
      | [-+*] [ ]? (?: [\\(√π] | [A-Za-z](?![A-Za-z']|[ ][a-z]{{2}}) )
      | / [ ]? (?: [\\(√π] | {_FUNCTION}\b | (?![smhgLl])[A-Za-z]\b )     # 3/x, but not 3/h
      | (?: squared | cubed | factorial | thirds? | fourths | fifths | tenths | halves ) \b
    )
    | \.?\\[A-Za-z] | [({{] (?![A-Za-z]{{2}}) [ -~] | (?![μΩ])[\u0370-\u03ff]
    """,
    re.VERBOSE,
)
_HEDGE = re.compile(r"\\boxed\{([^{}]+)\}[$, ]*(?:or|and|,)[$ ]*\\boxed\{([^{}]+)\}(?!.*\\boxed)", re.DOTALL)
_OPEN_LIST = re.compile(r"[(\[{] (?P<items>[^(\[{]*) [,;][ ]? \Z", re.VERBOSE)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    is_percentage: bool = False
    unit: str | None = None  # if it is a known one
    power: int | None = None  # the unit's, if one is written

    def equals(self, other: "Quantity") -> bool:
        """Returns whether the values are equal, and the units too where both have one. 50% equals 50 and 0.5."""
        if self.unit and other.unit and self.unit != other.unit:
            return False
        if self.power and other.power and self.power != other.power:
            return False
        return self.value == other.value or self._share == other._share

    @property
    def _share(self) -> Fraction:
        return self.value / 100 if self.is_percentage else self.value


def last_quantity(text: str) -> Quantity | None:
    """Returns the quantity in the text's last box, or else its last one.

    Returns None if there is no number, or if the last is only a part of something, as in `x + 1` or `(1, 2)`.
    """
    if (pair := _HEDGE.search(text[-2 * NEAR :])) and pair[1] != pair[2]:
        return None
    box = last_box(text)
    text = plain(text if box is None else box).strip()
    text = re.sub(r"\A- (?=[^A-Za-z\n]*\Z|\\frac)", "-", text)  # before words, it would be a list's bullet
    found = deque((each for each in _QUANTITY.finditer(text) if not _is_in_a_name(each)), maxlen=2)
    if not found or not _stands_alone(found[-1]) or (len(found) == 2 and _belong_together(*found)):
        return None
    return _quantity(found[-1])


def _before(found: re.Match[str]) -> str:
    return found.string[max(0, found.start() - NEAR) : found.start()]


def _after(found: re.Match[str]) -> str:
    return found.string[found.end() : found.end() + NEAR]


def _is_in_a_name(found: re.Match[str]) -> bool:
    """Returns whether the number is a unit's power, as in cm^2, or ends a word, as in CO2."""
    last = _LAST_WORD.search(_before(found))
    if not last or found["currency"] or re.fullmatch(_FUNCTION, last["word"]):
        return False
    is_name = bool(unit_named(last["word"])) or len(last["word"]) > 2
    return found[0].lstrip("-").isdigit() and (is_name or (not last["raised"] and last["word"].isupper()))


def _stands_alone(found: re.Match[str]) -> bool:
    before, after = _before(found), _after(found)
    if _PART_BEFORE.search(before) or _PART_AFTER.match(after) or _has_a_variable(after):
        return False
    if not found["currency"] and re.search(r"[A-Za-z]\Z", before):
        return False
    if after.startswith("!") and not _WORD.search(before):  # a factorial
        return False
    # An item of a tuple, an interval or a set
    if (items := _OPEN_LIST.search(before)) and not _WORD.search(items["items"]) and re.match(r" ?[)\]}]", after):
        return False
    if re.search(r"[(\[{] ?\Z", before) and re.match(r" ?[,;](?! ?[A-Za-z]{2})", after):
        return False
    # Alone in a text, x = 5 and 2 + 3 = 5 give a value, whereas 2x + y = 5 is an equation.
    side, equals, _ = found.string[: found.start()].strip("$ ").partition("=")
    if equals and "\n" not in found.string and not _WORD.search(side):
        side = re.sub(r"\\[A-Za-z]+|(?<=\d )x(?= \$?\d)", "", side)
        return not (re.search("[A-Za-z]", side) and re.search(r"[-+^]|\d[A-Za-z]", side))
    return True


def _has_a_variable(after: str) -> bool:
    """Returns whether what follows a number makes it a coefficient, as in 3x, 2 i and 4ab."""
    found = re.match(r"[A-Za-z]{1,2}(?![A-Za-z])| [b-z](?![A-Za-z'-]|\.[a-z]|/[a-z])", after)
    letters = found[0].strip() if found else ""
    if letters == "K" and after.startswith(letters):  # thousands or kelvins
        return True
    return bool(letters) and not unit_named(letters) and letters not in ("st", "nd", "rd", "th")


def _belong_together(earlier: re.Match[str], last: re.Match[str]) -> bool:
    """Returns whether two quantities are a list, a choice, a range or a sum, so that the last isn't the answer."""
    between = last.string[earlier.end() : last.start()]
    if "\n" in between:
        return False
    has_words = bool(_WORD.search(last.string, last.string.rfind("\n", 0, last.start()) + 1))
    if "=" in between:  # the last step of a calculation, unless it is as in x = 1, y = 2
        return "," in between and not has_words
    word = between.strip("$, ")
    if not word and not ("," in between and _WORD.search(_after(last))):  # but not "On day 2, 24 remain"
        return True
    if word in ("or", "and") or (word == "to" and not _before(earlier).endswith("from ")):
        one, other = _quantity(earlier), _quantity(last)
        return not (one and other and one.equals(other))
    if unit_named(word.removesuffix(" and")) and "," not in between:  # 2 hours 30 minutes
        return True
    return not has_words


def _quantity(found: re.Match[str]) -> Quantity | None:
    if len(found[0]) > LONGEST:
        return None
    try:
        value = _magnitude(found)
    except (ZeroDivisionError, OverflowError):
        return None
    for word in (found["scales"] or "").split():
        value *= SHORT_SCALES.get(word) or SCALES[word.casefold().removesuffix("s")]
    after = _after(found)
    written = _UNIT.match(after)
    unit = unit_named(written["word"]) if written else None
    if found["currency"] and not (found["currency"] == "$" and "$" in after):  # two of them enclose LaTeX
        unit = unit_named(found["currency"].rstrip("."))
    power = int(_decimal(written["power"])) if written and written["power"] else None
    is_negative = found["minus"] or found["late_minus"]
    return Quantity(-value if is_negative else value, bool(found["percent"] or found["hundredths"]), unit, power)


def _magnitude(found: re.Match[str]) -> Fraction:
    for form in ("", "mixed_", "asian_"):
        if top := found[form + "top"]:
            whole = found.groupdict().get(form + "whole") or "0"
            return _decimal(whole) + _decimal(top) / _decimal(found[form + "bottom"])
    if found["asian"]:
        return _east_asian(found["asian"])
    first = _decimal(found["first"])
    if found["divisor"]:
        return first / _decimal(found["divisor"])
    if tens := found["tens"] or found["written_tens"]:
        return first * Fraction(10) ** _exponent(tens)
    if found["power"]:
        return first ** _exponent(found["power"])
    return first + Fraction(1, 2) if found["half"] else first


def _east_asian(text: str) -> Fraction:
    """Returns the value of digits among scales, such as 1億2千万. A scale multiplies all smaller terms before it."""
    terms: list[Fraction] = []
    for piece in filter(None, re.split(f"({_EAST_ASIAN})", text)):
        if scale := EAST_ASIAN_SCALES.get(piece):
            total = terms.pop()
            while terms and terms[-1] < scale:
                total += terms.pop()
            terms.append(total * scale)
        else:
            terms.append(_decimal(piece))
    return sum(terms, Fraction())


def _decimal(text: str) -> Fraction:
    return Fraction(re.sub(r"[^-\d.]", "", text))


def _exponent(text: str) -> int:
    if abs(exponent := int(_decimal(text))) > LONGEST:
        raise OverflowError
    return exponent
