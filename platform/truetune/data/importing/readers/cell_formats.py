"""Writes a workbook's value as its number format shows it in English: 0.15 under 0% is 15%."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[+-]|y+|m+|d+|h+|s+|.', re.I | re.S)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.I)
_CURRENCY = re.compile(r"\[\$([^\]-]*)(-[^\]]*)?\]")
_FOREIGN = re.compile(r"\[\$-(?!(0?[0-9a-f]|[0-9a-f]{2})09\]|en|f[48]00|x-sys)", re.I)  # English's codes end in 09
_NUMBER = re.compile(r"(?P<whole>[0#?,]*?)(?P<scale>,*)(\.(?P<places>[0#?]*)(?P<more>,*))?(?P<power>e[+-][0#]+)?")
_PADDING = str.maketrans("", "", "#?")
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
_MONTHS = "January February March April May June July August September October November December".split()
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()


class UnknownFormat(Exception):
    """What a format shows can't be told for certain, as with a fraction, a condition or another language."""


def stored(value: float | Moment) -> str:
    """Returns a value with no regard to its format. Excel keeps 15 digits of a number."""
    return f"{value:.15g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def shown_number(value: float, format: str) -> str:
    if format in ("General", "@", ""):
        return stored(value)
    sections = [each for each in _sections(format) if "@" not in each] or [["general"]]
    at = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens, size = sections[at], Decimal(stored(abs(value)))
    digits = [n for n, token in enumerate(tokens) if token in ("0", "#", "?", ".", "general")]
    if not digits:
        return _literals(tokens).strip()
    start, end = digits[0], digits[-1] + 1
    while tokens[end : end + 1] == [","]:
        end += 1
    text = _digits(size.scaleb(2 * tokens.count("%")), tokens[start:end])
    sign = "-" if value < 0 and at == 0 and re.search("[1-9]", text) else ""
    return sign + (_literals(tokens[:start]) + text + _literals(tokens[end:])).strip()


def shown_text(value: str, format: str) -> str:
    """Returns a text with whatever its format puts around it."""
    tokens = next((each for each in _sections(format) if "@" in each), ["@"])
    at = tokens.index("@")
    return _literals(tokens[:at]).lstrip() + value + _literals(tokens[at + 1 :]).rstrip()


def shown_moment(value: Moment, format: str) -> str:
    """Returns a time, a duration or a part of a date as it is shown.

    A whole date is like 2024-03-01, since what Excel shows for one depends on the computer.
    """
    tokens = _sections(format)[0]
    units = {token.strip("[]")[:1] for token in tokens}
    if format == "General" or {"y", "m", "d"} <= units:
        return stored(value) if "h" in units or format == "General" else stored(value).partition(" ")[0]
    if isinstance(value, datetime.timedelta):
        moment, seconds = datetime.datetime.min + abs(value), value.total_seconds()
    elif isinstance(value, datetime.time):
        moment, seconds = datetime.datetime.combine(datetime.date.min, value), 0
    else:
        moment, seconds = datetime.datetime.fromisoformat(value.isoformat()), 0
    has_names = any(token.startswith(("mmm", "ddd", "am/")) for token in tokens)
    if seconds < 0 or (moment.year < 1900 and units & {"y", "d"}) or (has_names and _FOREIGN.search(format)):
        raise UnknownFormat
    if moment.microsecond >= 500_000:
        moment, seconds = moment + datetime.timedelta(seconds=1), seconds + 1
    hour = (moment.hour % 12 or 12) if "am/pm" in tokens else moment.hour
    month, day = _MONTHS[moment.month - 1], _DAYS[moment.weekday()]
    names = {"mmm": month[:3], "mmmm": month, "ddd": day[:3], "dddd": day, "am/pm": "AM" if moment.hour < 12 else "PM"}
    names |= {"yy": f"{moment.year % 100:02}", "yyyy": str(moment.year)}
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    elapsed = {"h": int(seconds // 3600), "m": int(seconds // 60), "s": int(seconds)}
    parts = []
    for n, token in enumerate(tokens):
        if token in names:
            parts.append(names[token])
        elif re.fullmatch(r"\[(hh?|mm?|ss?)\]", token):
            parts.append(str(elapsed[token[1]]).zfill(len(token) - 2))
        elif re.fullmatch("dd?|mm?|hh?|ss?", token):
            parts.append(str(moment.minute if _is_minutes(tokens, n) else numbers[token[0]]).zfill(len(token)))
        else:
            parts.append(token if token in (".", ",", "/") else _literals([token]))
    return "".join(parts).strip()


def _is_minutes(tokens: list[str], at: int) -> bool:
    """Returns whether a token is an m that follows hours or comes before seconds. Any other m is the month."""
    before, after = (
        [token.strip("[")[0] for token in side if re.fullmatch(r"\[?[ymdhs]+\]?", token)]
        for side in (tokens[:at], tokens[at + 1 :])
    )
    return tokens[at][0] == "m" and (before[-1:] == ["h"] or after[:1] == ["s"])


@lru_cache(maxsize=1024)
def _sections(format: str) -> list[list[str]]:
    """Returns the tokens of a format's sections, which are for positive numbers, negative ones, zero and text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(format):
        if token == ";":
            sections.append([])
        elif re.match(r"\[[<>=]", token):  # a condition chooses among the sections, so no section is certain
            return [[token]]
        elif not _COLOUR.fullmatch(token):
            sections[-1].append(token if token.startswith(('"', "\\", "[$")) or not token.isascii() else token.lower())
    return sections


def _literals(tokens: list[str]) -> str:
    """Returns the text that stands beside a value, without the padding that only aligns it."""
    parts = []
    for token in tokens:
        if currency := _CURRENCY.fullmatch(token):
            parts.append(currency[1])
        elif token[0] in '"\\':
            parts.append(token[1:-1] if token[0] == '"' else token[1:])
        elif token in "$-+():!^&'~{}<>= %" or not token.isascii():
            parts.append("" if token[0] in "_*" else token)
        elif token[0] not in "_*":
            raise UnknownFormat
    return "".join(parts)


def _digits(size: Decimal, tokens: list[str]) -> str:
    """Returns a number that isn't negative under the digits of a format, such as #,##0.00."""
    if tokens == ["general"]:
        return stored(float(size))
    if not (match := _NUMBER.fullmatch("".join(tokens))):
        return _masked(size, tokens)
    whole, places, power = match["whole"], match["places"] or "", ""
    size = size.scaleb(-3 * len(match["scale"] + (match["more"] or "")))
    step = Decimal(1).scaleb(-len(places))
    if match["power"]:
        if whole != "0":
            raise UnknownFormat
        exponent = Context(len(places) + 1, ROUND_HALF_UP).plus(size).adjusted() if size else 0
        sign = "-" if exponent < 0 else match["power"][1].strip("-")
        size, power = size.scaleb(-exponent), f"E{sign}{abs(exponent):0{len(match['power']) - 2}}"
    left, _, right = f"{_EXACT.quantize(size, step):f}".partition(".")
    left = left.lstrip("0").zfill(whole.count("0"))
    if "," in whole:
        left = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", left)
    point = "" if match["places"] is None else "."
    return left + point + right.rstrip("0").ljust(len(places.translate(_PADDING)), "0") + power


def _masked(size: Decimal, tokens: list[str]) -> str:
    """Returns a whole number under a format with text between its digits, such as 000-0000."""
    left, parts = f"{_EXACT.quantize(size, Decimal(1)):f}".lstrip("0"), []
    for token in reversed(tokens):
        if token in ("0", "#", "?"):
            parts.append(left[-1:] or token.translate(_PADDING))
            left = left[:-1]
        else:
            parts.append(_literals([token]))
    return left + "".join(reversed(parts))
