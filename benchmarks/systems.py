"""Set up one program under one system, in that system's fastest fair form.

Each function here imports its library and moves the inputs into the library's own arrays, none of which is timed. It
returns a `Compile`, which compiles without executing and returns a `Call`. A call returns once the results are ready.
"""

import contextlib
import functools
import operator
import types
from collections.abc import Callable

import numpy as np

Call = Callable[[], object]
Compile = Callable[[], Call]


def jit_strictly(fn: Callable, budget_bytes: int | None) -> Callable:
    """With the default budget if none is given."""
    import tilewise as tw

    return tw.jit(fn, strict=True) if budget_bytes is None else tw.jit(fn, strict=True, memory=budget_bytes)


def under_tilewise(fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    jitted = jit_strictly(fn, budget_bytes)

    def compile_program() -> Call:
        jitted.compile(*inputs)
        # Not the executable: a user calls the function, and pays for whatever that checks or traces.
        return functools.partial(jitted, *inputs)

    return compile_program


def under_numpy(fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    return lambda: functools.partial(fn, *inputs)


def under_jax(fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    import jax

    return _under_jax_jit(_rebind_np(fn, jax.numpy), inputs)


def _under_jax_jit(fn: Callable, inputs: list[np.ndarray]) -> Compile:
    import jax

    jax.config.update("jax_enable_x64", True)
    arrays = jax.block_until_ready(jax.device_put(inputs))

    def compile_program() -> Call:
        executable = jax.jit(fn).lower(*arrays).compile()
        return lambda: jax.block_until_ready(executable(*arrays))

    return compile_program


class _CompiledError(Exception):
    """Stops torch.compile's first call after compiling and before executing, which it has no other way to do."""


def under_torch(fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    import torch

    tensors = _as_tensors(inputs)
    graph_count = 0
    executing = False

    def inductor(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable:
        nonlocal graph_count
        graph_count += 1
        if graph_count > 1:
            raise RuntimeError("torch.compile made more than one graph")
        compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)

        def execute(*arguments: torch.Tensor) -> object:
            if not executing:
                raise _CompiledError
            return compiled(*arguments)

        return execute

    def compile_program() -> Call:
        nonlocal executing
        jitted = torch.compile(_rebind_np(fn, _torch_as_numpy()), backend=inductor, fullgraph=True, dynamic=False)
        with contextlib.suppress(_CompiledError):
            jitted(*tensors)
        if graph_count == 0:
            raise RuntimeError("torch.compile ran the function without compiling it")
        executing = True
        return functools.partial(jitted, *tensors)

    return compile_program


def under_torch_eager(fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    tensors = _as_tensors(inputs)
    return lambda: functools.partial(_rebind_np(fn, _torch_as_numpy()), *tensors)


def weighted_sum(fn: Callable, count: int) -> Callable:
    """A loss of the first `count` arguments. The others are weights, one for each of the function's results."""

    def loss(*arguments: np.ndarray) -> object:
        results = fn(*arguments[:count])
        pairs = zip(results if isinstance(results, tuple) else (results,), arguments[count:], strict=True)
        return functools.reduce(operator.add, [(result * weights).sum() for result, weights in pairs])

    return loss


def gradient_under_jax(count: int, fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    """That of `weighted_sum(fn, count)`."""
    import jax

    return _under_jax_jit(jax.grad(weighted_sum(_rebind_np(fn, jax.numpy), count), tuple(range(count))), inputs)


def gradient_under_torch(count: int, fn: Callable, inputs: list[np.ndarray], budget_bytes: int | None) -> Compile:
    """The same by autograd."""
    import torch

    loss, tensors = weighted_sum(_rebind_np(fn, _torch_as_numpy()), count), _as_tensors(inputs)
    sources = [tensor.requires_grad_() for tensor in tensors[:count]]
    return lambda: torch.enable_grad()(lambda: torch.autograd.grad(loss(*tensors), sources))


def _as_tensors(inputs: list[np.ndarray]) -> list:
    import torch

    torch.set_grad_enabled(False)
    return [torch.from_numpy(array).clone() for array in inputs]


def _torch_as_numpy() -> types.ModuleType:
    """PyTorch's own operations under NumPy's names. Most take `axis` and `keepdims` as they are.

    torch.compile can also trace NumPy itself, but its code for most of the all-pairs programs is then several times
    slower.
    """
    import torch

    def einsum(subscripts: str, *operands: torch.Tensor, optimize: bool = False) -> torch.Tensor:
        return torch.einsum(subscripts, *operands)

    module = types.ModuleType("torch_as_numpy")
    vars(module).update({name: value for name, value in vars(torch).items() if not name.startswith("_")})
    vars(module).update(max=torch.amax, min=torch.amin, einsum=einsum)
    return module


def _rebind_np(fn: Callable, namespace: types.ModuleType) -> Callable:
    """A copy of `fn` in which the global `np` is `namespace`."""
    if isinstance(fn, functools.partial):
        return functools.partial(_rebind_np(fn.func, namespace), *fn.args)
    return types.FunctionType(fn.__code__, fn.__globals__ | {"np": namespace}, None, fn.__defaults__, fn.__closure__)


SYSTEMS = {"tilewise": under_tilewise, "numpy": under_numpy, "jax": under_jax, "torch": under_torch}
