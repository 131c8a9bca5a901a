"""Write code with Python's operators and `with` blocks.

Each operation becomes one `Let` in the innermost open block, so the result is flat and in order. A Python number
takes the dtype of the term it meets.

>>> from tilewise import ir
>>> b = Builder()
>>> x = b.param("x", "float32")
>>> y = b.select(x < 0, -x, x * 2)
>>> [let.value.op for let in b.function("f").body.body]
['lt', 'neg', 'mul', 'select']
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tilewise.ir.code import (
    Address,
    Assign,
    Call,
    Const,
    Declare,
    For,
    Function,
    If,
    Let,
    Load,
    LoopKind,
    Op,
    Return,
    Seq,
    Stmt,
    Store,
    While,
)
from tilewise.ir.variables import Expr, PrimType, Var

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


def _forward(op: str) -> Callable[[Term, Operand], Term]:
    return lambda self, other: self.builder.op(op, self, other)


def _reflected(op: str) -> Callable[[Term, Operand], Term]:
    return lambda self, other: self.builder.op(op, other, self)


class Term:
    """A variable or constant of the code being built. On integers `/` and `%` truncate, as in C."""

    __slots__ = ("builder", "expr")

    def __init__(self, builder: Builder, expr: Expr) -> None:
        self.builder = builder
        self.expr = expr

    @property
    def dtype(self) -> str:
        return self.expr.ty.dtype

    @property
    def lanes(self) -> int:
        return self.expr.ty.lanes

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __mod__ = _forward("rem")
    __and__, __or__, __xor__ = _forward("and"), _forward("or"), _forward("xor")
    __lshift__, __rshift__ = _forward("shl"), _forward("shr")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")
    eq, ne = _forward("eq"), _forward("ne")

    def __neg__(self) -> Term:
        return self.builder.op("neg", self)

    def __invert__(self) -> Term:
        return self.builder.op("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value while code is being built: use Builder.select or Builder.when")

    def cast(self, dtype: str) -> Term:
        """The same number in another dtype, converted as C does."""
        return self if dtype == self.dtype else self.builder.op("cast", self, ty=PrimType(dtype, self.lanes))

    def bitcast(self, dtype: str) -> Term:
        """The same bits in another dtype of the same width."""
        return self.builder.op("bitcast", self, ty=PrimType(dtype, self.lanes))

    def broadcast(self, lanes: int) -> Term:
        return self if lanes == self.lanes else self.builder.op("broadcast", self, ty=PrimType(self.dtype, lanes))


Operand = Term | bool | int | float


class Builder:
    """Collects parameters and statements."""

    def __init__(self) -> None:
        self.params: list[Var] = []
        self.statements: list[Stmt] = []
        self._count = 0

    def function(self, name: str, returns: str | None = None) -> Function:
        """Hand over what was built. The builder keeps no statement, so that passes may edit them in place."""
        body, self.statements = Seq(self.statements), []
        return Function(name, tuple(self.params), body, None if returns is None else PrimType(returns))

    def param(self, name: str, dtype: str) -> Term:
        self.params.append(Var(name, dtype))
        return Term(self, self.params[-1])

    def term(self, operand: Operand, dtype: str = "int64") -> Term:
        """A term as it is, or a number as a constant of `dtype`."""
        if isinstance(operand, Term):
            return operand
        kind = float if dtype.startswith("float") else bool if dtype == "bool" else int
        return Term(self, Const(kind(operand), PrimType(dtype)))

    def let(self, value: Expr, name: str = "t") -> Term:
        var = self._variable(name, value.ty)
        self.statements.append(Let(var, value))
        return Term(self, var)

    def op(self, op: str, *operands: Operand, ty: PrimType | None = None) -> Term:
        """A primitive whose operands have one dtype, which is also the result's unless it compares."""
        dtype = next((operand.dtype for operand in operands if isinstance(operand, Term)), "int64")
        args = tuple(self.term(operand, dtype).expr for operand in operands)
        if ty is None:
            ty = PrimType("bool" if op in _COMPARISONS else dtype, max(arg.ty.lanes for arg in args))
        return self.let(Op(op, args, ty))

    def select(self, condition: Term, chosen: Operand, otherwise: Operand) -> Term:
        dtype = next((operand.dtype for operand in (chosen, otherwise) if isinstance(operand, Term)), "int64")
        terms = (condition, self.term(chosen, dtype), self.term(otherwise, dtype))
        return self.op("select", *terms, ty=PrimType(dtype, max(term.lanes for term in terms)))

    def muladd(self, a: Operand, b: Operand, c: Operand) -> Term:
        """`a * b + c`, rounded once where the processor can and twice elsewhere."""
        return self.op("muladd", a, b, c)

    def minimum(self, a: Term, b: Operand) -> Term:
        """The smaller, or `b` if either is NaN."""
        return self.select(a < b, a, b)

    def maximum(self, a: Term, b: Operand) -> Term:
        """The larger, or `b` if either is NaN."""
        return self.select(a > b, a, b)

    def any(self, mask: Term) -> Term:
        """Whether any lane is set."""
        return mask if mask.lanes == 1 else self.op("any", mask, ty=PrimType("bool"))

    def ramp(self, lanes: int, dtype: str = "int64") -> Term:
        """0, 1, 2 and so on, a number in each lane."""
        return self.op("ramp", ty=PrimType(dtype, lanes)) if lanes > 1 else self.term(0, dtype)

    def shuffle(self, first: Term, second: Term, picks: list[int]) -> Term:
        """The lanes at `picks`, counted through `first` and on through `second`."""
        return self.op("shuffle", first, second, *map(self.term, picks), ty=PrimType(first.dtype, len(picks)))

    def address(self, symbol: str) -> Term:
        return Term(self, Address(symbol))

    def offset(self, pointer: Term, offset_bytes: Operand) -> Term:
        return self.op("offset", pointer, self.term(offset_bytes))

    def load(self, source: Term, index: Operand, dtype: str, lanes: int = 1, mask: Term | None = None) -> Term:
        where = None if mask is None else mask.expr
        return self.let(Load(source.expr, self.term(index).expr, PrimType(dtype, lanes), where))

    def store(self, destination: Term, index: Operand, value: Term, mask: Term | None = None) -> None:
        where = None if mask is None else mask.expr
        self.statements.append(Store(destination.expr, self.term(index).expr, value.expr, where))

    def declare(self, value: Term, name: str = "v") -> Term:
        """A variable that `assign` may change. Each use sees its value at that moment."""
        var = self._variable(name, value.expr.ty)
        self.statements.append(Declare(var, value.expr))
        return Term(self, var)

    def assign(self, variable: Term, value: Operand) -> None:
        assert isinstance(variable.expr, Var)
        self.statements.append(Assign(variable.expr, self.term(value, variable.dtype).broadcast(variable.lanes).expr))

    def call(self, callee: Term | str, *operands: Operand) -> None:
        target = callee if isinstance(callee, str) else callee.expr
        self.statements.append(Call(target, tuple(self.term(operand).expr for operand in operands)))

    def call_for(self, dtype: str, callee: Term | str, *operands: Operand) -> Term:
        """Call a function, or perform an effect, that has a result."""
        target = callee if isinstance(callee, str) else callee.expr
        var = self._variable("t", PrimType(dtype))
        self.statements.append(Call(target, tuple(self.term(operand).expr for operand in operands), var))
        return Term(self, var)

    def leave(self, value: Term | None = None) -> None:
        self.statements.append(Return(None if value is None else value.expr))

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, name: str = "i", kind: LoopKind = LoopKind.SEQUENTIAL
    ) -> Iterator[Term]:
        var = self._variable(name, PrimType("int64"))
        first, last, stride = (self.term(bound).expr for bound in (start, stop, step))
        with self._block(lambda body: For(var, first, last, body, stride, kind)):
            yield Term(self, var)

    @contextlib.contextmanager
    def unrolled(self, count: int, kind: LoopKind = LoopKind.UNROLLED) -> Iterator[Term]:
        """A loop over `range(count)` whose iterations are interleaved, and share what they have in common."""
        var = self._variable("u", PrimType("int64"))
        first, last = self.term(0).expr, self.term(count).expr
        with self._block(lambda body: For(var, first, last, body, kind=kind)):
            yield Term(self, var)

    def repeat(self, variable: Term) -> contextlib.AbstractContextManager[None]:
        """A loop that runs while a declared variable is true."""
        return self._block(lambda body: While(variable.expr, body))

    def when(self, condition: Term, rare: bool = False) -> contextlib.AbstractContextManager[None]:
        return self._block(lambda body: If(condition.expr, body, rare=rare))

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other branch of the `when` block that has just closed."""
        branch = self.statements.pop()
        assert isinstance(branch, If)
        return self._block(lambda body: If(branch.condition, branch.body, body, branch.rare))

    @contextlib.contextmanager
    def _block(self, wrap: Callable[[Seq], Stmt]) -> Iterator[None]:
        outer, self.statements = self.statements, []
        yield
        outer.append(wrap(Seq(self.statements)))
        self.statements = outer

    def _variable(self, name: str, ty: PrimType) -> Var:
        self._count += 1
        return Var(f"{name}{self._count}", ty)
