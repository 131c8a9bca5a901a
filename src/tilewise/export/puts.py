"""Generate the write of a few elements at positions that are data, which in Python is left to NumPy.

It is one task on one thread, since the terms go in order: where a position repeats, the last one wins.
"""

import contextlib
from typing import NamedTuple

from tilewise.export.module import Module, word
from tilewise.ir.builder import Builder, Term
from tilewise.runtime.abi import Job
from tilewise.runtime.image import Image, Phase, Reference


class Put(NamedTuple):
    """`destination[positions] = source`, or `ufunc.at`. The places are the source, each position, and the destination.

    The positions are int64, one for each of the destination's first axes. Strides are in bytes.
    """

    ufunc: str | None
    dtype: str
    source_shape: tuple[int, ...]
    source_strides: tuple[int, ...]
    position_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def peak_bytes(self) -> int:
        return 0


def write_put(module: Module, put: Put, like: Image) -> Image:
    """An image of one task, which is written to the module, with the driver of another."""
    symbol, indexed = f"put{len(module.functions)}", len(put.position_strides)
    params = {"job": "ptr", "numbers": "ptr", "scratch": "ptr", "index": "int64", "previous": "int64"}
    with module.function(symbol, None, **params) as (b, (job, *_)), contextlib.ExitStack() as loops:
        source, *positions, destination = (word(b, job, Job.ARENA + 1 + n, "ptr") for n in range(indexed + 2))
        term = loops.enter_context(b.loop(0, put.source_shape[0]))
        read, written = term * put.source_strides[0], b.term(0)
        for table, step, extent, stride in zip(positions, put.position_strides, put.shape, put.strides, strict=False):
            # An earlier program has checked them, and clamping keeps memory safe even if it had not.
            written += b.maximum(b.minimum(b.load(table, term * step, "int64"), extent - 1), 0) * stride
        for extent, step, stride in zip(
            put.source_shape[1:], put.source_strides[1:], put.strides[indexed:], strict=True
        ):
            position = loops.enter_context(b.loop(0, extent))
            read, written = read + position * step, written + position * stride
        new = b.load(source, read, put.dtype)
        if put.ufunc is not None:
            new = _combined(b, put.ufunc, b.load(destination, written, put.dtype), new)
        b.store(destination, written, new)
    return Image(like.units, like.drive, (Phase(Reference(0, symbol), (), 1, 1, 0, 0, 0.0),), (), 0, 0.0)


def _combined(b: Builder, ufunc: str, old: Term, new: Term) -> Term:
    if ufunc in ("maximum", "minimum"):
        return b.select((old > new if ufunc == "maximum" else old < new) | old.ne(old), old, new)
    return b.op({"add": "add", "subtract": "sub", "multiply": "mul"}[ufunc], old, new)
