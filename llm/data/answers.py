"""Finds the number that a text gives as its answer."""

import re
from fractions import Fraction

_NUMBER = (
    r"((?<![\w)])[-\u2212])?\$?"  # a hyphen after a word or a number is no sign
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:/\d++|(?:\.\d++)?+(?:e[-+]?\d\d?\b)?+)|(?<![\w.])\.\d++)"
)
_MARKED = rf"(?:####|\\boxed\{{)[ \t*]*{_NUMBER}(?![.):][ \t]+\S)"  # but not a numbered heading
_FROM_LATEX = {r"\{,\}|\\,(?=\d)": ",", r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2", r"\\\$": "$"}


def final_number(text: str, strict: bool = False) -> Fraction | None:
    """The last that follows `####` or `\\boxed{`, or else the last of all.

    If `strict`, it must be all that is there, so that `2\\pi` is not taken for 2.
    """
    for pattern, plain in _FROM_LATEX.items():
        text = re.sub(pattern, plain, text)
    marked, bare = _MARKED, _NUMBER
    if strict:
        marked, bare = marked + r"%?(?:\}|\s*$)", rf"^\s*{bare}%?\s*$"
    if not (found := re.findall(marked, text) or re.findall(bare, text)):
        return None
    sign, digits = found[-1]
    try:
        return Fraction(digits.replace(",", "")) * (-1 if sign else 1)
    except ZeroDivisionError, ValueError:  # or more digits than Python reads
        return None
