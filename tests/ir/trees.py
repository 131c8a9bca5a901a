"""Small node classes, mutators and graphs for the tests of `tilewise.ir`."""

import sys

import pytest

from tilewise import ir

ALLOW = ir.InplaceMode.ALLOW
DISALLOW = ir.InplaceMode.DISALLOW
INT = ir.PrimType("int64")

needs_exact_counts = pytest.mark.skipif(
    sys.implementation.name != "cpython" or sys.version_info >= (3, 14) or "t" in getattr(sys, "abiflags", ""),
    reason="this interpreter's reference counts prove nothing, so every rewrite copies",
)


class Leaf(ir.Node):
    n: object


class Twig(Leaf):
    pass


class Pair(ir.Node):
    left: object
    right: object = None


class Frozen(ir.Node, interned=True):
    left: object
    right: object = None


class Bind(ir.Node):
    var: object = ir.field(defines=True)
    body: object


class Noted(ir.Node):
    value: object
    location: object = ir.field(default=None, ignored=True)


class Double(ir.Mutator):
    """Doubles each leaf, in place when it may, and records what its handler was told."""

    def __init__(self):
        super().__init__()
        self.modes = []

    @ir.handles(Leaf)
    def leaf(self, node, inplace):
        self.modes.append(inplace)
        if inplace is ALLOW:
            node.n *= 2
            return node
        return Leaf(2 * node.n)


def chain(length, bottom, link=Pair):
    for _ in range(length):
        bottom = link(bottom)
    return bottom


def diamonds(levels, bottom, link=Pair):
    """A graph with 2**levels paths to `bottom`."""
    for _ in range(levels):
        bottom = link(bottom, bottom)
    return bottom


def const(value):
    return ir.Const(value, INT)


def op(name, *args):
    return ir.Op(name, tuple(arg if isinstance(arg, ir.Node) else const(arg) for arg in args), INT)
