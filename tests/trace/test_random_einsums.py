"""Seeded einsums of whole numbers equal NumPy exactly, whatever their extents, strides and dtypes."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import steps_of
from tests.trace.agreement import COMPLEX, DTYPES, layouts, sample
from tilewise.schedule.plan import Multiply

FLOATING = ["float32", "float64", *COMPLEX]
PER_FUNCTION = 25


def operand(rng, shape, dtype):
    x = np.asarray(sample(shape, dtype, rng.integers(1000)))
    if x.ndim and rng.random() < 0.05:
        return np.broadcast_to(x[:1], shape)
    return layouts(x)[rng.integers(5)] if x.ndim else x


def small_einsum(rng):
    """Up to four operands, one of them complex, with diagonals, broadcast axes and empty ones."""
    extents = {letter: int(rng.choice([0, *[1, 2, 3, 3, 5] * 4])) for letter in "abcde"}
    terms = ["".join(rng.choice(list(extents), rng.integers(4))) for _ in range(rng.integers(1, 5))]
    dtypes = rng.permutation([rng.choice(COMPLEX), *rng.choice(DTYPES + COMPLEX * 6, len(terms) - 1)])
    operands = []
    for term, dtype in zip(terms, dtypes, strict=True):
        own = {letter: 1 if rng.random() < 0.07 else extent for letter, extent in extents.items()}
        operands.append(operand(rng, [own[letter] for letter in term], dtype))
    kept = [letter for letter in extents if letter in "".join(terms) and rng.random() < 0.5]
    return f"{','.join(terms)}->{''.join(rng.permutation(kept))}", operands


def large_einsum(rng):
    """A batched matrix product whose groups of axes are split and shuffled, at times with a third operand."""
    letters, extents, groups = iter("abcdefgh"), {}, []
    for group in range(4):
        choices = [[], [], [3]] if group == 0 else [[], [2], [13], [19], [29], [37], [3, 7], [5, 5], [11, 3], [9, 5]]
        chosen = choices[rng.integers(len(choices))]
        groups.append([next(letters) for _ in chosen])
        extents |= dict(zip(groups[-1], chosen, strict=True))
    batch, rows, columns, depth = groups
    terms, kept = [batch + rows + depth, batch + columns + depth], batch + rows + columns
    if extents and rng.random() < 0.2:
        terms.append(list(rng.choice(list(extents), rng.integers(1, 3))))
    terms = ["".join(rng.permutation(term)) for term in terms]
    shared = rng.choice(DTYPES + FLOATING * 7)
    dtypes = [shared if rng.random() < 0.8 else rng.choice(DTYPES + COMPLEX) for _ in terms]
    operands = [operand(rng, [extents[x] for x in term], dtype) for term, dtype in zip(terms, dtypes, strict=True)]
    return f"{','.join(terms)}->{''.join(rng.permutation(kept))}", operands


def check(rng, cases):
    """Run several einsums as one function, with some of their operands conjugated."""
    flips = [rng.random(len(operands)) < 0.3 for _, operands in cases]

    def einsums(*groups):
        return [
            np.einsum(subscripts, *(x.conj() if flip else x for x, flip in zip(operands, flipped, strict=True)))
            for (subscripts, _), operands, flipped in zip(cases, groups, flips, strict=True)
        ]

    groups = [operands for _, operands in cases]
    for (subscripts, _), got, wanted in zip(
        cases, tw.jit(einsums, strict=True)(*groups), einsums(*groups), strict=True
    ):
        np.testing.assert_array_equal(got, wanted, err_msg=subscripts, strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_complex_and_mixed_einsums_mean_what_they_do_in_numpy(reference, seed):
    rng = np.random.default_rng(seed)
    for _ in range(500):
        check(rng, [small_einsum(rng)])


@pytest.mark.parametrize("seed", range(10))
def test_compiled_einsums_of_every_dtype_equal_numpy(programs, seed):
    rng, count = np.random.default_rng(seed), 200
    for _ in range(count // PER_FUNCTION):
        check(rng, [(small_einsum if rng.random() < 0.1 else large_einsum)(rng) for _ in range(PER_FUNCTION)])
    on_matrix_kernel = {step.value for plan in programs for step in steps_of(plan, Multiply)}
    assert len(on_matrix_kernel) >= count // 5
