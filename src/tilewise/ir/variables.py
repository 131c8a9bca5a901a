"""Typed expressions and the variables in them.

A variable is its identity: its name is only for people, and two variables with one name differ.
"""

from typing import TYPE_CHECKING

from tilewise.ir.node import Node


class PrimType(Node, interned=True):
    """`lanes` values of a NumPy dtype, given by name, or of "ptr"."""

    dtype: str
    lanes: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str):
            raise TypeError(f"a PrimType takes the name of a dtype, not {self.dtype!r}")
        if type(self.lanes) is not int or self.lanes < 1:
            raise ValueError(f"lanes must be a positive int, not {self.lanes!r}")

    def __str__(self) -> str:
        return self.dtype if self.lanes == 1 else f"{self.dtype}x{self.lanes}"


class Expr(Node):
    """The base of expressions. Each subclass has a `ty`, as a field in any position or as a property."""

    if TYPE_CHECKING:

        @property
        def ty(self) -> PrimType:
            """The type of the value."""


class Var(Expr):
    """A variable. `ty` may be given as the name of a dtype."""

    name: str
    ty: PrimType

    if TYPE_CHECKING:

        def __init__(self, name: str, ty: PrimType | str) -> None: ...

    def __post_init__(self) -> None:
        if not isinstance(self.ty, PrimType):
            self.ty = PrimType(self.ty)
