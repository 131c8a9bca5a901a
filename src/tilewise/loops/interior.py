"""Find the interior of a row: where every test of position has its usual answer, so that the code can leave it out.

A padded or rolled array then costs what a plain slice does, except on its rim.
"""

from collections.abc import Iterator

from tilewise.graph.nodes import Element, Literal
from tilewise.ir.builder import Term
from tilewise.loops.memory import Memory, Point
from tilewise.loops.operands import Answer, Fetch


def interior(memory: Memory, point: Point, first: Term, stop: Term, width: int) -> tuple[Term, Term]:
    """Where it starts and ends between `first` and `stop`: on a whole vector, and whole rounds of `width` later."""
    b, start, end = memory.b, first, stop
    for usual in memory.kernel.usual:
        for margin, step in _margins(memory, point, usual):
            if step > 0:
                start = b.maximum(start, (step - 1 - margin) / step)
            elif step < 0:
                end = b.minimum(end, (margin - step) / -step)
            else:
                end = b.select(margin < 0, first, end)
    start = b.minimum((start + (memory.lanes - 1)) & -memory.lanes, stop)
    return start, start + (b.maximum(end - start, 0) & -width)


def _margins(memory: Memory, point: Point, usual: Answer) -> Iterator[tuple[Term, int]]:
    """The answer is the usual one where each `margin + step * counter` is not negative, throughout the inner loops."""
    b, (position, bound) = memory.b, usual.test.args
    assert isinstance(position, Fetch)
    address, extent = memory.kernel.addresses[position.number], _constant(memory, bound)
    least = most = memory.bases[position.number] + memory.offset(position.number, 1, point)[0]
    for stride, length in [*zip(address.strides, memory.extents, strict=True)][len(point.counters) + 1 :]:
        if stride is not None:
            reach = memory.strides[stride] * (length - 1)
            least, most = least + b.minimum(reach, 0), most + b.maximum(reach, 0)
    if usual.side >= 0:
        yield least - extent if usual.side else least, address.step
    if usual.side <= 0:
        yield -1 - most if usual.side else extent - 1 - most, -address.step


def _constant(memory: Memory, element: Element) -> Term:
    assert isinstance(element, Fetch | Literal)
    return memory.bases[element.number] if isinstance(element, Fetch) else memory.b.term(element.value)
