"""Joining, splitting, repeating, padding and scanning give NumPy's arrays, memory order and errors."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, layouts, lines, program, sample


@pytest.mark.parametrize(
    "source",
    lines("""
        np.concatenate([x, x * 2]), np.concatenate((x, x[:, :1], np.ones((4, 2, 6), "i1")), -2), np.concatenate(x)
        np.concatenate([x, y], None), np.concatenate([y, y[:0], [1, 2]], dtype="c16"), np.concatenate([x[:0], x[:0]])
        np.concatenate([x, y])
        np.concatenate([x, x[:, 1:]])
        np.concatenate([y[0], y[1]])
        np.concatenate([x + 0.5], dtype=int)
        np.stack([x, x + 1], 1), np.stack([y[0], 2, y[1]]), np.stack([x, x], -1), np.stack(x, 2)
        np.stack([x, x[1:]])
        np.hstack([x, x]), np.hstack([y, 1]), np.vstack([y, x[0]]), np.dstack([y, y]), np.column_stack([y, x[0].T])
        np.append(x, 1), np.append(x, x[:1], 0), np.block([[x[0], x[1]], [y, y]]), np.block([y, 3]), np.atleast_3d(y)
        np.insert(y, 2, 9), np.insert(x, -1, y, 1), np.insert(y, 0, y), np.insert(x[0], 1, [1, 2, 3, 4, 5], 1)
        np.split(x, 2), np.array_split(x, 4, -1), np.split(y, [1, 4, 9]), np.hsplit(y, 3)
        np.vsplit(x, 2), np.dsplit(x, [2])
        np.split(x, 3)
        np.tile(x, 2), np.tile(y, (2, 1, 3)), np.tile(x, (1, 1)), np.tile(y[0], 3), np.tile(x, (0, 2))
        np.repeat(x, 3, 1), x.repeat(2), np.repeat(y, [0, 1, 2, 0, 3, 1]), np.repeat(x, [0], 0), np.resize(y, (4, 4))
        np.repeat(x, -1)
        np.roll(x, 2), np.roll(x, (1, -8), (0, 2)), np.roll(x, 0, 1), np.roll(x, y.argmax(), 1), np.roll(x, (1, 2), 1)
        np.fft.fftshift(x), np.fft.ifftshift(x, 1), np.rot90(x), np.rot90(x, 2), np.rot90(x, -1, (2, 0))
        np.rollaxis(x, 2, 1)
        np.pad(x, 1), np.pad(x, ((0, 2), (1, 0), (0, 0)), constant_values=((1, 2), (3, 4), (5, 6)))
        np.pad(y, (1, 2), constant_values=y[0])
        [np.pad(x, width, mode) for width in (1, (3, 4), (9, 0)) for mode in ("edge", "wrap", "reflect", "symmetric")]
        np.pad(x, -1)
        np.vander(y, -1)
        np.pad(x, 1, "edge", constant_values=1)
        np.triu(x), np.tril(x, -1), np.triu(y, 2), np.diag(y), np.diag(y, 2), np.diag(y, -1)
        np.diag(x[0], 1), np.diagflat(x[0])
        np.diag(x)
        np.meshgrid(y, x[0, :, 0]), np.meshgrid(y, [1, 2], y[:3], indexing="ij")
        np.meshgrid(y, y, sparse=True), np.meshgrid(y)
        view = np.lib.stride_tricks.sliding_window_view; view(x, (2, 3), (0, 2)).sum(-1), view(y, 3)
        np.lib.stride_tricks.sliding_window_view(x * 2, (2, 2), (1, 1)) + 1
        np.lib.stride_tricks.sliding_window_view(y, 7)
        np.cumsum(x), x.cumsum(1), np.cumprod(x[0], -1), np.cumsum(x, 0, "c16"), np.cumsum(y[0]), np.nancumsum(x / x, 2)
        np.maximum.accumulate(x, 1), np.logical_and.accumulate(x), np.add.accumulate(x > 0, 2)
        np.cumsum(x[:0], 1), np.vander(y, 3)
        np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(y), np.unstack(x, axis=1)
        np.diff(x), np.diff(x, 2, 0), np.diff(x > 0), np.diff(x, prepend=0), np.diff(y, append=y), np.ediff1d(x)
        np.gradient(x), np.gradient(y, 0.5, edge_order=2), np.trapezoid(x, axis=1), np.trapezoid(x, y)
        np.trapezoid(y, dx=2)
    """),
)
def test_the_result_is_numpys(reference, source):
    if "unstack" in source and not hasattr(np, "unstack"):
        pytest.skip("needs NumPy 2.1")
    for x in (*layouts(sample((4, 5, 6)))[:2], layouts(sample((4, 5, 6), "int16"))[4]):
        agree(program(source), x, sample(6, x.dtype, seed=1))


@pytest.mark.parametrize(
    "source",
    lines("""
        t = x[:, None] * y; np.concatenate([t, np.roll(t, 5, 0)[:, ::-1]], 1).sum(0), np.pad(t, 2, "reflect").max(1)
        t = x[:, None] - y; np.triu(t, 1).sum(), np.cumsum(t, 1).min(0), np.diff(t, axis=0).max(1)
        np.lib.stride_tricks.sliding_window_view(np.tile(x, 3), 1001) @ np.repeat(y, 2)[:1001], np.diag(x) @ x
    """),
)
def test_large_intermediates_stay_in_tiles(source):
    agree(program(source), sample(1501), sample(1003, seed=1), strict=True, memory="1MB")


def test_padding_an_axis_that_is_not_there_is_an_error():
    with pytest.raises(IndexError):
        tw.jit(lambda x: np.pad(x, {2: 1}), strict=True)(np.ones((3, 4)))
