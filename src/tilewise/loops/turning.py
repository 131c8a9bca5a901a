"""Turn an operand that lies across a fused loop, as a transpose does, so that the loop loads whole vectors of it.

A few rows at a time go into a buffer on the stack, in squares that are transposed in registers. So each cache line is
read once and whole, where a gather would come back for every element. The loop's own order stays as it is.
"""

from typing import NamedTuple

from tilewise import ir
from tilewise.graph.nodes import Fold, Shape
from tilewise.ir.builder import Builder, Term
from tilewise.loops.operands import Fetch
from tilewise.schedule.layout import Access
from tilewise.schedule.sizing import product
from tilewise.target import LINE_BYTES, Target

_LINES_AHEAD = 2
_LARGEST_SQUARE = 8
_MOST_ROWS, _MOST_OPERANDS = 16, 6
_STACK_BYTES = 48 * 2**10


def worth_turning(folds: tuple[Fold, ...], accesses: list[Access], loops: list[list[int]], extents: Shape) -> list[int]:
    """The numbers of the operands to turn, given the axes of the two innermost `loops`."""
    (across, along), (rows, columns) = (axes[-1] for axes in loops), (product(extents, axes) for axes in loops)
    # With a guard, only some of the tile may be read.
    plain = (n.number for n in ir.walk(folds) if type(n) is Fetch and n.memory and n.shift is None and not n.guards)
    found = [
        number
        for number in sorted(plain)
        if (each := accesses[number]).strides[across] == each.itemsize
        and each.is_gather(along)
        and not each.step(along)
        and rows >= _height(each.itemsize)
        and columns >= _LARGEST_SQUARE
    ][:_MOST_OPERANDS]
    while any(columns * accesses[n].itemsize > _pitch(accesses[n].itemsize, len(found)) for n in found):
        found.pop()
    return found


def _height(itemsize: int) -> int:
    return min(LINE_BYTES // itemsize, _MOST_ROWS)


def _pitch(itemsize: int, count: int) -> int:
    """The bytes of a row, where `count` buffers share the room. An odd number of lines does not alias."""
    return ((_STACK_BYTES // (count * _height(itemsize) * LINE_BYTES) - 1) | 1) * LINE_BYTES


def transposed(b: Builder, vectors: list[Term]) -> list[Term]:
    """Swap the off-diagonal blocks of each size in turn."""
    lanes = size = len(vectors)
    while size := size // 2:
        upper = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
        lower = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
        vectors = [b.shuffle(vectors[i & ~size], vectors[i | size], lower if i & size else upper) for i in range(lanes)]
    return vectors


class Across(NamedTuple):
    """`rows` by `columns` elements from `start`. A column is contiguous, and they are `stride` bytes apart."""

    start: Term
    stride: Term
    rows: Term
    columns: Term


class Turner:
    """The buffer of one operand, in a kernel that turns `count` of them."""

    def __init__(self, b: Builder, itemsize: int, count: int, target: Target) -> None:
        self.b, self.itemsize, self.dtype = b, itemsize, f"uint{8 * itemsize}"
        self.height, self.pitch = _height(itemsize), _pitch(itemsize, count)
        self.side = min(_LARGEST_SQUARE, target.vector_bytes // itemsize)
        self.buffer = b.call_for("ptr", "stack", self.height * self.pitch)

    def row(self, source: Across, row: Term, refill: Term) -> Term:
        """Where a row lies in the buffer. Ask for every row in order, and with `refill` the first time."""
        b, size = self.b, self.itemsize
        first = b.maximum(b.minimum(row & -self.height, source.rows - self.height), 0)  # The last lots overlap.
        with b.when(refill & (row & (self.height - 1)).eq(0)):
            start = b.offset(source.start, first * size)
            high = b.minimum(source.rows, self.height)
            with b.when((source.rows >= self.height) & (source.columns >= self.side)):
                self._by_squares(source._replace(start=start))
            with b.otherwise(), b.loop(0, source.columns, name="j") as j, b.loop(0, high) as i:
                b.store(self.buffer, i * self.pitch + j * size, b.load(start, j * source.stride + i * size, self.dtype))
        return b.offset(self.buffer, (row - first) * self.pitch)

    def _by_squares(self, source: Across) -> None:
        b, side, size = self.b, self.side, self.itemsize
        with b.loop(0, source.columns, side, "j") as counter:
            j = b.minimum(counter, source.columns - side)
            columns = [b.offset(source.start, (j + n) * source.stride) for n in range(side)]
            for column in columns:
                b.call("prefetch_l2", b.offset(column, _LINES_AHEAD * LINE_BYTES))
            target = b.offset(self.buffer, j * size)
            for i in range(0, self.height, side):
                square = transposed(b, [b.load(column, i * size, self.dtype, side) for column in columns])
                for n, vector in enumerate(square):
                    b.store(target, (i + n) * self.pitch, vector)
