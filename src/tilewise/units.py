"""Read and write amounts of memory.

kB, MB and GB are powers of 1000, and KiB, MiB and GiB are powers of 1024. A bare K, M or G is the decimal unit, the
smaller reading and so the safe one for a ceiling. Text that could mean two amounts is refused, never guessed at.
"""

import math
import numbers
import re
from collections.abc import Callable
from fractions import Fraction

_DECIMAL_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_PREFIXES = (("kilo", "kibi"), ("mega", "mebi"), ("giga", "gibi"), ("tera", "tebi"), ("peta", "pebi"))
_EXAMPLES = 'Give a number of bytes, or text such as "512MB", "1.5 GiB" or "25%".'
_LIMIT_BYTES = 2**63

_AMOUNT = re.compile(r"([-+]?[\d.,][\d.,_ ]*(?:e[-+]?\d{1,3})?) ?([a-z%]*)", re.ASCII)
_GROUPED = re.compile(r"[-+]?\d{1,3}(?:(?:,\d{3}){2,}|(?:,\d{3})+(?=\.)|(?: \d{3})+)(?:\.\d*)?")
_MAYBE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def _unit_table() -> dict[str, int]:
    table = dict.fromkeys(("", "b", "byte", "bytes"), 1)
    for power, (decimal, binary) in enumerate(_PREFIXES, start=1):
        letter = decimal[0]
        table |= dict.fromkeys((letter, f"{letter}b", f"{decimal}byte", f"{decimal}bytes"), 1000**power)
        table |= dict.fromkeys((f"{letter}i", f"{letter}ib", f"{binary}byte", f"{binary}bytes"), 1024**power)
    return table


_UNIT_BYTES = _unit_table()


def parse_bytes(amount: object, whole_bytes: Callable[[], int] | None = None) -> int:
    """The positive number of bytes that `amount` stands for, rounded down.

    `whole_bytes` says what 100% is, and is called only for a percentage. The message of a `TypeError` or `ValueError`
    gives the cause alone, so that the caller can put the setting's name before it.

    >>> parse_bytes("512mb"), parse_bytes(" 1.5 GiB "), parse_bytes(2e9), parse_bytes("25%", lambda: 1000)
    (512000000, 1610612736, 2000000000, 250)
    """
    if isinstance(amount, str):
        exact = _parse_text(amount, whole_bytes)
    elif isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(f"expected an amount of memory, not {type(amount).__name__}. {_EXAMPLES}")
    elif isinstance(amount, numbers.Integral):
        exact = Fraction(int(amount))
    elif math.isfinite(amount):
        exact = Fraction(float(amount))
    else:
        raise ValueError(f"the amount must be finite. {_EXAMPLES}")

    if exact <= 0:
        raise ValueError(f"the amount must be positive. {_EXAMPLES}")
    if exact < 1:
        raise ValueError(f"the amount is less than one byte. {_EXAMPLES}")
    if exact >= _LIMIT_BYTES:
        raise ValueError("the amount is more than a 64-bit machine can address.")
    return int(exact)


def _parse_text(text: str, whole_bytes: Callable[[], int] | None) -> Fraction:
    # The Windows shell keeps the quotes of `set NAME="2GB"`, and pasted text brings no-break spaces.
    match = _AMOUNT.fullmatch(" ".join(text.strip().strip("\"'").lower().split()))
    if match is None:
        raise ValueError(f"not an amount of memory. {_EXAMPLES}")
    number, unit = _parse_number(match[1].strip()), match[2]
    if unit == "%":
        if whole_bytes is None:
            raise ValueError("a percentage has no meaning here.")
        if number > 100:
            raise ValueError("a percentage cannot be more than 100%.")
        return number * whole_bytes() / 100
    if unit not in _UNIT_BYTES:
        raise ValueError(f"unknown unit {unit!r}. The units are B, kB, MB, GB, TB, KiB, MiB, GiB, TiB and %.")
    return number * _UNIT_BYTES[unit]


def _parse_number(digits: str) -> Fraction:
    if _MAYBE_GROUPED.fullmatch(digits):
        as_thousands, as_fraction = digits.replace(",", ""), digits.replace(",", ".")
        raise ValueError(f"the comma in {digits} is ambiguous. Write {as_thousands} or {as_fraction}.")
    plain = re.sub("[, ]", "", digits) if _GROUPED.fullmatch(digits) else digits.replace(",", ".")
    try:
        # In floating point, "4.1MB" would round down to 4,099,999 bytes.
        return Fraction(plain)
    except ValueError:
        raise ValueError(f"{digits} is not a number. {_EXAMPLES}") from None


def format_bytes(count_bytes: float) -> str:
    """An amount for a reader: decimal units, rounded to nearest, with two or three significant digits.

    >>> format_bytes(512), format_bytes(64_000_000), format_bytes(3_200_000_000)
    ('512 B', '64 MB', '3.2 GB')
    """
    return " ".join(_scaled(round(count_bytes), lambda count, step: (count + step // 2) // step))


def format_budget(count_bytes: int) -> str:
    """An amount to give back as `memory=`: rounded up, so that it is never less than `count_bytes`.

    >>> format_budget(9_600_000_001)
    '9.7GB'
    """
    return "".join(_scaled(max(1, count_bytes), lambda count, step: -(-count // step)))


def _scaled(count_bytes: int, divide: Callable[[int, int], int]) -> tuple[str, str]:
    """The digits and the unit. The unit is chosen after rounding, so that 999,999 is not "1000 kB"."""
    for power, unit in enumerate(_DECIMAL_UNITS):
        if power > 0 and 0 < (tenths := divide(count_bytes, 1000**power // 10)) < 100:
            return f"{tenths // 10}.{tenths % 10}", unit
        if (whole := divide(count_bytes, 1000**power)) < 1000:
            break
    return str(whole), unit
