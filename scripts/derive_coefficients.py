"""Derive the polynomials, split constants and tables of the inlined math, and write them as a module.

usage: python scripts/derive_coefficients.py [--check]

Each polynomial minimises the largest relative error of the function that it serves. All arithmetic is mpmath's, so
every machine writes the same file. `--check` writes nothing, and fails if the file differs.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpmath import mp, mpf

MODULE = Path(__file__).resolve().parents[1] / "src/tilewise/loops/vector_math/coefficients.py"
PRECISION_BITS = {"float32": 24, "float64": 53}
GRID_POINTS = 200
STEPS = {"float32": 32, "float64": 16}
"""How many numbers fill two vectors of 512 bits."""

Real = Callable[[mpf], mpf]


@dataclass(frozen=True)
class Fit:
    """The problem `function(x) = fixed(x) + x**power * P(x**step)` on an interval."""

    name: str
    formula: str
    function: Real
    fixed: Real
    power: int
    step: int
    interval: tuple[mpf, mpf]
    lengths: tuple[int, int]
    """How many coefficients P has in float32 and in float64, or 0 where it is not used."""
    unit: Real | None = None
    """What the error is relative to, if not the function."""


def fits() -> list[Fit]:
    # The margins allow for the error of the quotient from which a range reduction takes its integer.
    half, half_ln2, half_pi = mpf("0.5"), mp.ln2 / 2 * mpf("1.0001"), mp.pi / 2
    exp_range, log_range = (-half_ln2, half_ln2), (mp.sqrt(half) - 1, mp.sqrt(2) - 1)
    near = -mpf(1) / STEPS["float32"], mpf(1) / STEPS["float32"]

    def one(x: mpf) -> mpf:
        return mpf(1)

    def same(x: mpf) -> mpf:
        return x

    def exp2(x: mpf) -> mpf:
        return 2**x

    def two_thirds(function: Real) -> tuple[Real, Real]:
        return lambda x: function(x) * 2 / 3, lambda x: mpf(2) / 3

    def log_ratio(s: mpf) -> mpf:
        return 2 * mp.atanh(s)

    def twice(x: mpf) -> mpf:
        return 2 * x

    def lowered_sin(x: mpf) -> mpf:
        """Low enough at the peak that fused float32 arithmetic never passes 1, and high enough that it gets there."""
        return mp.sin(x) - mpf("1.25e-8") * (x / half_pi) ** 9

    def none(x: mpf) -> mpf:
        return mpf(0)

    def cubic_log(s: mpf) -> mpf:
        return 2 * s + 2 * s**3 / 3

    def erfc_root(name: str, end: int, floor: str, lengths: tuple[int, int]) -> Fit:
        """An error in the root counts by the slope of its fourth power. Where that vanishes it counts by a floor."""

        def root(t: mpf) -> mpf:
            return mp.root(mp.erfc(1 + t), 4)

        def unit(t: mpf) -> mpf:
            return 1 / (4 * (root(t) + mpf(floor)) ** 3)

        return Fit(name, "erfc(1 + t)^(1/4) = P(t)", root, none, 0, 1, (0, end - 1), lengths, unit)

    def erfc(name: str, end: str, k: int, lengths: tuple[int, int]) -> Fit:
        def scaled(q: mpf) -> mpf:
            x = k * (1 + q) / (1 - q)
            return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)

        formula = f"(1 + 2x) exp(x^2) erfc(x) = 1 + P(q), where q = (x - {k}) / (x + {k}),"
        return Fit(name, formula, scaled, one, 0, 1, (-1, (mpf(end) - k) / (mpf(end) + k)), lengths)

    def between_steps(name: str, formula: str, function: Real, octave: mpf, lengths: tuple[int, int]) -> Fit:
        end = octave / (2 * STEPS["float32" if lengths[0] else "float64"]) * mpf("1.001")
        return Fit(name, f"{formula} = 1 + r P(r)", function, one, 1, 1, (-end, end), lengths)

    def leading_log2(r: mpf) -> mpf:
        return rounded(1 / mp.ln2, 24) * r

    def log2_1p(r: mpf) -> mpf:
        return mp.log1p(r) / mp.ln2

    ratio = "log((1 + s) / (1 - s)) = 2s + s^3 P(s^2)"
    sine = "sin(r) = r + r^3 P(r^2)"
    return [
        Fit("EXP", "exp(r) = 1 + r P(r)", mp.exp, one, 1, 1, exp_range, (5, 11)),
        Fit("EXP_THIRDS", "2/3 exp(r) = 2/3 + r P(r)", *two_thirds(mp.exp), 1, 1, exp_range, (5, 0)),
        Fit("EXP2", "2^r = 1 + r P(r)", exp2, one, 1, 1, (-half, half), (5, 11)),
        Fit("EXP2_THIRDS", "2/3 2^r = 2/3 + r P(r)", *two_thirds(exp2), 1, 1, (-half, half), (5, 0)),
        Fit("EXPM1", "expm1(r) = r + r^2 P(r)", mp.expm1, same, 2, 1, exp_range, (5, 10)),
        Fit("TANH", "tanh(x) = x + x^3 P(x^2)", mp.tanh, same, 3, 2, (0, mpf("0.625")), (0, 11)),
        Fit("LOG", "log(1 + f) = f + f^2 P(f)", mp.log1p, same, 2, 1, log_range, (8, 0)),
        Fit("LOG_RATIO", ratio, log_ratio, twice, 3, 2, (0, 3 - mp.sqrt(8)), (0, 7)),
        Fit("LOG1P_RATIO", ratio, log_ratio, twice, 3, 2, (0, mpf("0.2")), (0, 7)),
        Fit("POW_LOG_RATIO", ratio, log_ratio, twice, 3, 2, (0, 3 - mp.sqrt(8)), (0, 4)),
        Fit("POW_EXP2", "2^r = 1 + r P(r)", exp2, one, 1, 1, (-half, half), (6, 6)),
        Fit(
            "POW_LOG2_RATIO",
            "log2((1 + s) / (1 - s)) = 2s float32(log2(e)) + s P(s^2)",
            lambda s: log_ratio(s) / mp.ln2,
            lambda s: 2 * leading_log2(s),
            1,
            2,
            (0, 3 - mp.sqrt(8)),
            (5, 0),
        ),
        between_steps("EXP_STEP_SINGLE", "exp(r)", mp.exp, mp.ln2, (2, 0)),
        between_steps("EXP_STEP", "exp(r)", mp.exp, mp.ln2, (0, 6)),
        between_steps("EXP2_STEP_SINGLE", "2^r", exp2, mpf(1), (2, 0)),
        between_steps("EXP2_STEP", "2^r", exp2, mpf(1), (0, 6)),
        between_steps("POW_EXP2_STEP", "2^r", exp2, mpf(1), (3, 0)),
        Fit("POW_LOG2_STEP", "log2(1 + r) = r float32(log2(e)) + r P(r)", log2_1p, leading_log2, 1, 1, near, (5, 0)),
        Fit("SIN_LOWERED", sine, lowered_sin, same, 3, 2, (0, half_pi + mpf("0.011")), (4, 0)),
        Fit("SIN", sine, mp.sin, same, 3, 2, (0, half_pi + mpf("0.011")), (4, 8)),
        Fit("SIN_QUARTER", sine, mp.sin, same, 3, 2, (0, half_pi / 2 * mpf("1.0001")), (0, 6)),
        Fit("COS_QUARTER", "cos(r) = 1 + r^2 P(r^2)", mp.cos, one, 2, 2, (0, half_pi / 2 * mpf("1.0001")), (0, 7)),
        Fit("TAN", "tan(r) = r + r^3 P(r^2)", mp.tan, same, 3, 2, (0, half_pi / 2 + mpf("0.011")), (6, 0)),
        Fit("ATAN", "atan(t) = t + t^3 P(t^2)", mp.atan, same, 3, 2, (0, half), (4, 12)),
        Fit("ASIN", "asin(s) = s + s^3 P(s^2)", mp.asin, same, 3, 2, (0, half), (5, 12)),
        Fit(
            "LONG_LOG",
            "log((1 + s) / (1 - s)) = 2s + 2/3 s^3 + s^5 P(s^2)",
            log_ratio,
            cubic_log,
            5,
            2,
            (0, 3 - mp.sqrt(8)),
            (0, 7),
        ),
        Fit("CBRT", "cbrt(1 + m) = P(m)", lambda m: mp.cbrt(1 + m), none, 0, 1, log_range, (4, 10)),
        Fit("ERF", "erf(x) = x + x P(x^2)", mp.erf, same, 1, 2, (0, 1), (6, 12)),
        erfc_root("ERFC_ROOT_SINGLE", 4, "1e-2", (9, 0)),
        erfc_root("ERFC_ROOT", 6, "1e-4", (0, 22)),
        erfc("ERFC_SINGLE", "10.2", 2, (10, 0)),
        erfc("ERFC", "27.3", 4, (0, 23)),
    ]


def splits() -> list[tuple[str, str, mpf, dict[str, Sequence[int]]]]:
    """Constants as sums. Each number says how many bits of the constant have been given out after that part."""
    for_exponents, for_halves = {"float32": (15, 39), "float64": (42, 95)}, {"float64": (26, 79)}
    return [
        ("LN2", "log(2). An exponent times the first part is exact.", mp.ln2, for_exponents),
        ("LOG10_2", "log10(2), likewise.", mp.log10(2), for_exponents),
        ("LOG2_E", "log2(e). Half a significand times the first part is exact.", 1 / mp.ln2, for_halves),
        ("LOG10_E", "log10(e), likewise.", 1 / mp.ln10, for_halves),
        ("TWO_THIRDS", "2/3.", mpf(2) / 3, {"float64": (53, 106)}),
        ("PI", "pi, for fused multiply-adds.", +mp.pi, {"float32": (24, 48, 72), "float64": (53, 106, 159)}),
        (
            "PI_UNFUSED",
            "pi. An integer of 12 bits (20 in float64) times any part but the last is exact.",
            +mp.pi,
            {"float32": (12, 24, 36, 48, 72), "float64": (33, 53, 86, 119, 172)},
        ),
    ]


def tables() -> list[tuple[str, str, dict[str, list[mpf]]]]:
    """Those that are looked up in registers, by the lowest bits of an integer `n`."""
    exact = {dtype: [2 ** (mpf(n) / steps) for n in range(steps)] for dtype, steps in STEPS.items()}
    powers = {dtype: [rounded(power, PRECISION_BITS[dtype]) for power in exact[dtype]] for dtype in exact}
    lost = [rounded(true / power - 1, 24) for true, power in zip(exact["float32"], powers["float32"], strict=True)]
    inverses = [short_inverse(n) if 24 <= n <= 48 else mpf(1) for n in (*range(32, 56), *range(24, 32))]
    logs = [-mp.log(inverse, 2) for inverse in inverses]
    heads = [mp.nint(log * 2**16) / 2**16 for log in logs]
    tails = [rounded(log - head, 24) for log, head in zip(logs, heads, strict=True)]
    return [
        ("POWERS", "2^(n / steps), for as many steps as there are entries.", powers),
        ("POWERS_LOST", "What rounding took from those, relative to them.", {"float32": lost}),
        ("INVERSES", "About 32 / n, for n from 24 to 48. With m near n / 32, m c - 1 is exact.", {"float32": inverses}),
        ("INVERSE_LOGS", "-log2 of those, so short that adding an exponent is exact.", {"float32": heads}),
        ("INVERSE_LOGS_LOST", "The rest of those logarithms.", {"float32": tails}),
    ]


def short_inverse(n: int) -> mpf:
    """The `c` with the least `m c - 1` that float32 holds exactly, for each `m` from 3/4 to 3/2 that is near n / 32."""
    low, high = max(n - mpf("0.5"), 24) / 32, min(n + mpf("0.5"), 48) / 32
    spacing, options = mp.ldexp(1, -24 if low < 1 else -23), []
    for bits in range(8):
        inverse = mp.nint(2**bits * 2 / (low + high)) / 2**bits
        if (reach := max(1 - low * inverse, high * inverse - 1)) <= min(spacing * 2 ** (24 - bits), mpf(1) / 32):
            options.append((reach, inverse))
    return min(options)[1]


def rounded(value: mpf, bits: int) -> mpf:
    with mp.workprec(bits):
        return +value


def split(value: mpf, ends: Sequence[int]) -> list[mpf]:
    """Cut the binary digits of `value`. No part is negative, which lets a reduction keep the sign of zero."""
    _, exponent = mp.frexp(value)
    heads = [mp.ldexp(mp.floor(mp.ldexp(value, end - exponent)), exponent - end) for end in ends]
    return [head - previous for previous, head in itertools.pairwise([0, *heads])]


@dataclass(frozen=True)
class Sample:
    """P should be `goal` at `at`, and `weight` turns what it lacks into the function's relative error."""

    at: mpf
    goal: mpf
    weight: mpf

    def error(self, coefficients: Sequence[mpf]) -> mpf:
        return self.weight * (self.goal - mp.polyval(coefficients[::-1], self.at))


def sample(fit: Fit) -> list[Sample]:
    low, high = fit.interval
    samples = []
    for index in range(GRID_POINTS + 1):
        # Chebyshev's spacing, because the error swings fastest near the ends.
        x = (low + high) / 2 - (high - low) / 2 * mp.cospi(mpf(index) / GRID_POINTS)
        if abs(x) > 1e-9:
            value, factor = fit.function(x), x**fit.power
            samples.append(
                Sample(x**fit.step, (value - fit.fixed(x)) / factor, abs(factor / (fit.unit(x) if fit.unit else value)))
            )
    return samples


def remez(samples: Sequence[Sample], length: int) -> list[mpf]:
    """The minimax polynomial on a grid: level the error at `length + 1` points, and move them to its extremes."""
    points = [(2 * index + 1) * len(samples) // (2 * length + 3) for index in range(length + 1)]
    for _ in range(30):
        chosen = [samples[point] for point in points]
        rows = [[s.at**k for k in range(length)] + [(-1) ** i / s.weight] for i, s in enumerate(chosen)]
        *coefficients, _ = mp.lu_solve(rows, [s.goal for s in chosen])
        errors = [s.error(coefficients) for s in samples]
        sizes = [abs(error) for error in errors]
        runs = itertools.groupby(range(len(samples)), key=lambda index, errors=errors: errors[index] > 0)
        extremes = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(extremes) > length + 1:
            extremes.pop(0 if sizes[extremes[0]] < sizes[extremes[-1]] else -1)
        if extremes == points:
            return coefficients
        points = extremes
    raise ArithmeticError("the exchange does not settle")


def round_in_turn(samples: Sequence[Sample], exact: Sequence[mpf], bits: int) -> list[mpf]:
    """Round from the lowest degree up. The higher terms make up for each rounding, by least squares."""
    moments = [mp.fsum(s.weight**2 * s.at**k for s in samples) for k in range(2 * len(exact))]
    result = list(exact)
    for k in range(len(result)):
        lost = result[k] - rounded(result[k], bits)
        result[k] -= lost
        if higher := range(k + 1, len(result)):
            shares = mp.lu_solve([[moments[i + j] for j in higher] for i in higher], [moments[i + k] for i in higher])
            for i, share in zip(higher, shares, strict=True):
                result[i] += lost * share
    return result


def entry(dtype: str, values: Sequence[mpf], remark: str = "") -> Iterator[str]:
    assert all(value == rounded(value, PRECISION_BITS[dtype]) for value in values)
    yield f'    "{dtype}": ({remark}'
    yield from (f"        {float(value)!r}," for value in values)
    yield "    ),"


def lines() -> Iterator[str]:
    yield '"""Polynomials, lowest degree first, constants split into sums, and small tables.'
    yield ""
    yield "Written by scripts/derive_coefficients.py: change that, and run it. Each number is exact in its dtype."
    yield '"""'
    yield ""
    yield "Table = dict[str, tuple[float, ...]]"
    for fit in fits():
        samples = sample(fit)
        low, high = map(float, fit.interval)
        yield from ("", f"# {fit.formula} on [{low:.4g}, {high:.4g}]", f"{fit.name}: Table = {{")
        for dtype, length in zip(PRECISION_BITS, fit.lengths, strict=True):
            if not length:
                continue
            coefficients = round_in_turn(samples, remez(samples, length), PRECISION_BITS[dtype])
            error = max(abs(s.error(coefficients)) for s in samples)
            yield from entry(dtype, coefficients, f"  # relative error {float(error):.1e}")
        yield "}"
    for name, remark, value, ends in splits():
        yield from ("", f"# {remark}", f"{name}: Table = {{")
        for dtype in ends:
            yield from entry(dtype, split(value, ends[dtype]))
        yield "}"
    for name, remark, table in tables():
        yield from ("", f"# {remark}", f"{name}: Table = {{")
        for dtype, values in table.items():
            yield from entry(dtype, values)
        yield "}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Derive the coefficients of the inlined math.")
    parser.add_argument("--check", action="store_true", help="compare with the module instead of writing it")
    check = parser.parse_args().check
    with mp.workprec(256):
        text = "\n".join([*lines(), ""])
    if not check:
        MODULE.write_text(text)
    elif MODULE.read_text() != text:
        sys.exit(f"{MODULE} is out of date: run {sys.argv[0]}")


if __name__ == "__main__":
    main()
