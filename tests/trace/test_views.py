"""Views have NumPy's values, strides, sharing and errors."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, assert_same, layouts, lines, program, sample

FORMS = lines("""
    x[1], x[-1, 2], x[1, 2, 3], x[..., 1], x[None, :, None], x[::-1, 1::2], x[5:], x[()]
    x[1, 2, 3, ...], x[np.int8(1)]
    x[2]
    x[0, 0, 0, 0]
    x[..., ...]
    x[::0]
    x[1.5:]
    x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.transpose(x, [0, -1, 1]), x.swapaxes(0, 2)
    x.transpose(0, 1)
    x.transpose(0, 0, 1)
    x.swapaxes(0, 3)
    np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.expand_dims(x, (0, -1)), np.expand_dims(x, 1)
    x[:1].squeeze(), np.squeeze(x[:1, :, :1], 0), x[:1, :1, :1].squeeze(), np.atleast_2d(x[0, 0]), x.view()
    x.squeeze(1)
    np.broadcast_to(x[:, :1], (5, 2, 3, 4)), np.flip(x), np.flip(x, 1), np.flipud(x), np.fliplr(x)
    np.broadcast_to(x, (3, 4))
    x.diagonal(), x.diagonal(1, 1, 2), np.diagonal(x, -1, 2, 0), x.diagonal(9), np.diag(x[0])
    x.trace(), np.trace(x[0], 1)
    x.diagonal(0, 1, 1)
    x[0, 0].diagonal()
    x.reshape(6, 4), x.reshape(-1), x.reshape((4, -1), order="F"), np.reshape(x, (2, 2, 3, 2))
    x.reshape(3, 8, order="A")
    x.reshape(5, -1)
    x.reshape(-1, -1)
    x.reshape(24, copy=False)
    x.ravel(), x.ravel("F"), x.ravel("K"), x.flatten(), x.flatten("A"), np.ravel(x[0, 0]), x[:, :0].reshape(0, 7)
    x.sum()[None], x.sum()[...], x.sum()[()], x.sum().T, x.sum().reshape(1, 1), x.sum().ravel(), x.sum().squeeze()
    list(x), len(x), [len(row) for row in x], list(x[0, 0]), list(reversed(x))
    len(x.sum())
    iter(x[0, 0, 0, ...])
    t = x.copy(); t.shape = (6, 4); t
    x.shape, x.ndim, x.size, x.nbytes, x.itemsize, x.strides, x.flags.c_contiguous, x.flags["F"], x.flags["WRITEABLE"]
""")


@pytest.mark.parametrize("source", FORMS)
def test_views_of_arguments_and_of_intermediates_match(reference, source):
    function = program(source)
    for x in layouts(np.arange(24.0).reshape(2, 3, 4)):
        agree(function, x)
        agree(lambda x: function(x + 1), x)
        agree(lambda x: [np.copy(v) * 2 for v in function(x) if isinstance(v, np.ndarray)], x)


def random_view(rng, x):
    choice = rng.integers(5)
    if choice == 0:
        return x.transpose(rng.permutation(x.ndim))
    if choice == 1:
        ends = [None, None, None, 1, -1, 2]
        return x[(*(slice(rng.choice(ends), None, rng.choice([1, 1, -1, 2])) for _ in x.shape), ...)]
    if choice == 2 and x.size:
        first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        second = rng.choice([n for n in range(1, x.size // first + 1) if x.size // first % n == 0])
        return x.reshape((first, second, -1), order=rng.choice(["C", "F"]))
    if choice == 3 and x.size:
        return x[..., None][rng.integers(len(x))]
    return np.broadcast_to(x, (2, *x.shape)) if x.ndim < 4 else x.ravel()


def test_random_chains_of_views_have_numpys_values_flags_and_sharing(reference):
    for seed in range(400):

        def chain(x, seed=seed):
            rng = np.random.default_rng(seed)
            for _ in range(4):
                x = random_view(rng, x)
            return x, x * 2, x.flags.c_contiguous, x.flags.f_contiguous

        x = layouts(np.arange(120.0).reshape(4, 5, 6))[seed % 5]
        actual, expected = tw.jit(chain, strict=True)(x), chain(x)
        assert_same(actual, expected)
        assert np.shares_memory(actual[0], x) == np.shares_memory(expected[0], x)


def test_results_share_memory_exactly_where_they_do_in_numpy():
    def results(x):
        t = x * 2
        return x, x[1:], t, t, t.T, t[0], x * 2, x.copy(), x + 0

    x = sample((3, 4))
    actual, expected = tw.jit(results, strict=True)(x), results(x)
    assert actual[0] is x
    assert actual[2] is actual[3]
    assert_same(actual, expected)
    sharing = [[np.shares_memory(a, b) for a in arrays for b in arrays] for arrays in (actual, expected)]
    assert sharing[0] == sharing[1]


def test_rows_of_an_intermediate_that_no_machine_holds_are_computed_alone():
    def rows(x):
        pairs = x[:, None] - x
        return pairs[3], pairs[:, 5]

    x = np.arange(300_000.0)
    assert_same(tw.jit(rows, strict=True, memory="8MB")(x), (x[3] - x, x - x[5]))


def test_a_lazy_array_passes_for_an_array_and_a_full_reduction_for_a_scalar():
    @tw.jit(strict=True)
    def kinds(x):
        total = x.sum()
        assert isinstance(x, np.ndarray)
        assert x.__array_namespace__() is np
        assert not np.isscalar(x)
        assert np.isscalar(total)
        assert isinstance(total, np.float64)
        assert not isinstance(total, np.ndarray)
        assert not np.iterable(total)
        assert not hasattr(x, "no_such_attribute")

    kinds(np.ones(3))
