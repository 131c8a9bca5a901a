"""Complete a symmetric product, of which the matrix kernel has computed the lower triangle."""

from tilewise.ir.builder import Term
from tilewise.loops.matrix.walks import Walker

_SIDE = 32


class Mirror(Walker):
    """`mirror(result, batch, rows, columns)` takes a pointer and three walks."""

    def write(self) -> None:
        result, batch, rows, columns = self.params("result batch rows columns", "ptr")
        with self.b.loop(0, self.count(batch), name="batch") as item:
            self.mirror(self.b.offset(result, self.offset_at(batch, item)), rows, columns, self.count(rows))

    def mirror(self, result: Term, rows: Term, columns: Term, count: Term) -> None:
        """Copy the lower triangle to the upper, in squares that stay in cache."""
        b, side = self.b, _SIDE
        rows_i, columns_i, rows_j, columns_j = (self.stack(8 * side) for _ in range(4))
        with b.loop(0, count, side, "i0") as i0:
            high = b.minimum(count - i0, side)
            self.fill(rows_i, rows, i0, high)
            self.fill(columns_i, columns, i0, high)
            with b.loop(0, i0 + 1, side, "j0") as j0:
                wide = b.minimum(count - j0, side)
                self.fill(rows_j, rows, j0, wide)
                self.fill(columns_j, columns, j0, wide)
                with b.loop(0, high) as i:
                    row, column = b.offset(result, self.entry(rows_i, i)), b.offset(result, self.entry(columns_i, i))
                    with b.loop(0, b.minimum(i0 + i - j0, wide), name="j") as j:
                        b.store(column, self.entry(rows_j, j), b.load(row, self.entry(columns_j, j), self.dtype))
