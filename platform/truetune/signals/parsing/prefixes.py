"""Parses what comes before a log line's message: a worker, a time, a level and a logger."""

import re
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from truetune.signals.parsing.bars import NESTED

_COLOUR = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\))")
_LEVEL = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_NAME = r"[A-Za-z_][\w.]{0,80}(?::[\w<>]{1,60}){0,2}"
_SOURCE = r"[^\s\]]{1,300}:\d{1,6}\]\ ?"  # glog's file and line
PREFIX = re.compile(
    rf"""(?:\((?P<actor>(?:[\w:]{{1,60}}\ )??[\w.]{{0,60}}\ ?pid=\d{{1,10}})(?:,\ ip=[\w.:]{{1,45}})?\)\ ?)?
    (?:\[(?P<rank>(?:rank|default)\d{{1,6}})\]:\ ?){{0,2}}
    (?:\[?(?P<glog>[IWEF])(?:(?P<day>\d{{3,8}})\ (?P<clock>\d\d:\d\d:\d\d)(?P<micros>\.\d{{1,9}})?(?:\ +\d+)?)?
        \ {_SOURCE})?
    (?:(?:\[\w{{1,12}}\]\ )?\[?
        (?P<time>(?:(?:\d{{4}}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{{4}})[T\ :])?\d\d:\d\d:\d\d)(?P<fraction>[.,]\d{{1,9}})?
        (?P<zone>Z|\ ?[+-]\d\d:?\d\d)?\]?(?:\s{{0,4}}[|:-])?\s{{0,4}})?
    (?:(?P<letter>[IWEF])\ {_SOURCE})?
    (?:(?:(?P<logger>{_NAME})\ -\ )?\[?(?P<level>{_LEVEL})\b\]?\s{{0,8}}
        (?:\|\s{{0,4}}(?P<piped>{_NAME})\s{{0,20}}(?:\||-\ )|-\ (?P<dashed>{_NAME})\ -\x20
            |:(?P<coloned>[A-Za-z_][\w.]{{0,80}}):(?![\ \d.-])|\[(?P<boxed>{_NAME})\]|[|:-])?)?""",
    re.VERBOSE | re.ASCII,
)
STARTS = frozenset("([0123456789DIWECF")  # the characters that a prefix can start with
_TIME_NAMES = (
    *"timestamp _timestamp @timestamp ts asctime datetime date wall_time walltime time t".split(),
    "wall time",
)
TIME_KEYS = tuple(
    dict.fromkeys(case(name) for name in _TIME_NAMES for case in (str, str.capitalize, str.title, str.upper))
)


def plain(text: str) -> str:
    """Strips terminal escape codes, and puts each redraw of a progress bar on its own line."""
    if "\x1b" in text:
        text = _COLOUR.sub("", text.replace("]\x1b[A", f"]{NESTED}\r"))
    return text.replace("\r", "\n").replace("\b", "\n").replace("\u00a0", " ")


def seconds_of(found: re.Match[str], now: float) -> float:
    """Returns the time in a PREFIX match as Unix seconds, or `now` if it isn't a valid time."""
    moment = _parse_time(found["time"], found["zone"], int(now // 3600) if len(found["time"]) == 8 else 0)
    if moment is None:
        return now
    return moment + float("." + found["fraction"][1:]) if found["fraction"] else moment


def glog_seconds(found: re.Match[str], now: float) -> float:
    """Returns the time in a PREFIX match of glog's form. With no year, it is the last such day up to `now`."""
    day, this_year = found["day"].zfill(4), datetime.fromtimestamp(now).year
    for year in (day[:-4] or this_year, day[:-4] or this_year - 1):
        moment = _parse_time(f"{year}-{day[-4:-2]}-{day[-2:]} {found['clock']}", None, 0)
        if moment is not None and (day[:-4] or moment < now + 86400):
            return moment + float(found["micros"] or 0)
    return now


def given_seconds(value: Any) -> float | None:
    """Returns Unix seconds for an ISO date or a numeric timestamp, and None for anything else."""
    if isinstance(value, str):
        try:
            return datetime.fromisoformat(value.replace("/", "-").replace(" UTC", "Z")).timestamp()
        except (ValueError, OverflowError, OSError):
            return None
    if type(value) in (int, float) and abs(value) < 1e20:
        while value > 1e11:  # milliseconds, or finer
            value /= 1000
        return value
    return None


@lru_cache(maxsize=64)
def _parse_time(text: str, zone: str | None, hour: int) -> float | None:
    """Returns Unix seconds. No zone means local time; no date means the last such time before the end of `hour`."""
    day, clock = text[:-9].replace("/", "-"), text[-8:]
    if day[2:3] == "-":
        day = f"{day[6:]}-{day[:5]}"
    try:
        end = datetime.fromtimestamp((hour + 1) * 3600)
        moment = datetime.fromisoformat(f"{day or end.date()}T{clock}{(zone or '').strip()}")
        return (moment - timedelta(days=not day and moment.timestamp() > end.timestamp())).timestamp()
    except (ValueError, OverflowError, OSError):
        return None
