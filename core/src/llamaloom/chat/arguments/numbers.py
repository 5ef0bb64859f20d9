"""Lexemes for numbers, in JSON's plain and scientific spellings."""

import math
from decimal import Decimal

from ..lark import either

_DIGITS = "0123456789abcdef"
# A model that repeats a digit is stopped after 80, which are enough for a 256-bit integer.
_WHOLE, _FRACTION = "(0|[1-9][0-9]{0,79})", r"(\.[0-9]{1,80})?"
_MAX_EXPONENT, _MIN_EXPONENT = 308, -999
_REST, _EXPONENT = "[0-9.]*", "[eE][0-9+-]+"
_PLAIN, _SCIENTIFIC = f"{_WHOLE}{_FRACTION}", rf"([1-9]{_FRACTION}|0(\.0+)?){_EXPONENT}"


def digit_range(low: int, high: int, width: int, base: int = 10) -> str:
    """A regular expression for the numbers between two, each padded to `width` digits."""
    if not width:
        return ""
    unit = base ** (width - 1)
    (first, after), (last, until) = divmod(low, unit), divmod(high, unit)
    if first == last:
        return _digits(first, first) + digit_range(after, until, width - 1, base)
    parts = []
    if after:
        parts.append(digit_range(low, (first + 1) * unit - 1, width, base))
        first += 1
    if until < unit - 1:
        parts.append(digit_range(last * unit, high, width, base))
        last -= 1
    if first <= last:
        rest = f"{_digits(0, base - 1)}{{{width - 1}}}" if width > 1 else ""
        parts.append(_digits(first, last) + rest)
    return f"(?:{'|'.join(parts)})"


def exactly(value: float) -> str:
    sign, size = "-" if value < 0 else "" if value else "-?", _decimal(value)
    if not value:
        return rf"/-?0(\.0{{1,80}})?({_exponents(-99, 99)})?/"
    whole, _, fraction = format(size, "f").partition(".")
    digits, power = _significant(size), size.adjusted()
    scientific = _padded(digits[0], digits[1:]) + _exponents(power, power)
    return f"/{sign}({_padded(whole, fraction)}|{scientific})/"


def between(least: float, most: float, *, whole: bool) -> str | None:
    """None if there is no such number. With bounds, a mantissa has one digit before its point."""
    least, most = (-math.inf if least < -1e308 else least), (math.inf if most > 1e308 else most)
    if least > 1e308 or most < -1e308:
        return None
    if whole:
        least = least if least == -math.inf else math.ceil(least)
        most = most if most == math.inf else math.floor(most)
    if least > most:
        return None
    unsigned = "WHOLE_NUMBER" if whole else "NUMBER"
    if (least, most) == (-math.inf, math.inf):
        return f'"-"? {unsigned}'
    options = []
    for sign, low, high in ("", least, most), ('"-" ', -most, -least):
        if high >= 0:
            rules = [unsigned]
            if low > 0 or high < math.inf:
                rules.append(f"/{_PLAIN}|{_SCIENTIFIC}/")
            rules += [_above(_decimal(low), equal=True)] if low > 0 else []
            rules += [f"~{_above(_decimal(high), equal=False)}"] if high < math.inf else []
            options.append(f"{sign}({' & '.join(rules)})")
    return either(options)


def _above(bound: Decimal, *, equal: bool) -> str:
    """The unsigned numbers that are greater than a bound, or if so asked `equal` to it."""
    if not bound:
        return "/[0.]*[1-9].*/"
    digits, power = _significant(bound), bound.adjusted()
    # The same digits with the point anywhere, up to one that is greater.
    greater = "[0-9.]*" if equal else "[0.]*[1-9][0-9.]*"
    for digit in map(int, reversed(digits[:40])):
        larger = f"|[{digit + 1}-9]{_REST}" if digit < 9 else ""
        greater = rf"({digit}\.?{greater}{larger})"
    if power < 0:
        zeros = -power - 1
        larger = rf"|0\.0{{0,{zeros - 1}}}[1-9][0-9]*" if zeros else ""
        options = [rf"/[1-9]{_REST}|0\.0{{{zeros}}}{greater}{larger}/"]
    else:
        options = [
            rf"/[0-9]{{{power + 2},}}(\.[0-9]*)?/",
            rf"/[0-9]{{{power + 1}}}(\.[0-9]*)?/ & /{greater}/",
        ]
    options.append(f"/{greater}{_exponents(power, power)}/")
    if power < _MAX_EXPONENT:
        options.append(f"/[1-9]{_REST}{_exponents(power + 1, _MAX_EXPONENT)}/")
    return either(options)


def _exponents(low: int, high: int) -> str:
    options = []
    for sign, first, last in (r"\+?", max(low, 0), high), ("-", max(-high, 0), -low):
        for width in 1, 2, 3:
            if first <= (end := min(last, 10**width - 1)):
                options.append(sign + digit_range(first, end, width))
    return f"[eE]({'|'.join(options)})"


def _digits(first: int, last: int) -> str:
    if (first, last) == (0, 15):
        return "[0-9a-fA-F]"
    digits = _DIGITS[first : last + 1]
    return f"[{''.join(dict.fromkeys(digits + digits.upper()))}]"


def _decimal(value: float) -> Decimal:
    return Decimal(repr(abs(value)))


def _significant(size: Decimal) -> str:
    return "".join(map(str, size.as_tuple().digits)).strip("0")


def _padded(whole: str, fraction: str) -> str:
    fraction = fraction.rstrip("0")
    return rf"{whole}\.{fraction}0{{0,80}}" if fraction else rf"{whole}(\.0{{1,80}})?"


_MANTISSAS = "|".join(
    rf"[1-9]\.[0-9]{{{size}}}0{{0,80}}{_exponents(size, 99)}" for size in range(1, 18)
)
LEXEMES = {
    "NUMBER": f"/{_PLAIN}({_exponents(_MIN_EXPONENT, _MAX_EXPONENT)})?/",
    "WHOLE_NUMBER": rf"/{_WHOLE}(\.0{{1,80}})?({_exponents(0, 99)})?|{_MANTISSAS}/",
}
"""The unsigned numbers, by the names that `between` uses."""
