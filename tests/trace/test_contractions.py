"""Products and `einsum` have NumPy's values, dtypes and errors."""

import itertools

import numpy as np
import opt_einsum
import pytest

import tilewise as tw
from tests.trace.agreement import DTYPES, agree, assert_same, lines, program, sample

SHAPES = [(), (3,), (1,), (2, 3), (3, 3), (3, 0), (0, 3), (2, 3, 3), (1, 3, 2), (4, 1, 2, 3)]
PRODUCTS = [np.matmul, np.dot, np.inner, np.outer, np.kron, np.vdot, np.vecdot, np.tensordot]


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: product.__name__)
def test_products_match_for_all_ranks_and_dtypes(reference, product):
    for left, right in itertools.product(SHAPES, repeat=2):
        if product is not np.tensordot or min(len(left), len(right)) >= 2:
            agree(product, np.asarray(sample(left)), np.asarray(sample(right, seed=1)), order=False)
    for left, right in itertools.product(DTYPES[::2], DTYPES[1::2]):
        agree(product, sample((3, 3), left), sample((3, 3), right, seed=1), order=False)


def random_einsum(rng):
    """Subscripts and operands. About a third are spoilt in some way, which may or may not make them wrong."""
    extents = {letter: int(rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 3, 4])) for letter in "abcAZ"}
    stack = [int(n) for n in rng.integers(1, 4, 2)]
    terms, operands = [], []
    for _ in range(rng.integers(1, 5)):
        letters = list(rng.choice(list(extents), rng.integers(4)))
        shape = [1 if rng.random() < 0.07 else extents[letter] for letter in letters]
        if rng.random() < 0.25:
            place = rng.integers(len(letters) + 1)
            shape[place:place] = [n if rng.random() < 0.8 else 1 for n in stack[rng.integers(3) :]]
            letters.insert(place, "...")
        if shape and rng.random() < 0.04:
            shape[0] += 1
        terms.append("".join(letters))
        operands.append(np.asarray(sample(shape, rng.choice(DTYPES), rng.integers(100))))
    subscripts = ",".join(terms)
    if rng.random() < 0.7:
        kept = [letter for letter in extents if letter in subscripts and rng.random() < 0.5]
        subscripts += "->" + "".join(rng.permutation(kept + ["..."] * ("..." in subscripts and rng.random() < 0.9)))
    if rng.random() < 0.25:
        place = rng.integers(len(subscripts) + 1)
        subscripts = subscripts[:place] + rng.choice([*"aq.,->1 ", "...", ""]) + subscripts[place + rng.integers(2) :]
    return subscripts, operands


@pytest.mark.parametrize("seed", range(6))
def test_random_einsums_match_or_raise_as_in_numpy(reference, seed):
    rng = np.random.default_rng(seed)
    for _ in range(500):
        subscripts, operands = random_einsum(rng)
        agree(np.einsum, subscripts, *operands, order=False)


@pytest.mark.parametrize(
    "source",
    lines("""
    np.einsum(x, [0, 1], y, [1, 2]), np.einsum(x, [30, 1]), np.einsum(x, [..., 1], y, [1, 2], [2, ...])
    np.einsum(x, [0, 52])
    np.einsum(x, [0, "a"])
    np.einsum("ij,jk", x, y, dtype="f4")
    np.einsum("ij,jk", x, y, dtype="f4", casting="same_kind"), np.einsum("ij,jk", x, y, order="F").flags.f_contiguous
    np.einsum("ij,,j", x, 2, [1, 2, 3, 4]), np.einsum("...j->j", x, optimize=True), np.einsum("", x.sum())
    [np.einsum("ij,jk,kl", x, y, y.T, optimize=o) for o in (True, "greedy", "optimal", None, ("greedy", 1e6))]
    np.einsum("ij,jk,kl", x, y, y.T, optimize=["einsum_path", (1, 2), (0, 1)])
    np.einsum("ij,jk,kl", x, y, y.T, optimize=["einsum_path", (1, 2)])
    np.einsum("ij,jk,kl", x, y, y.T, optimize="quickest")
    np.einsum("ij,jk", x, y, optimize=3)
    t = x @ y; np.einsum("ij,jk", x, -y, out=t) is t, t + 0, np.matmul(x, y, out=t), np.dot(x, y, out=t)
    t = x + 1; t @= y @ y.T; t
    np.tensordot(x, y, 1), np.tensordot(x, y, 0), np.tensordot(x, x, ([1, 0], [-1, 0])), np.tensordot(x, y, (1, 0))
    np.tensordot(x, y, ([0], [0]))
    np.linalg.multi_dot([x, y, y.T]), np.linalg.multi_dot([x[0], y, y.T, x[1]]), np.linalg.multi_dot([x, y])
    np.linalg.multi_dot([x, y, y])
    x.dot(y), x.dot(2), np.ones((2, 3)) @ x, [1, 2, 3] @ x, np.vecdot(x, x, axis=0), np.matmul(x, y, dtype="f4")
    """),
)
def test_contraction_forms_compile(reference, source):
    agree(program(source), sample((3, 4)), sample((4, 2), seed=1), order=False)


def test_an_einsum_that_sums_nothing_is_a_view_that_can_be_written():
    x = np.zeros((3, 3))
    tw.jit(lambda x: np.einsum("ii->i", x), strict=True)(x)[:] = 1
    assert_same(x, np.eye(3))


def test_compiled_contractions_match():
    def products(x, y, k):
        chain = opt_einsum.contract("ij,jk,lk->il", x, y, y)
        return x @ y, chain, np.kron(k, k), k @ k.T, (k > 0) @ (k.T > 0), np.einsum("ii", x @ x.T), np.vdot(x, x)

    agree(products, sample((37, 19)), sample((19, 23)), sample((5, 7), "i1"), order=False)


def test_tw_einsum_has_numpys_signature_and_jits_options():
    x, y = sample((30, 20)), sample((20, 10))
    assert_same(tw.einsum("ij,jk->ik", x, y.tolist(), strict=True, memory="1MB"), x @ y)
    assert_same(tw.einsum(x, [0, 1], y, [1, 2], [0, 2], min_work=0), x @ y)
    out = np.empty((30, 10))
    assert tw.einsum("ij,jk", x, y, out=out, min_work=0) is out
    assert_same(out, x @ y)
    with pytest.raises(TypeError, match="Did you mean 'memory'"):
        tw.einsum("ij", x, memroy=1)
