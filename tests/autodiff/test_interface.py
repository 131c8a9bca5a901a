"""`grad`, `value_and_grad` and `vjp` as a user meets them: containers, composition, breaks and errors."""

import dataclasses
import inspect
import math
import pickle
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import tilewise as tw
from support import normal
from tilewise.autodiff import tape

X, Y = normal(4, 5), normal(4, 5, seed=1)
close = np.testing.assert_allclose


def sines(x, y=1.0):
    """Its docstring."""
    return np.sum(np.sin(x) * y)


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Model:
    layers: list
    scale: dict


def test_argnums_chooses_the_arguments_and_keywords_pass_through():
    close(tw.grad(sines)(X, y=Y), np.cos(X) * Y)
    close(tw.grad(sines, -1)(X, Y), np.sin(X))
    value, (by_y, by_x) = tw.value_and_grad(sines, argnums=[1, 0])(X, Y)
    close([by_x, by_y], [np.cos(X) * Y, np.sin(X)])
    assert type(value) is np.float64
    close(value, sines(X, Y))


def test_has_aux_hands_out_anything_in_jax_s_order():
    def f(x):
        return sines(x), {"top": x.argmax(), "twice": 2 * x, "name": "f"}

    gradient, aux = tw.grad(f, has_aux=True)(X)
    (value, again), _ = tw.value_and_grad(f, has_aux=True)(X)
    result, _, third = tw.vjp(f, X, has_aux=True)
    close(gradient, np.cos(X))
    close([value, result], sines(X))
    for each in (aux, again, third):
        assert (each["top"], each["name"], type(each["twice"])) == (X.argmax(), "f", np.ndarray)


def test_a_gradient_has_the_containers_of_its_argument_and_a_leaf_for_each_place():
    layer = Layer(X, None)
    model = Model([layer, layer], {"s": 2.0, "unused": np.ones(2, "f4")})
    found = tw.grad(lambda m: m.scale["s"] * (m.layers[0].weight.sum() + 3 * m.layers.pop().weight.sum()))(model)
    assert (type(found), type(found.layers[0]), found.layers[0].bias, len(model.layers)) == (Model, Layer, None, 2)
    close([each.weight for each in found.layers], [np.full(X.shape, 2), np.full(X.shape, 6)])
    close(found.scale["s"], 4 * X.sum())
    np.testing.assert_array_equal(found.scale["unused"], np.zeros(2, "f4"), strict=True)


def test_an_array_that_is_passed_twice_or_is_also_a_global_is_differentiated_only_in_its_place():
    close(tw.grad(sines, (0, 1))(X, X), [np.cos(X) * X, np.sin(X)])
    close(tw.grad(lambda x: np.sum(x * X))(X), X)


def test_gradients_are_fresh_arrays_in_the_order_of_their_arguments():
    first, second = tw.grad(lambda x, y, w: np.sum((x + y) * w), (0, 1))(X, np.asfortranarray(X), Y)
    assert first.flags.c_contiguous
    assert second.flags.f_contiguous
    assert not any(np.shares_memory(*pair) for pair in [(first, second), (first, Y), (second, Y)])
    assert tw.grad(np.sum)(X).flags.writeable


def test_writes_reach_the_caller_only_through_arguments_that_are_not_differentiated():
    def f(x, running):
        x *= 3
        running[:] = x[0]
        return np.sum(running**2)

    x, running = X.copy(), np.zeros(5)
    gradient = tw.grad(f)(x, running)
    close([x[0], running, gradient[0]], [X[0], 3 * X[0], 18 * X[0]])


def test_derivatives_of_any_order_nest():
    f, values = np.sin, []
    for _ in range(4):
        f = tw.grad(f)
        values.append(f(0.5))
    close(values, [math.cos(0.5), -math.sin(0.5), -math.cos(0.5), math.sin(0.5)])


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    assert tw.grad(lambda x: x * tw.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert tw.grad(lambda x: x * tw.grad(lambda y: x * y)(x))(3.0) == 6
    assert tw.grad(lambda x: tw.vjp(lambda y: x * y * y, x)[1](x)[0])(2.0) == 24


def test_either_order_with_jit_has_its_options_and_one_plan():
    def f(x, y):
        return np.sum(np.exp(-((x[:, None] - y) ** 2)))

    x, y = normal(900), normal(1000)
    wanted = np.sum(-2 * (x[:, None] - y) * np.exp(-((x[:, None] - y) ** 2)), axis=1)
    for gradient in (tw.jit(tw.grad(f), memory="1MB"), tw.grad(tw.jit(f, memory="1MB"))):
        (plan,) = gradient.explain(tw.spec(900), tw.spec(1000)).plans
        assert plan.budget_bytes == 10**6
        close([gradient(x, y), gradient.compile(x, y)(x, y)], [wanted] * 2, atol=1e-10)


def test_a_jitted_training_loop_is_right_on_every_call():
    @tw.jit
    def train(x, y, steps):
        for _ in range(steps):
            x = x - 0.1 * tw.grad(lambda x: np.sum((x - y) ** 2))(x)
        return x

    for steps in (3, 3, 700):
        close(train(X, Y, steps), Y + 0.8**steps * (X - Y))


def test_a_long_loop_is_not_cut_while_it_is_differentiated():
    def f(x):
        history = np.zeros_like(x, shape=(300, 5))
        for row in range(300):
            history[row] = x = x * 0.999
        return history.sum()

    close(tw.grad(f)(X[0]), sum(0.999**n for n in range(1, 301)))


def test_a_structure_is_derived_once_whatever_its_numbers(monkeypatch):
    passes, reverse = [], tape.reverse
    monkeypatch.setattr(tape, "reverse", lambda *given: passes.append(given) or reverse(*given))
    for power in (1.5, 2.5, 3.5):
        close(tw.grad(lambda x, p: np.sum(x**p))(np.full(7, 2.0), power), power * 2 ** (power - 1))
    assert len(passes) == 1


def test_a_gradient_keeps_the_signature_pickles_and_works_on_methods():
    class Spring:
        stiffness = 4.0

        @tw.jit(memory="3MB")
        def energy(self, x):
            return self.stiffness * np.sum(x * x) / 2

    gradient = pickle.loads(pickle.dumps(tw.grad(sines, 1)))
    close(gradient(X, Y), np.sin(X))
    assert (inspect.signature(gradient), gradient.__name__) == (inspect.signature(sines), "sines")
    force = tw.grad(Spring().energy)
    close(force(X), 4 * X)
    assert force.explain(X).plans[0].budget_bytes == 3 * 10**6


def test_a_complex_argument_gets_jax_s_gradient():
    assert tw.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)


# vjp.


def test_a_pullback_needs_neither_the_function_nor_its_arrays_again():
    calls, x, noise = [], X.copy(), Y.copy()

    def f(x):
        calls.append(x)
        return {"y": np.sin(x) * noise, "rest": (x.sum(), x.argmax(), None)}

    result, pullback = tw.vjp(f, x)
    x[:] = noise[:] = 0
    close(result["y"], np.sin(X) * Y)
    for scale in (1, 2):
        (found,) = pullback({"rest": [scale, None, None], "y": X})
        close(found, np.cos(X) * Y * X + scale)
    assert len(calls) == 1


def test_a_pullback_keeps_no_intermediate_and_has_the_budget_of_its_function():
    @tw.jit(memory="1MB", strict=True)
    def f(x, y):
        return np.tanh(x[:, None] * y).sum(axis=1)

    x, y = normal(1500), normal(1000)
    _, pullback = tw.vjp(lambda x: f(x, y), x)
    assert sum(array.nbytes for array in pullback._saved) == x.nbytes + y.nbytes
    close(tw.vjp(f, x, y)[1](x)[0], x * (y / np.cosh(x[:, None] * y) ** 2).sum(axis=1), atol=1e-10)


def test_a_pullback_goes_into_and_out_of_jitted_functions():
    _, pullback = tw.jit(lambda x: tw.vjp(np.sin, x))(X)
    close(tw.jit(lambda pullback, y: pullback(y))(pullback, Y), [np.cos(X) * Y])
    both = tw.jit(lambda x, y: tw.vjp(np.sin, x)[1](y)[0], strict=True)
    assert len(both.explain(X, Y).plans) == 1
    close(both.compile(X, Y)(Y, X), np.cos(Y) * X)


def test_a_pullback_outlives_a_break_that_computes_its_result():
    @tw.jit
    def f(x):
        y, pullback = tw.vjp(np.exp, x)
        return pullback(np.asarray(y))[0]

    close([f(X), f(X)], [np.exp(2 * X)] * 2)


@pytest.mark.parametrize(
    ("cotangent", "error", "message"),
    [
        (X, TypeError, r"structure of the result, `result\[0\]`, `result\[1\]`, and it has `result`"),
        ((X[0], 1.0), ValueError, r"`result\[0\]` is float64\[4, 5\], and its cotangent is float64\[5\]"),
        ((X, 1j), TypeError, r"`result\[1\]` is float64\[\], and its cotangent is 1j"),
        ((X, None), TypeError, "its cotangent is None"),
    ],
)
def test_a_cotangent_that_does_not_fit_is_named(cotangent, error, message):
    with pytest.raises(error, match=message):
        tw.vjp(lambda x: (x * 2, x.sum()), X)[1](cotangent)


# Breaks.


def _line(function):
    return f"test_interface.py:{function.__code__.co_firstlineno}: "


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: np.linalg.det(x @ x.T), "np.linalg.det is not compiled"),
        (lambda x: np.linalg.eigh(x @ x.T).eigenvalues[0] + x.sum(), "np.linalg.eigh is not compiled"),
        (lambda x: np.linalg.inv(x[:, None, :1] + x[:, :1, None]).sum(), ""),
        (lambda x: x.sum() * float(x[0, 0]), r"float\(\) takes a number out"),
        (lambda x: math.exp(x.sum()), r"float\(\) takes a number out"),
        (lambda x: sum(x[0].tolist()), "ndarray.tolist takes a number out"),
        (lambda x: x.__array__().sum(), "conversion to a NumPy array"),
        (lambda x: sum(x.flat), "ndarray.flat"),
        (lambda x: x.byteswap(inplace=True).sum(), ""),
    ],
)
def test_differentiating_through_a_break_is_an_error_with_its_line(function, reason):
    for attempt in (tw.grad(function), lambda x: tw.vjp(function, x)):
        with pytest.raises(tw.GraphBreakError, match=f"^{_line(function)}{reason}.* no gradient through it"):
            attempt(X)


def test_a_break_that_no_gradient_passes_through_is_only_a_break(capsys):
    def f(x, y):
        h = np.tanh(x) @ np.linalg.pinv(y)
        assert np.allclose(h, h)
        loss = np.sum(h * h)
        print(f"{loss:.3f}")
        return (loss if loss > 0 else -loss), np.linalg.det(h)

    gradient, determinant = tw.grad(f, has_aux=True)(X, Y)
    h = np.tanh(X) @ np.linalg.pinv(Y)
    close(gradient, 2 * h @ np.linalg.pinv(Y).T / np.cosh(X) ** 2)
    close(determinant, np.linalg.det(h))
    assert capsys.readouterr().out == f"{np.sum(h * h):.3f}\n"


def test_a_mask_selects_what_is_differentiated():
    close(tw.grad(lambda x: np.sum(x[x > 0] ** 2))(X), 2 * np.maximum(X, 0))
    close(tw.grad(lambda x: np.sum(x[:, Y[0] > 0] ** 2))(X), 2 * X * (Y[0] > 0))


def test_a_failed_gradient_leaves_the_call_around_it_working():
    @tw.jit
    def f(x):
        with pytest.raises(tw.GraphBreakError):
            tw.grad(lambda x: float(x.sum()))(x)
        return float(x.sum())

    close(f(X), X.sum())


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: tw.grad(3), TypeError, "grad takes a function, not 3"),
        (lambda: tw.grad(sines, "x"), TypeError, "argnums is an integer or a sequence"),
        (lambda: tw.grad(sines, 1)(X, y=Y), TypeError, "argnums=1 is out of range: the call has 1 positional"),
        (lambda: tw.grad(sines, (0, -2))(X, Y), ValueError, "names an argument twice"),
        (lambda: tw.grad(sines)(3), TypeError, r"`args\[0\]` is 3"),
        (lambda: tw.grad(sines)({"n": np.arange(3)}), TypeError, r"`args\[0\]\['n'\]` is int64\[3\]"),
        (lambda: tw.grad(sines)(np.ma.array(X)), TypeError, "is a MaskedArray"),
        (lambda: tw.grad(np.sin)(X), TypeError, r"returned float64\[4, 5\]. Reduce it"),
        (lambda: tw.grad(np.argmax)(X), TypeError, r"returned int64\[\]"),
        (lambda: tw.grad(lambda x: (x, x))(1.0), TypeError, "Pass has_aux=True"),
        (lambda: tw.grad(sines, has_aux=True)(X), TypeError, "must return a pair"),
    ],
)
def test_misuse_is_named(attempt, error, message):
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        attempt()
