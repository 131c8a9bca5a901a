"""Operations that are not compiled but are independent along some axes, so that their own library can run on tiles."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tilewise.errors import Location
from tilewise.graph import index as ix
from tilewise.graph.nodes import Opaque, Shape
from tilewise.graph.view import View

SPARE = 2.0
"""The result that the function returns, a copy of each operand, and as much again for its work."""


@dataclass(frozen=True)
class _OnTile:
    """`axes` are those of the iteration space that each operand has, and then those of the result."""

    function: Callable[..., Any]
    axes: tuple[tuple[int, ...], ...]

    def __call__(self, tile: Sequence[range], *arrays: NDArray[Any]) -> None:
        *operands, result = (
            array[(*(slice(None) if axis in own else 0 for axis in range(array.ndim)), ...)]
            for array, own in zip(arrays, self.axes, strict=True)
        )
        result[...] = self.function(*operands)

    def __str__(self) -> str:
        plain = self.function.func if isinstance(self.function, functools.partial) else self.function
        return str(getattr(plain, "__name__", plain))


def batched(
    function: Callable[..., Any],
    operands: Sequence[View],
    batch: int,
    shape: Shape,
    dtype: str,
    location: Location | None = None,
    spare: float = SPARE,
) -> View:
    """`function(*operands)`, which has `shape`. All share their first `batch` axes, along which it is independent."""
    if 0 in shape:
        return View.empty(shape, dtype)
    space, axes = list(shape), []
    for operand in operands:
        axes.append((*range(batch), *range(len(space), len(space) + len(operand.shape) - batch)))
        space += operand.shape[batch:]
    variables = ix.axes(space)
    elements = tuple(
        operand.reindex(space, [variables[axis] for axis in own]).element
        for operand, own in zip(operands, axes, strict=True)
    )
    on_tile = _OnTile(function, (*axes, tuple(range(len(shape)))))
    whole, lines = tuple(range(batch, len(shape))), (location,) if location else ()
    return View.of(Opaque(shape, tuple(space[len(shape) :]), elements, dtype, on_tile, whole, spare, lines))
