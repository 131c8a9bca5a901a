"""Turn the operations that rarely run into branches. Until this last pass they are values, which others can move."""

import functools
import operator
from collections.abc import Sequence
from typing import TypeGuard

from tilewise import ir
from tilewise.ir import InplaceMode, Let, Op, Seq, Stmt
from tilewise.ir.builder import Builder, Term
from tilewise.ir.code import RARELY
from tilewise.loops.passes import LoopPass, operands_of
from tilewise.loops.vector_math import REPAIRS
from tilewise.loops.vector_math.floats import Floats
from tilewise.target import Target


class BranchRarely(LoopPass):
    """Neighbours that are independent, as the copies of an unrolled loop are, share one branch."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.b = target, Builder()

    @ir.handles(Seq)
    def sequence(self, node: Seq, inplace: InplaceMode) -> Seq:
        node = self.apply_children(node, inplace)
        if not any(map(_is_rare, node.body)):
            return node
        self.b.statements, waiting = [], list[Let]()
        for statement in node.body:
            if not (_is_rare(statement) and {let.var for let in waiting}.isdisjoint(operands_of(statement.value))):
                self._branch(waiting)
                waiting = []
            if _is_rare(statement):
                waiting.append(statement)
            else:
                self.b.statements.append(statement)
        self._branch(waiting)
        return Seq(self.b.statements)

    def _branch(self, lets: Sequence[Let]) -> None:
        if not lets:
            return
        b = self.b
        ops = [let.value for let in lets if isinstance(let.value, Op)]
        masks = dict.fromkeys(op.args[0] for op in ops)
        widths = dict.fromkeys(mask.ty for mask in masks)
        tests = (functools.reduce(operator.or_, (Term(b, mask) for mask in masks if mask.ty is ty)) for ty in widths)
        slots = [b.declare(Term(b, op.args[1]).broadcast(op.ty.lanes)) for op in ops]
        with b.when(functools.reduce(operator.or_, map(b.any, tests)), rare=True):
            for op, slot in zip(ops, slots, strict=True):
                name, (mask, usual, *operands) = op.op.removeprefix(RARELY), (Term(b, arg) for arg in op.args)
                if name in REPAIRS:
                    special = REPAIRS[name](Floats(b, op.ty.dtype, self.target.fma), *operands)
                else:
                    special = b.op(name, *operands, ty=op.ty)
                b.assign(slot, b.select(mask, special, usual))
        b.statements += [Let(let.var, slot.expr) for let, slot in zip(lets, slots, strict=True)]


def _is_rare(statement: Stmt) -> TypeGuard[Let]:
    return type(statement) is Let and type(statement.value) is Op and statement.value.op.startswith(RARELY)
