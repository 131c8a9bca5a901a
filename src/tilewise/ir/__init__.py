"""One way to declare, rewrite and print every tree in the compiler. It knows nothing of arrays."""

from tilewise.ir.code import (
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
    Seq,
    Stmt,
    Store,
    While,
)
from tilewise.ir.failures import Expected, InternalError, PathStep, error_path
from tilewise.ir.mutator import Mutator, handles
from tilewise.ir.node import Node, field, replace
from tilewise.ir.ownership import InplaceMode, is_unique
from tilewise.ir.rewrite import UNCHANGED, Unchanged
from tilewise.ir.traversal import children, walk
from tilewise.ir.variables import Expr, PrimType, Var

__all__ = [
    "UNCHANGED",
    "Assign",
    "Call",
    "Const",
    "Declare",
    "Expected",
    "Expr",
    "For",
    "Function",
    "If",
    "InplaceMode",
    "InternalError",
    "Let",
    "Load",
    "LoopKind",
    "Mutator",
    "Node",
    "Op",
    "PathStep",
    "PrimType",
    "Seq",
    "Stmt",
    "Store",
    "Unchanged",
    "Var",
    "While",
    "children",
    "error_path",
    "field",
    "handles",
    "is_unique",
    "replace",
    "walk",
]
