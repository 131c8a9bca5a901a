"""Software pipelining: each round of a loop starts the next iteration's formula, and then finishes its own.

Instructions that wait for a long chain of others fill the processor's queues, and keep it from seeing the next
iteration. Cutting the chain in two halves their wait. Every value is computed as before, so no bit changes.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilewise import ir
from tilewise.ir import Expr, For, InplaceMode, Let, Load, LoopKind, Op, Seq, Stmt, Var
from tilewise.ir.builder import Builder, Term
from tilewise.loops.passes import LoopPass, Substitute, operands_of, statements_of

_LATENCIES = {"bitcast": 0, "cast": 3, "mul": 3, "rint": 3, "muladd": 4, "div": 13, "sqrt": 18}
"""In cycles, roughly. Any other operation takes two."""
_SHORTEST_CHAIN = 48
_OFF_CENTRE = 0.2
"""The cut may lie this share of the chain from its middle, where that leaves fewer values to carry."""
_MOST_CARRIED = 12
_MASK_WEIGHT = 3
"""LLVM may pack and unpack a mask that goes round a loop."""


class _Halves(NamedTuple):
    """Both halves run `common`, since an address or a load is cheaper to repeat than to carry."""

    common: list[Stmt]
    first: list[Stmt]
    second: list[Stmt]
    carried: list[Var]


class Stagger(LoopPass):
    """Cut the body of each `STAGGERED` loop in two, if it has a long chain and few values cross the cut.

    Only loads from the `constant` pointers may run early. They are always those of some iteration, and so in bounds.
    """

    def __init__(self, constant: Iterable[Expr]) -> None:
        super().__init__()
        self.constant = set(constant)

    @ir.handles(For)
    def loop(self, node: For, inplace: InplaceMode) -> Stmt:
        node = self.apply_children(node, inplace)
        if node.kind is not LoopKind.STAGGERED or (halves := self._halves(statements_of(node.body))) is None:
            return node
        b = Builder()
        start, stop, step = (Term(b, bound) for bound in (node.start, node.stop, node.step))

        def run(half: list[Stmt], counter: Term, given: Iterable[tuple[Var, Expr]] = ()) -> Substitute:
            copy = Substitute([(node.var, counter.expr), *given], self.mutable, f".{len(b.statements)}")
            b.statements += statements_of(copy.apply(Seq(halves.common + half)))
            return copy

        with b.when(start < stop):
            begun = run(halves.first, start)
            slots = {var: b.declare(Term(b, begun.apply(var)), "carried") for var in halves.carried}
            with b.loop(start, stop, step) as counter:
                own = [(var, b.let(slot.expr).expr) for var, slot in slots.items()]
                begun = run(halves.first, b.select((following := counter + step) < stop, following, counter))
                run(halves.second, counter, own)
                for var, slot in slots.items():
                    b.assign(slot, Term(b, begun.apply(var)))
        return Seq(b.statements)

    def _halves(self, body: list[Stmt]) -> _Halves | None:
        common: list[Stmt] = []
        movable: dict[Var, Let] = {}
        bound: set[ir.Node] = set(self.mutable)
        for statement in body:
            if isinstance(statement, Let) and self._may_run_early(statement.value, bound):
                is_cheap = isinstance(statement.value, Load) or _is_index(statement.var)
                if is_cheap and movable.keys().isdisjoint(operands_of(statement.value)):
                    common.append(statement)
                else:
                    movable[statement.var] = statement
            elif (var := getattr(statement, "var", None)) is not None:
                bound.add(var)
        heights, last_uses = _heights(body, movable)
        chain = max(heights.values(), default=0)
        if chain < _SHORTEST_CHAIN:
            return None

        def carried(cut: int) -> list[Var]:
            return [var for var, height in heights.items() if last_uses[var] <= cut < height]

        def weight(cut: int) -> int:
            return sum(_MASK_WEIGHT if var.ty.dtype == "bool" else 1 for var in carried(cut))

        cuts = range(round(chain * (0.5 - _OFF_CENTRE)), round(chain * (0.5 + _OFF_CENTRE)) + 1)
        cut = min(cuts, key=lambda cut: (weight(cut), abs(2 * cut - chain)))
        if weight(cut) > _MOST_CARRIED:
            return None
        first: list[Stmt] = [let for var, let in movable.items() if heights.get(var, 0) > cut]
        placed = {*common, *first}
        return _Halves(common, first, [statement for statement in body if statement not in placed], carried(cut))

    def _may_run_early(self, value: Expr, bound: set[ir.Node]) -> bool:
        """`bound` has the variables that depend on earlier iterations or on effects."""
        return bound.isdisjoint(operands_of(value)) and not (type(value) is Load and value.source not in self.constant)


def _is_index(var: Var) -> bool:
    return var.ty.lanes == 1 and var.ty.dtype in ("int64", "ptr")


def _heights(body: list[Stmt], movable: Mapping[Var, Let]) -> tuple[dict[Var, int], dict[Var, int]]:
    """For each movable value that is used, the cycles from it to the end of the iteration, and from its last use.

    A use that cannot move counts as at the very end.
    """
    heights: dict[ir.Node, int] = {}
    last_uses: dict[Var, int] = {}
    for statement in reversed(body):
        var, value = getattr(statement, "var", statement), statement.value if isinstance(statement, Let) else None
        own = heights.get(var, 0)
        latency = _LATENCIES.get(value.op, 2) if isinstance(value, Op) else 0
        for operand in ir.walk(statement) if value is None else operands_of(value):
            heights[operand] = max(heights.get(operand, 0), own + latency)
            if isinstance(operand, Var) and operand in movable:
                last_uses[operand] = min(last_uses.get(operand, own), own if var in movable else 0)
    return {var: heights[var] for var in movable if var in last_uses}, last_uses
