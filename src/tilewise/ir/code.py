"""Scalar and vector code: expressions, statements and functions.

Memory is addressed in bytes from a `ptr` variable. An operation whose type has several lanes repeats any
scalar argument in each lane. A variable is bound once by `Let`, unless `Declare` made it.
"""

import enum

from tilewise.ir.node import Node, field
from tilewise.ir.variables import Expr, PrimType, Var

RARELY = "rarely_"
"""`rarely_f(mask, usual, *operands)` is `select(mask, f(*operands), usual)`, and runs `f` only if some lane is set."""


class Const(Expr):
    """A number, the same in every lane."""

    value: bool | int | float
    ty: PrimType


class Address(Expr):
    """Where the linker puts a function or a table: one of the same library's, or one of the C library's."""

    symbol: str
    ty: PrimType = PrimType("ptr")


class Op(Expr):
    """A primitive operation without side effects, such as `add` or `select`."""

    op: str
    args: tuple[Expr, ...]
    ty: PrimType


class Load(Expr):
    """Read consecutive lanes at a byte offset, or each lane at its own if `index` is a vector.

    Lanes that `mask` switches off touch no memory and read as zero.
    """

    source: Expr
    index: Expr
    ty: PrimType
    mask: Expr | None = None


class Stmt(Node):
    """The base of statements."""


class Seq(Stmt):
    """Statements in order. It opens no scope of its own."""

    body: list[Stmt]


class Let(Stmt):
    """Bind `var` for the rest of the enclosing loop, branch or function."""

    var: Var = field(defines=True)
    value: Expr


class Declare(Stmt):
    """Like `Let`, for a variable that `Assign` may change."""

    var: Var = field(defines=True)
    value: Expr


class Assign(Stmt):
    """Change a variable made by `Declare`."""

    destination: Var
    value: Expr


class Store(Stmt):
    """Write `value`, addressed as in `Load`."""

    destination: Expr
    index: Expr
    value: Expr
    mask: Expr | None = None


class LoopKind(enum.Enum):
    """How a loop's iterations run."""

    SEQUENTIAL = enum.auto()
    UNROLLED = enum.auto()
    """The bounds are constant and the iterations may be interleaved, statement by statement."""
    JAMMED = enum.auto()
    """The same, but between inner loops each iteration's statements stay together, which takes fewer registers."""
    STAGGERED = enum.auto()
    """Each iteration may begin before the one before it has ended."""


class For(Stmt):
    """Run `body` for `var` in `range(start, stop, step)`, with a positive step."""

    var: Var = field(defines=True)
    start: Expr
    stop: Expr
    body: Stmt
    step: Expr = Const(1, PrimType("int32"))
    kind: LoopKind = LoopKind.SEQUENTIAL
    annotations: dict[str, object] = field(default_factory=dict)


class While(Stmt):
    """Run `body` for as long as `condition`, evaluated before each round, holds."""

    condition: Expr
    body: Stmt


class If(Stmt):
    """Branch on a scalar. `rare` tells the code generator to keep `body` off the fast path."""

    condition: Expr
    body: Stmt
    orelse: Stmt | None = None
    rare: bool = False


class Call(Stmt):
    """Call the function at the address `callee`, or the effect that it names, and bind any result to `var`."""

    callee: Expr | str
    args: tuple[Expr, ...]
    var: Var | None = field(default=None, defines=True)


class Return(Stmt):
    """Leave the function. One that has a `return_type` must end with this."""

    value: Expr | None = None


class Function(Node):
    """A native function."""

    name: str
    params: tuple[Var, ...] = field(defines=True)
    body: Stmt
    return_type: PrimType | None = None
    attributes: dict[str, object] = field(default_factory=dict)
