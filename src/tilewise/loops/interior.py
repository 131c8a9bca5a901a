"""Write the code that finds where tests of position have given answers: the bounds of the parts of a split loop."""

from collections.abc import Iterator

from tilewise.graph.nodes import Element, Literal
from tilewise.ir.builder import Term
from tilewise.loops.memory import Memory, Point
from tilewise.loops.operands import Answer, Fetch
from tilewise.loops.splitting import Case


def interior(memory: Memory, point: Point, case: Case, bounds: tuple[Term, Term], width: int) -> tuple[Term, Term]:
    """Where a case holds within the bounds of the vector's loop: from a whole vector on, in whole rounds of `width`."""
    b, (first, stop), (start, end) = memory.b, bounds, bounds
    for answer in case:
        for margin, step in _margins(memory, point, answer):
            if step > 0:
                start = b.maximum(start, (step - 1 - margin) / step)
            elif step < 0:
                end = b.minimum(end, (margin - step) / -step)
            else:
                end = b.select(margin < 0, first, end)
    start = b.minimum(start + ((memory.lead(point) - start) & (memory.lanes - 1)), stop)
    return start, start + (b.maximum(end - start, 0) & -width)


def holds(memory: Memory, point: Point, case: Case) -> Term:
    """Of tests that depend only on the open loops."""
    found = memory.b.term(True, "bool")
    for answer in case:
        for margin, _ in _margins(memory, point, answer):
            found &= margin >= 0
    return found


def _margins(memory: Memory, point: Point, answer: Answer) -> Iterator[tuple[Term, int]]:
    """The answer is right where each `margin + step * counter` is not negative, throughout the loops further in."""
    b, (position, bound) = memory.b, answer.test.args
    assert isinstance(position, Fetch)
    address, extent = memory.kernel.addresses[position.number], _constant(memory, bound)
    least = most = memory.bases[position.number] + memory.offset(position.number, 1, point)[0]
    for stride, length in [*zip(address.strides, memory.extents, strict=True)][len(point.counters) + 1 :]:
        if stride is not None:
            reach = memory.strides[stride] * (length - 1)
            least, most = least + b.minimum(reach, 0), most + b.maximum(reach, 0)
    if answer.side >= 0:
        yield least - extent if answer.side else least, address.step
    if answer.side <= 0:
        yield -1 - most if answer.side else extent - 1 - most, -address.step


def _constant(memory: Memory, element: Element) -> Term:
    assert isinstance(element, Fetch | Literal)
    return memory.bases[element.number] if isinstance(element, Fetch) else memory.b.term(element.value)
