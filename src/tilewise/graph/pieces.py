"""Arrays made of pieces: a write to a region, and concatenation. Padding is either.

Each is a map that chooses by position, and reads each piece through clamped indices. So it fuses and tiles like any
other map, and the code skips the pieces that a vector does not touch.
"""

from collections.abc import Sequence

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import build, conditions, nodes
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Iota, Literal
from tilewise.graph.view import View

_RIM_VECTORS = 8
"""What a row's first vector and those after its last whole round count as, with their masked loads."""


def update(old: View, box: Sequence[range], new: View, location: Location | None = None) -> View:
    """`old` with `new` at the positions `box`, which has a range for each axis. `new` has the box's shape."""
    if not new.size:
        return old
    index, tests = [], []
    for variable, positions in zip(ix.axes(old.shape), box, strict=True):
        step = abs(positions.step) if len(positions) > 1 else 1
        distance = (variable - positions.start) * (1 if positions.step > 0 else -1)
        index.append(ix.clamp(distance // step, len(positions)))
        tests += [conditions.within(distance // step, len(positions)), conditions.within(distance % step, 1)]
    body = build.untangled(new, location).reindex(old.shape, index).element
    # One test inside another, so that those of the outer axes are made once for a whole row.
    for test in reversed(tests):
        body = _choose(test, body, old.element)
    return new if new.shape == old.shape and body is new.element else build.tabulate(View(old.shape, body), location)


def concatenate(views: Sequence[View], axis: int, location: Location | None = None) -> View:
    """Halves are joined, so that an element of any of `n` pieces is found by `log n` tests."""
    shape = (*views[0].shape[:axis], sum(view.shape[axis] for view in views), *views[0].shape[axis + 1 :])
    if 0 in shape:
        return View.empty(shape, views[0].dtype)
    views = [view for view in views if view.size]
    if len(views) == 1:
        return views[0]
    first, second = (concatenate(half, axis, location) for half in (views[: len(views) // 2], views[len(views) // 2 :]))
    variables = ix.axes(shape)

    def placed(view: View, start: int) -> Element:
        position = ix.clamp(variables[axis] - start, view.shape[axis])
        return (
            build.untangled(view, location)
            .reindex(shape, (*variables[:axis], position, *variables[axis + 1 :]))
            .element
        )

    split = first.shape[axis]
    body = _choose(conditions.within(variables[axis], split), placed(first, 0), placed(second, split))
    return build.tabulate(View(shape, body), location)


def shares(elements: tuple[Element, ...], vector: int | None = None, lanes: int = 1) -> dict[ir.Node, float]:
    """About how much of the iteration space needs each node of some formulas, if not all of it.

    With `lanes` along the axis `vector`, a piece is needed by every vector that touches it. A test that
    only a rim answers otherwise is made only there, and so is the choice.
    """
    formula = list(nodes.formula(elements))
    if not any(type(node) is Iota and node.dtype[0] == "u" for node in formula):
        return {}
    found: dict[ir.Node, float] = dict.fromkeys(elements, 1.0)
    for node in reversed(formula):
        match node:
            case Apply("where", args) if test := conditions.as_within(args[0]):
                position, extent = test
                low, high = ix.bounds(position)
                inside, total = max(min(high + 1, extent) - max(low, 0), 0), high - low + 1
                spread = (lanes - 1) * (vector in ix.positions(position))
                for arm, count in zip(args[1:], (inside, total - inside), strict=True):
                    found[arm] = min(found.get(arm, 0) + found[node] * min((count + spread) / total, 1), 1)
                if conditions.usual_side(position, extent) is not None:
                    found[node] *= min((min(inside, total - inside) + _RIM_VECTORS * spread) / total, 1)
                found[args[0]] = max(found.get(args[0], 0), found[node])
            case Apply(_, args):
                found.update({arg: max(found.get(arg, 0), found[node]) for arg in args})
    return found


def _choose(test: Element, inside: Element, outside: Element) -> Element:
    if isinstance(test, Literal):
        return inside if test.value else outside
    return inside if inside is outside else Apply("where", (test, inside, outside), inside.dtype)
