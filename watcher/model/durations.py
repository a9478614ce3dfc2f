"""Lengths of time, as people write them."""

import math
import re
from datetime import timedelta

Duration = float | timedelta
"""A length of time: seconds, or a `timedelta`."""

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_PART = r"(\d+(?:\.\d+)?)(ms|s|m|h|d)"
# A century. Waits much longer than this overflow the operating system's timeouts.
_LONGEST = 3.2e9


def seconds(value: object) -> float:
    """Return the seconds in a number, a timedelta or text such as "1m30s". Raise ValueError otherwise."""
    number = math.nan
    if isinstance(value, timedelta):
        number = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    elif isinstance(value, str):
        if re.fullmatch(f"(?:{_PART})+", value):
            number = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, value))
        elif re.fullmatch(r"\d*\.?\d+", value):
            number = float(value)
    if not 0 <= number <= _LONGEST:
        raise ValueError("a duration: seconds, a timedelta, or text such as 500ms, 30s, 5m or 1h")
    return float(number)
