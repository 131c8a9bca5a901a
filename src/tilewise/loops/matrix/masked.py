"""The loops around the kernel for a product with a mask: each strip stops where its columns or its depth end."""

import functools
import operator

from tilewise.ir.builder import Term
from tilewise.loops.matrix.multiply import MOST_STRIPS, Multiplier

UNEXAMINED, _FINITE, _NOT_FINITE = range(3)


class MaskedMultiplier(Multiplier):
    """After the arguments of `multiply` it takes these.

    - A walk of the rows and a number. Their sum is how many of a row's columns are needed.
    - Null, or else it looks for zeros at the end of each sweep of the rows, which must be contiguous. It leaves them
      out only if the panels are finite, since otherwise they would give NaN. This points to a word that says whether
      they are. Packing makes it `UNEXAMINED`, and threads that share the panels all come to the same verdict.
    """

    def further_params(self) -> None:
        b = self.b
        self.limits_walk, self.first_limit = b.param("limits", "ptr"), b.param("first_limit", "int64")
        self.verdict = b.param("verdict", "ptr")
        self.limits = self.stack(8 * MOST_STRIPS * self.block.rows)

    def tabulate_rows(self, first: Term, count: Term, padded: Term) -> None:
        super().tabulate_rows(first, count, padded)
        self.fill(self.limits, self.limits_walk, first, count, padded, base=self.first_limit - self.first_column)

    def extents(self, i: Term, wide: Term) -> tuple[Term, Term]:
        b, block = self.b, self.block
        limit = functools.reduce(b.maximum, (self.entry(self.limits, i + row) for row in range(block.rows)), b.term(1))
        deep = b.declare(self.deep, "deep")
        with b.when(self.verdict.cast("int64").ne(0)):
            self.drop_zeros(deep, i)
            with b.when(deep < self.deep):
                b.assign(deep, b.select(self.are_panels_finite(), deep, self.deep))
        return b.minimum(wide, limit), deep + 0

    def drop_zeros(self, deep: Term, i: Term) -> None:
        """Lower `deep`, a vector at a time, while all rows of the strip end in zeros."""
        b, block = self.b, self.block
        rows = [b.offset(self.source, self.entry(self.source_rows, i + row)) for row in range(block.rows)]
        more = b.declare(deep >= block.lanes, "more")
        with b.repeat(more):
            lower = deep - block.lanes
            nonzero = (b.load(row, lower * block.itemsize, self.dtype, block.lanes).ne(0) for row in rows)
            are_zero = ~b.any(functools.reduce(operator.or_, nonzero))
            b.assign(more, are_zero & (lower >= block.lanes))
            b.assign(deep, b.select(are_zero, lower, deep))

    def are_panels_finite(self) -> Term:
        b, block, unsigned = self.b, self.block, f"uint{8 * self.block.itemsize}"
        verdict = b.declare(b.call_for("int64", "load_acquire", self.verdict), "verdict")
        with b.when(verdict.eq(UNEXAMINED)):
            bits = b.declare(b.term(0, unsigned).broadcast(block.lanes), "bits")
            with b.loop(0, self.packed_count, block.lanes) as n:
                vector = b.load(self.panels, n * block.itemsize, self.dtype, block.lanes)
                b.assign(bits, bits | (vector - vector).bitcast(unsigned))
            b.assign(verdict, b.select(b.any(bits.ne(0)), b.term(_NOT_FINITE), _FINITE))
            b.store(self.verdict, 0, verdict)
        return verdict.eq(_FINITE)
