"""Spell the expressions of `code.py` on one line, as in `(i * 4 + j)` and `x[i]`.

Each function takes a node and returns text mixed with operands. The printer spells the operands in turn, so that
the caller's formatters and depth limit reach them, and so that a deep expression needs no recursion.
"""

from typing import Final, NamedTuple

from tilewise.ir.code import Load, Op

ENCLOSED: Final = 0
"""The context inside brackets, where no operator needs parentheses."""
TIGHTEST: Final = 100
"""The context in which every operator needs them."""


class Operand(NamedTuple):
    """A value `steps` levels below its node, which needs parentheses if it binds more loosely than `context`."""

    value: object
    steps: int = 1
    context: int = TIGHTEST


Pieces = list[str | Operand]

_COMPARISON: Final = 1
_INFIX: Final = {
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "gt": (">", _COMPARISON),
    "ge": (">=", _COMPARISON),
    "or": ("|", 2),
    "xor": ("^", 3),
    "and": ("&", 4),
    "shl": ("<<", 5),
    "shr": (">>", 5),
    "add": ("+", 6),
    "sub": ("-", 6),
    "mul": ("*", 7),
    "div": ("/", 7),
    "rem": ("%", 7),
}
"""Symbols and Python's precedence."""
_PREFIX: Final = {"neg": "-", "not": "~"}
_CONVERSIONS: Final = frozenset({"cast", "bitcast"})


def spell_op(node: Op, context: int) -> Pieces:
    """An operator where Python has one, and a call otherwise."""
    # An argument is two steps down: the tuple, then its item.
    if node.op in _INFIX and len(node.args) == 2:
        symbol, precedence = _INFIX[node.op]
        # Comparisons do not chain, and the rest group to the left, which matters to rounding.
        left = Operand(node.args[0], 2, precedence + (precedence == _COMPARISON))
        pieces: Pieces = [left, f" {symbol} ", Operand(node.args[1], 2, precedence + 1)]
        return pieces if precedence >= context else ["(", *pieces, ")"]
    if node.op in _PREFIX and len(node.args) == 1:
        return [_PREFIX[node.op], Operand(node.args[0], 2)]
    operands = [Operand(argument, 2, ENCLOSED) for argument in node.args]
    if node.op in _CONVERSIONS:
        operands.append(Operand(node.ty))
    return [f"{node.op}(", *[piece for operand in operands for piece in (", ", operand)][1:], ")"]


def spell_load(node: Load, context: int) -> Pieces:
    """A subscript, with any mask after the index."""
    mask: Pieces = [] if node.mask is None else [", mask=", Operand(node.mask, 1, ENCLOSED)]
    return [Operand(node.source), "[", Operand(node.index, 1, ENCLOSED), *mask, "]"]
