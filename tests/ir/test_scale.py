"""Rewriting graphs with many paths, and chains far deeper than the recursion limit."""

import contextvars
import signal
import sys
import threading

import pytest

from tests.ir.trees import ALLOW, DISALLOW, Double, Frozen, Leaf, Pair, chain, diamonds, needs_exact_counts
from tilewise import ir
from tilewise.ir import rewrite

DEEP = 100_000


class Counting(Double):
    """Fails once it has made more visits than are due, rather than run for 2**60 steps."""

    def __init__(self, limit=DEEP + 1):
        super().__init__()
        self.visits = 0
        self.limit = limit

    def count(self):
        self.visits += 1
        assert self.visits <= self.limit


class ThroughHandler(Counting):
    @ir.handles(Pair, Frozen)
    def pair(self, node, inplace):
        self.count()
        # A generator puts a C call between the levels, which a raised recursion limit would not survive.
        return type(node)(*(self.apply(child) for child in (node.left, node.right)))


class ThroughChildren(Counting):
    @ir.handles(Pair, Frozen)
    def pair(self, node, inplace):
        self.count()
        return self.mutate_children(node, inplace)


class ThroughOverride(Counting):
    def mutate(self, value, inplace=DISALLOW):
        if isinstance(value, Pair | Frozen):
            self.count()
        return super().mutate(value, inplace)


class ThroughOverrideAlone(Counting):
    def mutate(self, value, inplace=DISALLOW):
        if not isinstance(value, Pair | Frozen):
            return super().mutate(value, inplace)
        self.count()
        return self.mutate_children(value, inplace)


def descend(tree):
    length = 0
    while not isinstance(tree, Leaf):
        tree, length = tree[0] if isinstance(tree, list) else tree.left, length + 1
    return length, tree.n


@pytest.mark.parametrize("cls", [Counting, ThroughHandler, ThroughChildren, ThroughOverride, ThroughOverrideAlone])
@pytest.mark.parametrize("link", [Pair, Frozen])
@pytest.mark.parametrize("inplace", [DISALLOW, ALLOW])
def test_a_shared_node_is_rewritten_once_and_stays_shared(cls, link, inplace):
    mutator = cls(limit=60)
    result = mutator.apply(diamonds(60, Leaf(1), link), inplace)
    assert descend(result) == (60, 2)
    assert len(list(ir.walk(result))) == 61
    assert len(mutator.modes) == 1


def test_a_shared_container_is_rewritten_once_and_stays_shared():
    result = Double().apply(diamonds(16, Leaf(1), lambda *both: list(both)))
    for _ in range(16):
        shared = result[0] is result[1]
        assert shared
        result = result[0]
    assert result.n == 2


@pytest.mark.parametrize("cls", [Counting, ThroughHandler, ThroughOverride])
def test_a_deep_chain_needs_only_the_default_recursion_limit(cls):
    limits = []

    class Probe(cls):
        def leaf(self, node, inplace):
            limits.append(sys.getrecursionlimit())
            return super().leaf(node, inplace)

    threads, limit, probe = set(threading.enumerate()), sys.getrecursionlimit(), Probe()
    assert descend(probe.apply(chain(DEEP, Leaf(1)))) == (DEEP, 2)
    assert probe.visits == (0 if cls is Counting else DEEP)
    assert limits == [limit]
    assert set(threading.enumerate()) <= threads


@needs_exact_counts
@pytest.mark.parametrize("cls", [Counting, ThroughChildren, ThroughOverride])
def test_a_deep_chain_is_edited_in_place_to_the_bottom(cls):
    tree, mutator = chain(2000, Leaf(1), lambda below: Pair([below])), cls()
    mutator.apply(tree, ALLOW)
    assert descend(tree) == (4000, 2)
    assert mutator.modes == [ALLOW]


def test_a_deep_handler_sees_the_context_variables_of_the_caller():
    variable = contextvars.ContextVar("variable")

    class Read(ir.Mutator):
        @ir.handles(Leaf)
        def leaf(self, node, inplace):
            return Leaf(variable.get())

    variable.set(7)
    assert descend(Read().apply(chain(2000, Leaf(1)))) == (2000, 7)


def test_a_cycle_is_an_error():
    loop = Pair([])
    loop.left.append(Pair(loop))
    with pytest.raises(RecursionError, match="contains itself"):
        Double().apply(loop)


def test_a_handler_that_recurses_without_end_is_stopped(monkeypatch):
    class Endless(ir.Mutator):
        @ir.handles(Leaf)
        def leaf(self, node, inplace):
            return self.apply(Leaf(node.n + 1))

    monkeypatch.setattr(rewrite, "_MAX_DEPTH", 2000)
    with pytest.raises(RecursionError, match="2,000 levels"):
        Endless().apply(Leaf(0))


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs a signal to the main thread")
def test_an_interrupt_ends_a_deep_rewrite_before_it_reaches_the_caller():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread is interrupted")
    unwound = []

    class Interrupted(ir.Mutator):
        @ir.handles(Leaf)
        def leaf(self, node, inplace):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            try:
                for _ in range(100_000):
                    self.apply(chain(40, None))
            except KeyboardInterrupt:
                unwound.append(True)
                raise

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Interrupted().apply(chain(2000, Leaf(1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert unwound == [True]
