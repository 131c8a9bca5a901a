"""Passes over flat code, in which every operand is a variable or a constant.

Each is a `Mutator`, and edits in place a function that nothing else refers to.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from tilewise import ir
from tilewise.ir import Const, Declare, Expr, For, If, InplaceMode, Let, Load, LoopKind, Op, Seq, Stmt, Var

_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
}
_NEUTRAL = {"add": 0, "mul": 1}
_UNROLLED = (LoopKind.UNROLLED, LoopKind.JAMMED)


class StatementPass(ir.Mutator):
    """Keeps sequences flat, so that a handler may return several statements, or none, as a `Seq`."""

    @ir.handles(Seq)
    def sequence(self, node: Seq, inplace: InplaceMode) -> Seq:
        node = self.apply_children(node, inplace)
        if not any(type(child) is Seq for child in node.body):
            return node
        return Seq([statement for child in node.body for statement in statements_of(child)])


class Simplify(StatementPass):
    """Fold index arithmetic, propagate constants and copies, and drop branches and loops that decide nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.mutable: set[Expr] = set()

    @ir.handles(Declare)
    def declare(self, node: Declare, inplace: InplaceMode) -> Declare:
        node = self.apply_children(node, inplace)
        self.mutable.add(node.var)
        return node

    @ir.handles(Let)
    def let(self, node: Let, inplace: InplaceMode) -> Stmt:
        node = self.apply_children(node, inplace)
        if isinstance(node.value, Const | Var) and node.value not in self.mutable:
            self.remap_set(node.var, node.value)
            return Seq([])
        return node

    @ir.handles(Op)
    def operation(self, node: Op, inplace: InplaceMode) -> Expr:
        return fold(self.apply_children(node, inplace))

    @ir.handles(If)
    def branch(self, node: If, inplace: InplaceMode) -> Stmt:
        condition = self.apply(node.condition)
        if isinstance(condition, Const):
            return self.apply((node.body if condition.value else node.orelse) or Seq([]))
        return self.apply_children(node, inplace)

    @ir.handles(For)
    def loop(self, node: For, inplace: InplaceMode) -> Stmt:
        match [self.apply(bound) for bound in (node.start, node.stop, node.step)]:
            case [Const(int(start)) as first, Const(int(stop)), Const(int(step))] if stop <= start + step:
                self.remap_set(node.var, first)
                return self.apply(node.body, inplace) if start < stop else Seq([])
        return self.apply_children(node, inplace)


def fold(node: Op) -> Expr:
    """Simplify a choice that is known, or one operation on scalar int64 operands, which is what indices are."""
    if node.op == "select" and isinstance(node.args[0], Const) and all(a.ty == node.ty for a in node.args[1:]):
        return node.args[1 if node.args[0].value else 2]
    if node.op not in _FOLDS or node.args[0].ty.dtype != "int64" or node.ty.lanes > 1:
        return node
    left, right = node.args
    if isinstance(left, Const) and isinstance(right, Const):
        value = _FOLDS[node.op](left.value, right.value)
        return Const(value, node.ty) if -(2**63) <= value < 2**63 else node
    for number, other in ((left, right), (right, left)):
        if isinstance(number, Const) and number.value == _NEUTRAL.get(node.op):
            return other
        if isinstance(number, Const) and node.op == "mul" and number.value == 0:
            return number
    return node


class Substitute(Simplify):
    """Copy code with some variables replaced. What the copy defines gets new variables, and it is simplified."""

    def __init__(self, replacements: Iterable[tuple[Var, Expr]], mutable: set[Expr], suffix: str) -> None:
        super().__init__()
        self.mutable, self.suffix = mutable, suffix
        for var, value in replacements:
            self.remap_set(var, value)

    def renew(self, var: Var) -> Var:
        fresh = Var(var.name + self.suffix, var.ty)
        self.remap_set(var, fresh)
        return fresh

    @ir.handles(Let)
    def let(self, node: Let, inplace: InplaceMode) -> Stmt:
        value = self.apply(node.value)
        if isinstance(value, Const | Var) and value not in self.mutable:
            self.remap_set(node.var, value)
            return Seq([])
        return Let(self.renew(node.var), value)

    @ir.handles(Declare, For, ir.Call)
    def definition(self, node: Declare | For | ir.Call, inplace: InplaceMode) -> Stmt:
        if node.var is not None:
            fresh = self.renew(node.var)
            if isinstance(node, Declare):
                self.mutable.add(fresh)
        return self.apply_children(node, InplaceMode.DISALLOW)


class LoopPass(StatementPass):
    """Moves and copies whole statements, so it need not look inside them. It notes which variables can change."""

    def __init__(self) -> None:
        super().__init__()
        self.mutable: set[Expr] = set()

    @ir.handles(Declare)
    def declare(self, node: Declare, inplace: InplaceMode) -> Declare:
        self.mutable.add(node.var)
        return node

    @ir.handles(Let)
    def let(self, node: Let, inplace: InplaceMode) -> Let:
        return node


class Unroll(LoopPass):
    """Unroll and jam: each statement of an unrolled loop is followed by its copies, also inside inner loops.

    That puts independent chains of arithmetic side by side. A value that is the same in every copy is made once.
    """

    @ir.handles(For)
    def loop(self, node: For, inplace: InplaceMode) -> Stmt:
        node = self.apply_children(node, inplace)
        match node:
            case For(var, Const(int(start)), Const(int(stop)), body, Const(int(step)), kind) if kind in _UNROLLED:
                copies = [
                    Substitute([(var, Const(i, var.ty))], self.mutable, f".{i}") for i in range(start, stop, step)
                ]
                return self._jam(body, copies, {var}, kind)
        return node

    def _jam(self, body: Stmt, copies: list[Substitute], varying: set[Expr], kind: LoopKind) -> Seq:
        result: list[Stmt] = []
        waiting: list[Stmt] = []

        def catch_up() -> None:
            result.extend(each for copy in copies[1:] for late in waiting for each in statements_of(copy.apply(late)))
            waiting.clear()

        for statement in statements_of(body):
            if isinstance(statement, Let) and varying.isdisjoint(operands_of(statement.value)):
                result.append(statement)
            elif isinstance(statement, For) and varying.isdisjoint((statement.start, statement.stop, statement.step)):
                catch_up()
                result.append(ir.replace(statement, body=self._jam(statement.body, copies, varying, kind)))
            else:
                if isinstance(statement, Let | Declare | ir.Call) and statement.var is not None:
                    varying.add(statement.var)
                result += statements_of(copies[0].apply(statement))
                waiting.append(statement)
                if kind is LoopKind.UNROLLED:
                    catch_up()
        catch_up()
        return Seq(result)


class Hoist(LoopPass):
    """Move values out of the loops that they do not depend on.

    Loads move only from the `constant` pointers, whose memory the function never writes. The caller vouches that
    such a load is in bounds even where its loop has no iterations.
    """

    def __init__(self, constant: Iterable[Expr]) -> None:
        super().__init__()
        self.constant = set(constant)

    @ir.handles(For)
    def loop(self, node: For, inplace: InplaceMode) -> Stmt:
        node = self.apply_children(node, inplace)
        inside: set[Expr] = {node.var}
        before: list[Stmt] = []
        body: list[Stmt] = []
        for statement in statements_of(node.body):
            if isinstance(statement, Let) and self._is_invariant(statement.value, inside):
                before.append(statement)
                continue
            if isinstance(statement, Let | ir.Call) and statement.var is not None:
                inside.add(statement.var)
            body.append(statement)
        if not before:
            return node
        if inplace is not InplaceMode.ALLOW:
            node = ir.replace(node)
        node.body = Seq(body)
        return Seq([*before, node])

    def _is_invariant(self, value: Expr, inside: set[Expr]) -> bool:
        if isinstance(value, Load) and value.source not in self.constant:
            return False
        operands = operands_of(value)
        return inside.isdisjoint(operands) and self.mutable.isdisjoint(operands)


def statements_of(node: Stmt) -> list[Stmt]:
    return node.body if isinstance(node, Seq) else [node]


def operands_of(value: Expr) -> Iterable[ir.Node]:
    if isinstance(value, Op):
        return value.args
    return ir.children(value) if isinstance(value, Load) else (value,)
