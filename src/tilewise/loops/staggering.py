"""Software pipelining: a loop's formula is cut into stages, and each round runs every stage for another iteration.

Instructions that wait for a long chain of others fill the processor's queues, and keep it from seeing the next
iteration. In a stage they wait only for their own part of it. Every value is computed as before, so no bit changes.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilewise import ir
from tilewise.ir import Expr, For, InplaceMode, Let, Load, LoopKind, Op, Seq, Stmt, Var
from tilewise.ir.builder import Builder, Term
from tilewise.loops.passes import LoopPass, Substitute, operands_of, statements_of

_LATENCIES = {"bitcast": 0, "cast": 3, "mul": 3, "rint": 3, "muladd": 4, "look_up": 4, "div": 13, "sqrt": 18}
"""In cycles, roughly. Any other operation takes two."""
_SHORTEST_CHAIN, _SHORTEST_STAGE, _MOST_STAGES = 48, 14, 5
_SPARE_CARRIED = 4
"""So many values may cross the cuts beyond half of the registers. With more, LLVM stops interleaving the copies."""
_DETOUR_CYCLES = 2
"""How far a cut moves to carry one value less."""
_VALUE_CYCLES = 0.5
"""How much longer the longest stage may be, to carry or to repeat one value less."""
_MASK_WEIGHT = 3
"""LLVM may pack and unpack a mask that goes round a loop."""


class _Body(NamedTuple):
    """Every stage runs `common`, since an address or a load is cheaper to repeat than to carry.

    So may be the sum or the difference of two loaded values, of which `common` has so many `sums`.
    """

    statements: list[Stmt]
    common: list[Stmt]
    movable: dict[Var, Let]
    sums: int


class _Stages(NamedTuple):
    bodies: list[list[Stmt]]
    carried: list[list[Var]]
    """Across each cut."""
    cycles: float
    """Of the longest stage, with the price of the values."""


class Stagger(LoopPass):
    """Cut the body of each `STAGGERED` loop into stages, if it has a long chain and few values cross the cuts.

    The last stage has all the effects. The others first run some rounds without it, on ones until the first iteration
    reaches them. Only loads from the `constant` pointers may run early, and they are always those of some iteration.
    """

    def __init__(self, constant: Iterable[Expr], registers: int) -> None:
        super().__init__()
        self.constant, self.most_carried = set(constant), registers // 2 + _SPARE_CARRIED

    @ir.handles(For)
    def loop(self, node: For, inplace: InplaceMode) -> Stmt:
        node = self.apply_children(node, inplace)
        if node.kind is not LoopKind.STAGGERED:
            return node
        plain, repeating = (self._sorted(statements_of(node.body), with_sums) for with_sums in (False, True))
        ways = (_cut(body, self.most_carried) for body in ([plain, repeating] if repeating.sums else [plain]))
        stages = min(filter(None, ways), key=lambda way: way.cycles, default=None)
        return node if stages is None else self._staggered(node, stages)

    def _staggered(self, node: For, stages: _Stages) -> Stmt:
        b = Builder()
        start, stop, step = (Term(b, bound) for bound in (node.start, node.stop, node.step))

        def one(var: Var) -> Term:
            return b.declare(b.term(1, var.ty.dtype).broadcast(var.ty.lanes), "carried")

        def one_round(counters: list[Term]) -> None:
            """Of as many stages as there are counters."""
            copies = []
            for counter, given, body in zip(counters, [{}, *slots], stages.bodies, strict=False):
                values = [(var, b.let(slot.expr).expr) for var, slot in {node.var: counter, **given}.items()]
                copies.append(Substitute(values, self.mutable, f".{len(b.statements)}"))
                b.statements += statements_of(copies[-1].apply(Seq(body)))
            for copy, taken in zip(copies, slots, strict=False):
                for var, slot in taken.items():
                    b.assign(slot, Term(b, copy.apply(var)))
            for earlier, later in reversed([*itertools.pairwise(ahead)]):
                b.assign(later, earlier)
            b.assign(ahead[0], b.select((following := ahead[0] + step) < stop, following, ahead[0]))

        with b.when(start < stop):
            slots = [{var: one(var) for var in carried} for carried in stages.carried]
            ahead = [b.declare(start, "ahead") for _ in slots]
            with b.loop(0, len(slots)):
                one_round(ahead)
            with b.loop(start, stop, step) as counter:
                one_round([*ahead, counter])
        return Seq(b.statements)

    def _sorted(self, statements: list[Stmt], with_sums: bool) -> _Body:
        common: list[Stmt] = []
        movable: dict[Var, Let] = {}
        bound, sums = set[ir.Node](self.mutable), set[ir.Node]()
        for statement in statements:
            if isinstance(statement, Let) and self._may_run_early(value := statement.value, bound):
                is_cheap = isinstance(value, Load) or (value.ty.lanes == 1 and value.ty.dtype[0] != "f")
                is_sum = isinstance(value, Op) and value.op in ("add", "sub") and sums.isdisjoint(value.args)
                if (is_cheap or (with_sums and is_sum)) and movable.keys().isdisjoint(operands_of(value)):
                    common.append(statement)
                    sums.update([] if is_cheap else [statement.var])
                elif value.ty.dtype == "ptr":
                    bound.add(statement.var)
                else:
                    movable[statement.var] = statement
            elif (var := getattr(statement, "var", None)) is not None:
                bound.add(var)
        return _Body(statements, common, movable, len(sums))

    def _may_run_early(self, value: Expr, bound: set[ir.Node]) -> bool:
        """`bound` has the variables that depend on earlier iterations or on effects."""
        return bound.isdisjoint(operands_of(value)) and not (type(value) is Load and value.source not in self.constant)


def _cut(body: _Body, most_carried: int) -> _Stages | None:
    """A cut leaves the values of at least its height to the stage before it."""
    heights, last_uses = _heights(body.statements, body.movable)
    if (chain := max(heights.values(), default=0)) < _SHORTEST_CHAIN:
        return None
    # Only the first stage never works on made-up values.
    highest = min((height for var, height in heights.items() if _may_trap(body.movable[var].value)), default=chain)
    places = sorted({height for height in heights.values() if 0 < height <= highest})
    carried = {cut: [var for var in heights if last_uses[var] < cut <= heights[var]] for cut in places}
    weights = {cut: sum(_MASK_WEIGHT if var.ty.dtype == "bool" else 1 for var in carried[cut]) for cut in places}

    def near(mark: float) -> int:
        return min(reversed(places), key=lambda cut: abs(cut - mark) + _DETOUR_CYCLES * weights[cut])

    def weight(cuts: list[int]) -> int:
        return sum(weights[cut] for cut in cuts)

    def cycles(cuts: list[int]) -> float:
        longest = max(top - bottom for top, bottom in itertools.pairwise((chain, *cuts, 0)))
        return longest + _VALUE_CYCLES * (weight(cuts) + body.sums)

    counts = range(2, min(_MOST_STAGES, chain // _SHORTEST_STAGE) + 1) if places else ()
    options = (sorted({near(chain * n / count) for n in range(1, count)}, reverse=True) for count in counts)
    cuts = min((cuts for cuts in options if weight(cuts) <= most_carried), key=cycles, default=[])
    if cycles(cuts) >= chain:
        return None
    bodies, common = [list[Stmt]() for _ in range(len(cuts) + 1)], set(body.common)
    for statement in body.statements:
        if statement not in common:
            height = heights.get(statement.var, 0) if isinstance(statement, Let) else 0
            bodies[sum(height < cut for cut in cuts)].append(statement)
    return _Stages([_needed(body.common, own) + own for own in bodies], [carried[cut] for cut in cuts], cycles(cuts))


def _may_trap(value: Expr) -> bool:
    return type(value) is Load or (type(value) is Op and value.op in ("div", "rem") and value.ty.dtype[0] != "f")


def _needed(common: list[Stmt], own: list[Stmt]) -> list[Stmt]:
    used, needed = {operand for statement in own for operand in _operands(statement)}, list[Stmt]()
    for statement in reversed(common):
        if isinstance(statement, Let) and statement.var in used:
            used.update(_operands(statement))
            needed.append(statement)
    return needed[::-1]


def _operands(statement: Stmt) -> Iterable[ir.Node]:
    return operands_of(statement.value) if isinstance(statement, Let) else ir.walk(statement)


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
        for operand in _operands(statement):
            heights[operand] = max(heights.get(operand, 0), own + latency)
            if isinstance(operand, Var) and operand in movable:
                last_uses[operand] = min(last_uses.get(operand, own), own if var in movable else 0)
    return {var: heights[var] for var in movable if var in last_uses}, last_uses
