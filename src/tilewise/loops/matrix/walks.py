"""Walks, and the tables of offsets that the matrix routines make of them.

A walk is a group of axes. In memory it has the number of axes and the number of elements, then each axis's extent and
stride, innermost first. Tables are padded by repeating their last entry, so a routine is right at any edge, and a
narrower version is only for speed.
"""

from tilewise.ir.builder import Builder, Operand, Term
from tilewise.schedule.blocking import Blocking


class Walker:
    """Writes a routine that follows walks."""

    def __init__(self, dtype: str, block: Blocking) -> None:
        self.b, self.dtype, self.block = Builder(), dtype, block

    def params(self, names: str, dtype: str) -> list[Term]:
        return [self.b.param(name, dtype) for name in names.split()]

    def stack(self, nbytes: int) -> Term:
        return self.b.call_for("ptr", "stack", nbytes)

    def entry(self, table: Term, position: Operand) -> Term:
        return self.b.load(table, self.b.term(position) * 8, "int64")

    def count(self, walk: Term) -> Term:
        return self.entry(walk, 1)

    def round_up(self, count: Term, unit: int) -> Term:
        return (count + (unit - 1)) / unit * unit

    def offset_at(self, walk: Term, position: Term) -> Term:
        b = self.b
        rest, offset = b.declare(position, "rest"), b.declare(b.term(0), "offset")
        outermost = self.entry(walk, 0) * 2
        with b.loop(2, outermost, 2, "axis") as axis:
            extent = self.entry(walk, axis)
            b.assign(offset, offset + rest % extent * self.entry(walk, axis + 1))
            b.assign(rest, rest / extent)
        return offset + rest * self.entry(walk, outermost + 1)

    def fill(self, table: Term, walk: Term, start: Term, count: Term, padded: Operand = 0, base: Operand = 0) -> None:
        """Write the offsets of `count` elements from `start`, and repeat the last up to `padded` entries.

        `base` is added to each.
        """
        b = self.b
        extent, stride = self.entry(walk, 2), self.entry(walk, 3)
        with b.loop(-(start % extent), count, extent, "run") as run:
            first = self.offset_at(walk, start + run) + base
            with b.loop(b.maximum(run, 0), b.minimum(run + extent, count)) as i:
                b.store(table, i * 8, first + (i - run) * stride)
        last = self.entry(table, count - 1)
        with b.loop(count, padded) as i:
            b.store(table, i * 8, last)

    def is_dense(self, table: Term, position: Operand, count: int) -> Term:
        """Whether `count` entries are the offsets of neighbouring elements."""
        b = self.b
        if count.bit_count() > 1:  # LLVM would compare such a vector lane by lane.
            most = 1 << count.bit_length() - 1
            return self.is_dense(table, position, most) & self.is_dense(table, b.term(position) + (count - most), most)
        offsets = b.load(table, b.term(position) * 8, "int64", count)
        return ~b.any(offsets.ne(self.entry(table, position) + b.ramp(count) * self.block.itemsize))

    def write(self) -> None:
        raise NotImplementedError
