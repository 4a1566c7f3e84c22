"""A job's deadline, as people type it."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta
from datetime import time as time_of_day

from blockq.protocol.errors import SetupError, shown

Deadline = str | datetime | timedelta

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_UNIT = "d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
_SPAN = rf"(\d{{1,9}}(?:\.\d{{1,9}})?) ?({_UNIT}) ?"
_CLOCK = re.compile(r"(today |tomorrow )?(\d\d?)(?::(\d\d)(?::(\d\d))?|(?= ?[ap]m)) ?([ap]m)?")
_LONGEST = 100 * 365 * 86_400
_EXAMPLES = "a time (07:00), a date (2031-05-01, 2031-05-01T07:00) or a duration (90m, 2h30m)"


def parse_deadline(given: Deadline, now: float | None = None) -> float:
    """In seconds since 1970. A time with no zone is local, and a date alone means its end."""
    now, moment = time.time() if now is None else now, None
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(given, timedelta):
            moment = now + given.total_seconds()
        elif isinstance(given, datetime):
            moment = given.timestamp()
        elif isinstance(given, str):
            moment = _from_text(" ".join(given.lower().split()), now)
    text = shown(str(given))
    if moment is None or moment > now + _LONGEST:
        raise SetupError(f"the deadline must be {_EXAMPLES}, not {text}")
    if moment <= now:
        raise SetupError(f"the deadline {text} has passed")
    return moment


def _from_text(text: str, now: float) -> float:
    if re.fullmatch(rf"(?:in |\+)?(?:{_SPAN})+", text):
        return now + sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_SPAN, text))
    if clock := _CLOCK.fullmatch(text):
        return _next_time(clock, now)
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), time_of_day(23, 59, 59)).timestamp()
    return datetime.fromisoformat(text.upper()).timestamp()


def _next_time(clock: re.Match[str], now: float) -> float:
    day, *numbers, half = clock.groups()
    hour, minute, second = (int(number or 0) for number in numbers)
    if half and 1 <= hour <= 12:
        hour = hour % 12 + 12 * (half == "pm")
    elif half:
        raise ValueError(hour)
    # Days are added on the calendar, since one on which the clocks change has not 24 hours.
    today = datetime.combine(date.fromtimestamp(now), time_of_day(hour, minute, second))
    is_tomorrow = day == "tomorrow " if day else today.timestamp() <= now
    return (today + timedelta(days=is_tomorrow)).timestamp()
