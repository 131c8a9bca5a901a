"""Check derivatives against central differences of the function as NumPy runs it."""

import numpy as np

import tilewise as tw

STEP = 1e-5


def random_like(array, seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(np.shape(array))
    return values + 1j * rng.standard_normal(np.shape(array)) if np.iscomplexobj(array) else values


def as_loss(function, *args):
    """A random weighted sum of the function's results."""

    def results(*xs):
        result = function(*xs)
        return result if isinstance(result, tuple | list) else [result]

    weights = [random_like(result, seed) for seed, result in enumerate(results(*map(np.copy, args)))]
    return lambda *xs: sum(np.sum(y * w).real for y, w in zip(results(*xs), weights, strict=True))


def assert_gradient(function, *args, second=True, **options):
    """For each argument along a random direction, and with `second` also for the gradient itself."""
    loss, places = as_loss(function, *args), tuple(range(len(args)))
    gradients = tw.jit(tw.grad(loss, places), **options)(*args)
    for place, (x, gradient) in enumerate(zip(args, gradients, strict=True)):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        direction = random_like(x, 100 + place)
        ends = [
            [np.array(y + step * direction if n == place else y) for n, y in enumerate(args)] for step in (STEP, -STEP)
        ]
        wanted = (loss(*ends[0]) - loss(*ends[1])) / (2 * STEP)
        np.testing.assert_allclose(np.sum(gradient * direction).real, wanted, rtol=2e-6, atol=2e-7)
    if second:
        assert_gradient(tw.grad(loss, places), *args, second=False, **options)
