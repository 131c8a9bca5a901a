"""Amounts of memory are read as people type them, and written so that they can be typed back."""

import random

import numpy as np
import pytest

from tilewise.units import format_budget, format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("amount", "expected_bytes"),
    [
        ("512MB", 512 * 10**6),
        ("512mb", 512 * 10**6),
        (" 1.5 GiB ", 3 * 2**29),
        ("2G", 2 * 10**9),
        ("2Gi", 2 * 2**30),
        ("64 KiB\r\n", 65536),
        ("4.1MB", 4_100_000),
        (".5GB", 500 * 10**6),
        ("1,5 GB", 1500 * 10**6),
        ("0,125 GB", 125 * 10**6),
        ("1,024.5 kB", 1_024_500),
        ("64,000,000", 64 * 10**6),
        ("64 000 000 bytes", 64 * 10**6),
        ("64_000_000", 64 * 10**6),
        ("64\N{NO-BREAK SPACE}MB", 64 * 10**6),
        ('"2GB"', 2 * 10**9),
        ("2 gigabytes", 2 * 10**9),
        ("2e9", 2 * 10**9),
        ("1TB", 10**12),
        ("25%", 250),
        ("12.5 %", 125),
        (2e9, 2 * 10**9),
        (1000.9, 1000),
        (2**60 + 1, 2**60 + 1),
        (np.int32(4096), 4096),
        (np.float32(4096), 4096),
    ],
)
def test_amounts_are_understood_as_people_type_them(amount, expected_bytes):
    parsed = parse_bytes(amount, lambda: 1000)
    assert parsed == expected_bytes
    assert type(parsed) is int


@pytest.mark.parametrize(
    ("amount", "error", "cause"),
    [
        (-1, ValueError, "positive"),
        (0, ValueError, "positive"),
        ("-2GB", ValueError, "positive"),
        (0.5, ValueError, "less than one byte"),
        (float("nan"), ValueError, "finite"),
        (float("inf"), ValueError, "finite"),
        ("1e999", ValueError, "64-bit"),
        ("lots", ValueError, "not an amount"),
        ("", ValueError, "not an amount"),
        ("GB", ValueError, "not an amount"),
        ("5 GX", ValueError, "unknown unit 'gx'"),
        ("1.2.3MB", ValueError, "not a number"),
        ("1 5 GB", ValueError, "not a number"),
        ("1,500 MB", ValueError, "ambiguous. Write 1500 or 1.500"),
        ("150%", ValueError, "more than 100%"),
        (True, TypeError, "not bool"),
        (np.True_, TypeError, "not bool"),
        ([64], TypeError, "not list"),
    ],
)
def test_a_bad_amount_is_refused_with_its_cause(amount, error, cause):
    with pytest.raises(error, match=cause):
        parse_bytes(amount, lambda: 1000)


def test_a_percentage_needs_a_whole():
    with pytest.raises(ValueError, match="percentage"):
        parse_bytes("25%")


@pytest.mark.parametrize(
    ("count_bytes", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.0 kB"),
        (9_960, "10 kB"),
        (999_999, "1.0 MB"),
        (64_400_000, "64 MB"),
        (3_249_000_000, "3.2 GB"),
        (160 * 10**9, "160 GB"),
        (5 * 10**18, "5000 PB"),
    ],
)
def test_amounts_are_written_in_decimal_units(count_bytes, text):
    assert format_bytes(count_bytes) == text


def test_a_written_budget_is_enough_and_at_most_a_tenth_more():
    rng = random.Random(0)
    edges = [10**power + step for power in range(1, 18) for step in (-1, 0, 1)]
    for count_bytes in [1, *edges, *(int(10 ** rng.uniform(0, 17)) for _ in range(2000))]:
        assert 10 * count_bytes <= 10 * parse_bytes(format_budget(count_bytes)) <= 11 * count_bytes
