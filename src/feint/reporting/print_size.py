"""Parses `print_size`."""

import re

from feint.errors import InputError

INCHES_PER_UNIT = {"mm": 1 / 25.4, "cm": 1 / 2.54, "in": 1.0}
MIN_INCHES, MAX_INCHES = 0.1, 100.0


def parse_print_size(length: str) -> float:
    """Return a length such as "8cm" in inches."""
    match = re.fullmatch(r"(\d*[.,]?\d+)\s*(mm|cm|in)", str(length).strip().lower())
    inches = float(match[1].replace(",", ".")) * INCHES_PER_UNIT[match[2]] if match else 0
    if not MIN_INCHES <= inches <= MAX_INCHES:
        raise InputError(f"print_size must be like 8cm, 45mm or 3in, from 3mm to 250cm; got {length!r}.")
    return inches
