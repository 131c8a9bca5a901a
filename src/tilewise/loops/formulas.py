"""Write the code that evaluates a kernel's formulas at one point."""

import functools

from tilewise import ir
from tilewise.graph.nodes import Apply, Element, Literal
from tilewise.graph.scalar import OPS
from tilewise.ir.builder import Builder, Term
from tilewise.loops.binding import Choice
from tilewise.loops.branches import Arm, by_arm
from tilewise.loops.division import divided, divided_together, forgiven, worth_multiplying, worth_sharing
from tilewise.loops.kernel import Kernel
from tilewise.loops.memory import Memory, Point, lanes_of
from tilewise.loops.operands import Division, Fetch
from tilewise.loops.splitting import Case
from tilewise.loops.vector_math.floats import Floats
from tilewise.target import Target

Known = dict[ir.Node, Term]


def _outcomes(point: Point) -> dict[Element, bool]:
    return {answer.test: not answer.side for answer in point.answers}


class Formulas:
    def __init__(self, b: Builder, kernel: Kernel, memory: Memory, target: Target) -> None:
        self.b, self.kernel, self.memory, self.lanes = b, kernel, memory, kernel.lanes
        self.forgiven = forgiven([*kernel.formulas, *filter(None, [kernel.choice])])
        self.multiplied = worth_multiplying(kernel.formulas, self.forgiven) if target.fma and self.lanes > 1 else set()
        self.arms = by_arm(kernel.formulas)
        self.wide: set[ir.Node] = set()
        """The nodes that differ from lane to lane."""
        for node in ir.walk((kernel.formulas, kernel.choice)):
            if (type(node) is Fetch and memory.has_lanes(node.number)) or not self.wide.isdisjoint(ir.children(node)):
                self.wide.add(node)
        # Sharing a reciprocal lengthens the chain, which only a staggered loop can afford.
        self.shared = worth_sharing(kernel.formulas, self.steady()) if target.fma and kernel.staggered else {}

    def steady(self) -> set[Element]:
        """The plain formulas that are the same in every lane, or else all through the innermost loop."""
        kernel, steady, moving = self.kernel, set[Element](), set[ir.Node]()
        lanes_move = kernel.vector == kernel.kept + kernel.reduced - 1
        for node in ir.walk(kernel.formulas):
            match node:
                case Fetch(number, _, _, None, ()):
                    if kernel.addresses[number].strides[-1] is not None or (lanes_move and node in self.wide):
                        moving.add(node)
                case Apply(op, args) if op != "where" and steady.issuperset(args):
                    if not moving.isdisjoint(args):
                        moving.add(node)
                case Literal():
                    pass
                case _:
                    continue
            if not (node in moving and node in self.wide):
                steady.add(node)
        return steady

    def values(self, point: Point) -> Known:
        known: Known = {}
        self.define(self.arms[None], known, point)
        return known

    def of_choice(self, choice: Choice, point: Point) -> Known:
        known: Known = {}
        self.define(list(ir.walk(ir.children(choice))), known, point)
        return known

    def accumulate(self, total: Term, term: Element, known: Known) -> Term:
        if isinstance(term, Apply) and term.op in ("multiply", "square") and term.dtype[0] == "f":
            return self.b.muladd(known[term.args[0]], known[term.args[-1]], total)
        return OPS["accumulate"].emit(self.b, total, known[term])

    def define(self, nodes: list[ir.Node], known: Known, point: Point, true: frozenset[Element] = frozenset()) -> None:
        """Add the values of some nodes to `known`, in a branch where some conditions are `true`."""
        answers = _outcomes(point)
        for node in nodes:
            match node:
                case _ if node in known:
                    pass
                case Apply() if node in answers:
                    known[node] = self.b.term(answers[node], "bool")
                case Apply("where", (test, *_) as args) if test in answers:
                    number = 1 if answers[test] else 2
                    self.define(self.arms.get((node, number), []), known, point, true)
                    known[node] = known[args[number]]
                case Literal(value, dtype):
                    known[node] = self.b.term(value, dtype)
                case Fetch(number, dtype, False):
                    known[node] = self.memory.position(number, dtype, point)
                case Fetch():
                    known[node] = self.fetch(node, known, point, true)
                case Division(dividend, divisor, remainder):
                    known[node] = known[dividend] % divisor if remainder else known[dividend] / divisor
                case Apply("cast", (operand,), dtype):
                    known[node] = known[operand].cast(dtype)
                case Apply("divide", (dividend, Literal(divisor)), dtype) if node in self.multiplied:
                    f = Floats(self.b, dtype, fma=True)
                    known[node] = divided(f, known[dividend], divisor, node in self.forgiven)
                case Apply("divide", (_, divisor), dtype) if node in self.shared and known[divisor].lanes > 1:
                    group = self.shared[node]
                    dividends = tuple(each.args[0] for each in group)
                    self.define(list(ir.walk(dividends)), known, point, true)
                    f, terms = Floats(self.b, dtype, fma=True), [known[each] for each in dividends]
                    known.update(zip(group, divided_together(f, terms, known[divisor]), strict=True))
                case Apply("accumulate", (total, term)):
                    known[node] = self.accumulate(known[total], term, known)
                case Apply("where", (test, _, _)):
                    chosen, otherwise = (self.arm((node, number), known, point, true) for number in (1, 2))
                    known[node] = self.b.select(known[test], chosen, otherwise)
                case Apply(op, args):
                    known[node] = OPS[op].emit(self.b, *(known[arg] for arg in args))

    def relevant(self, case: Case, point: Point) -> Case:
        """The answers that matter at a point, in the pieces that it may be in."""
        answers, asked = _outcomes(point.knowing(case)), set[ir.Node]()
        pending: list[ir.Node] = [*self.kernel.formulas]
        while pending:
            if (node := pending.pop()) not in asked:
                asked.add(node)
                match node:
                    case Apply("where", (test, chosen, otherwise)) if test in answers:
                        pending += [test, chosen if answers[test] else otherwise]
                    case _:
                        pending += ir.children(node)
        return tuple(answer for answer in case if answer.test in asked)

    def arm(self, arm: Arm, known: Known, point: Point, true: frozenset[Element]) -> Term:
        """One choice of a `where`, computed only if some lane takes it."""
        b, (node, number) = self.b, arm
        test, choice = node.args[0], node.args[number]
        if arm not in self.arms:
            return known[choice]
        result, inside = self.variable_for(choice), dict(known)
        with b.when(b.any(known[test] if number == 1 else ~known[test])):
            self.define(self.arms[arm], inside, point, true | {test} if number == 1 and test not in self.wide else true)
            b.assign(result, inside[choice])
        return result

    def variable_for(self, node: Element) -> Term:
        return self.b.declare(self.b.term(0, node.dtype).broadcast(self.lanes if node in self.wide else 1))

    def fetch(self, node: Fetch, known: Known, point: Point, true: frozenset[Element]) -> Term:
        if node.shift is not None and known[node.shift].lanes > 1 and not node.guards and point.mask is None:
            return self.gather(node, node.shift, known, point)
        b, answers = self.b, _outcomes(point)
        if not all(answers.get(guard, True) for guard in node.guards):
            return b.term(0, node.dtype)
        guards = [guard for guard in node.guards if guard not in true and guard not in answers]
        shift = None if node.shift is None else known[node.shift]
        masks = [known[guard] for guard in guards if guard in self.wide]
        tests = [known[guard] for guard in guards if guard not in self.wide]
        if point.interior is not None and answers.keys() & node.guards and not self.memory.has_lanes(node.number):
            tests.append(point.interior)  # Or it could be hoisted out of an interior that is empty.
        if not tests:
            return self.memory.load(node.number, node.dtype, point, shift, masks)
        result = self.variable_for(node)
        with b.when(functools.reduce(Term.__and__, tests)):
            b.assign(result, self.memory.load(node.number, node.dtype, point, shift, masks))
        return result

    def gather(self, node: Fetch, shift: Element, known: Known, point: Point) -> Term:
        """Lane by lane, which on Zen is faster than the gather instruction."""
        shifts = (self.of_lane(shift, lane, known, point) for lane in range(self.lanes))
        lanes = [self.memory.load_lane(node.number, node.dtype, point, *each) for each in enumerate(shifts)]
        return self.b.op("vector", *lanes, ty=ir.PrimType(node.dtype, self.lanes))

    def of_lane(self, shift: Element, lane: int, known: Known, point: Point) -> Term:
        """A position that lies in memory is quicker to load again than to take out of its vector."""
        match shift:
            case _ if known[shift].lanes == 1:
                return known[shift]
            case Apply("add" | "multiply" as op, args):
                return OPS[op].emit(self.b, *(self.of_lane(arg, lane, known, point) for arg in args))
            case Apply("cast", (operand,), dtype):
                return self.of_lane(operand, lane, known, point).cast(dtype)
            case Fetch(number, dtype, True, None, ()):
                return self.memory.load_lane(number, dtype, point, lane)
        return lanes_of(self.b, known[shift], lane, 1)
