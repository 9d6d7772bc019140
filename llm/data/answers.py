"""Finds the number that a text gives as its answer."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"((?<![\w)])[-\u2212])?\$?"  # a hyphen after a word or a number is no sign
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)"
)
_MARK = re.compile(r"####|\\boxed\{")


def final_number(text: str) -> Fraction | None:
    """The first after the last `####` or `\\boxed{`. Without such a mark, the last one."""
    *before, after = _MARK.split(text)
    if not (found := _NUMBER.findall(after)):
        return None
    sign, digits = found[0 if before else -1]
    try:
        return Fraction(digits.replace(",", "")) * (-1 if sign else 1)
    except (ZeroDivisionError, ValueError):  # or more digits than Python reads
        return None
