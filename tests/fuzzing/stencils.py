"""Random chains of stencils with boundaries, on arrays long enough to have an interior. Every result is exact."""

import random

import numpy as np

import tilewise as tw
from tests.fuzzing.differential import watched


def check(seed):
    """Compare one program with NumPy, and return its plans."""
    rng = random.Random(seed)
    channels = rng.choice(((), (), (2,), (3,), (7,), (2, 3)))
    rows = [rng.choice((4, 14, 30, 45)) for _ in range(rng.randrange(2 if channels else 3))]
    shape = (*rows, rng.randrange(66, 200), *channels)
    dtype = rng.choice(("float64", "int32", "int64", "uint8"))
    arrays = [np.random.default_rng([seed, n]).integers(0, 4, shape).astype(dtype) for n in range(2)]
    arrays = [np.asfortranarray(array.T) for array in arrays] if rng.random() < 0.2 else arrays
    own = [array.copy("K") for array in arrays]
    with watched((rng.random(), rng.random()) if rng.random() < 0.7 else None) as plans:
        got = tw.jit(lambda x, y: _program(x, y, seed), strict=True, threads=rng.choice((1, 2)))(*own)
    for mine, wanted in zip((got, *own), (_program(*arrays, seed), *arrays), strict=True):
        np.testing.assert_array_equal(mine, wanted, strict=True, err_msg=f"seed {seed}")
    return plans


def _program(x, y, seed):
    rng, u = random.Random(f"program {seed}"), x
    axes = [axis for axis, extent in enumerate(x.shape) if extent > 3]
    for _ in range(rng.randint(1, 3)):
        first, second = (rng.choice(_SHIFTS)(rng, u, y, rng.choice(axes), rng.randint(1, 3)) for _ in range(2))
        u = first + second - u if rng.random() < 0.8 else np.maximum(first, second)
    axis = rng.randrange(u.ndim)
    match rng.randrange(13):
        case 0:
            return u.sum(rng.choice((None, axis)))
        case 1:
            return u.argmax(rng.choice((None, axis)))
        case 2:
            return u[..., :: rng.choice((-1, 2, 3, -2, 5))] * 2
        case 3:
            return np.lib.stride_tricks.sliding_window_view(np.pad(u, 3), 7, axis).sum(-1)
        case 4:
            rng.choice((x, y))[...] = u
            return x
        case 5 | 6:
            layers = [rng.choice(_SHIFTS)(rng, u, y, rng.choice(axes), 1) for _ in range(rng.choice((3, 6, 13)))]
            reducer = rng.choice((np.sum, np.max, np.argmin))
            return reducer(np.stack(layers, place := rng.choice((0, -1))) * 2, place)
        case 7 | 8:
            joined = rng.choice((np.stack, np.concatenate))(
                [u, _rolled(rng, y, x, axis, 1), x][: rng.randint(2, 3)], axis
            )
            return np.flip(joined, axis) + 1 if rng.random() < 0.3 else joined
    return u


def _along(axis, start, stop):
    return (slice(None),) * axis + (slice(start, stop),)


def _rolled(rng, u, other, axis, width):
    return np.roll(u, rng.choice((width, -width, u.shape[axis] // 2)), axis)


def _padded(rng, u, other, axis, width):
    widths = [(width * (extent > 7 or own == axis),) * 2 for own, extent in enumerate(u.shape)]
    padded = np.pad(u, widths, mode=rng.choice(("constant", "constant", "edge", "wrap", "reflect")))
    starts = [rng.randint(0, sum(both)) for both in widths]
    return padded[tuple(slice(start, start + n) for start, n in zip(starts, u.shape, strict=True))]


def _written(rng, u, other, axis, width):
    result, n = rng.choice((np.zeros_like(u), u.copy(), other.copy())), u.shape[axis]
    early, late = _along(axis, 0, n - width), _along(axis, width, n)
    target, source = rng.choice(((early, late), (late, early)))
    result[target] += u[source]
    return result


def _joined(rng, u, other, axis, width):
    """The large piece may be the same all along an axis, so that its load does not move with the vector."""
    large = u[_along(axis, width, None)]
    if rng.random() < 0.5:
        large = np.broadcast_to(large[_along(rng.randrange(u.ndim), 0, 1)], large.shape)
    return np.concatenate([large, other[_along(axis, 0, width)]][:: rng.choice((1, -1))], axis)


def _reversed(rng, u, other, axis, width):
    return np.flip(_rolled(rng, u, other, axis, width), axis)


_SHIFTS = (_rolled, _rolled, _padded, _padded, _written, _joined, _reversed)
