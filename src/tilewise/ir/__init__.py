"""One way to declare, rewrite and print every tree in the compiler. It knows nothing of arrays."""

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
from tilewise.ir.failures import Expected, InternalError, PathStep, error_path
from tilewise.ir.formatting import DEFAULT_EXPAND, DEFAULT_FOLD, DEFAULT_FOLD_FORMATTERS, DEFAULT_HIDE, format_tree
from tilewise.ir.mutator import Mutator, handles
from tilewise.ir.node import Node, field, replace
from tilewise.ir.ownership import InplaceMode, is_unique
from tilewise.ir.rewrite import UNCHANGED, Unchanged
from tilewise.ir.structural import structural_equal, structural_hash
from tilewise.ir.traversal import children, walk
from tilewise.ir.variables import Expr, PrimType, Var

__all__ = [
    "DEFAULT_EXPAND",
    "DEFAULT_FOLD",
    "DEFAULT_FOLD_FORMATTERS",
    "DEFAULT_HIDE",
    "UNCHANGED",
    "Address",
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
    "Return",
    "Seq",
    "Stmt",
    "Store",
    "Unchanged",
    "Var",
    "While",
    "children",
    "error_path",
    "field",
    "format_tree",
    "handles",
    "is_unique",
    "replace",
    "structural_equal",
    "structural_hash",
    "walk",
]
