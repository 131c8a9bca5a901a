"""The way into a traced call and out of it.

Arrays among the arguments become lazy, in copies of the containers that hold them. Afterwards the results are
computed, changes to those containers reach the caller's own, and the lazy arrays that are left are made independent
of memory that the caller may change.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.trace import datasets, feeds, formats, kinds, trees
from tilewise.trace.call import Call
from tilewise.trace.evaluation import snapshots, sorts
from tilewise.trace.evaluation.evaluator import unique
from tilewise.trace.lazy import Lazy
from tilewise.trace.reach import scope
from tilewise.trace.spec import Array, Memory, Spec
from tilewise.trace.storage import Storage


class Arguments:
    """The arguments as the body sees them. `lift` gives what stands for a leaf."""

    def __init__(self, arguments: Sequence[Any], keywords: Mapping[str, Any], lift: Callable[[Any], Any]) -> None:
        self._copies: dict[int, tuple[Any, trees.Items, Any]] = {}
        self._shared: list[Any] = []
        if all(map(trees.is_leaf, (*arguments, *keywords.values()))):  # The usual case, and much quicker.
            self.positional, self.keywords = [*map(lift, arguments)], {key: lift(x) for key, x in keywords.items()}
        else:
            self.positional, self.keywords = trees.map_leaves(lift, (arguments, keywords), self._lend)

    def _lend(self, container: Any, before: trees.Items, after: trees.Items) -> Any:
        lent = trees.replaced(container, before, after)
        if lent is not container:
            self._copies[id(lent)] = container, after, lent
        else:
            self._shared.append(container)
        return lent

    def changed(self) -> list[Any]:
        """The copies that the body has changed."""
        return [lent for _, given, lent in self._copies.values() if not trees.same(given, trees.items(lent) or {})]

    def reachable(self) -> list[Any]:
        """The containers that the caller will see again, where the body may have put results."""
        return [*self._shared, *self.changed()] if self._copies else self._shared

    def restore(self, result: Any, settle: Callable[[Any], Any]) -> Any:
        """The result with `settle` of each leaf, and the caller's containers in place of their copies."""

        def rebuild(container: Any, before: trees.Items, after: trees.Items) -> Any:
            original, given, _ = self._copies.get(id(container), (container, None, None))
            if isinstance(container, tuple):
                return original if given is not None else trees.replaced(container, before, after)
            if not (trees.same(before, after) if given is None else trees.same(given, before)):
                trees.assign(original, after)
            return original

        if containers := self.reachable():
            return trees.map_leaves(settle, (result, containers), rebuild)[0]
        return trees.map_leaves(settle, result, rebuild)


def settled(value: Any) -> Any:
    """A lazy array of an earlier call as its value. Anything else is unchanged."""
    if isinstance(value, Lazy) and value._call.closed:
        return value._call.hand_out(value, lambda concrete: concrete, "an argument")
    return datasets.released(value) if type(value) is datasets.LazyDataset and value._call.closed else value


def adopt_argument(call: Call, memory: Memory, volatile: bool = False) -> Lazy:
    if memory.nbytes > call.evaluator.cheap_bytes:
        call.evaluator.cheap_bytes = max(call.evaluator.cheap_bytes, feeds.snapshot_bytes(memory))
    return call.adopt(memory, volatile=volatile)


def lifter(call: Call, volatile: Callable[[Array], bool] | None, nested: bool = False) -> Callable[[Any], Any]:
    """Make arrays lazy, so that one that is passed twice is still one object."""
    lifted: dict[int, Any] = {}

    def lift(leaf: Any) -> Any:
        if type(leaf) is not np.ndarray:
            leaf = settled(leaf)
        if type(leaf) is Spec:
            raise TypeError(f"{leaf} has no contents, so it can be given only to `explain` and `compile`.")
        if id(leaf) not in lifted:
            if kinds.is_plain(leaf):
                lifted[id(leaf)] = adopt_argument(call, leaf, volatile is not None and volatile(leaf))
            elif formats.is_dataset(leaf):
                lifted[id(leaf)] = datasets.lifted(call, leaf, is_held=nested)
        return lifted.get(id(leaf), leaf)

    return lift


def run(
    call: Call,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    nearby: Sequence[Array],
) -> Any:
    """Trace and compute. `nearby` are arrays that the body can reach without being passed them."""
    volatile = (lambda array: any(feeds.overlap(array, n) for n in nearby)) if nearby else None
    lent = Arguments(arguments, keywords, lifter(call, volatile))
    try:
        try:
            with call, scope.Running(call, function, call.options.modules):
                result = function(*lent.positional, **lent.keywords)
        except BaseException:
            _save_writes(call)
            raise
        parts = compute_results(call, (result, lent.reachable()))
    except BaseException:
        _close(call, lent, None, {})
        raise
    return _close(call, lent, result, parts)


def _save_writes(call: Call) -> None:
    """The body has raised. The writes of the lines before that have happened, as they would have in NumPy."""
    call.selections.detach()
    call.evaluator.due.clear()
    call.evaluator.compute([*call.evaluator.unsaved], scratch=False)


def compute_results(call: Call, tree: Any) -> dict[int, Lazy]:
    """Compute the lazy arrays in a tree, the writes to arguments, and the cheap arrays that outlive the call.

    Returns what has the value of each of the first, by its `id`.
    """
    evaluator = call.evaluator
    if call.selections:
        call.selections.resolve(call)
    leaves = trees.leaves(tree)
    results = {id(leaf): leaf for leaf in leaves if call.owns(leaf)}
    parts = results
    if evaluator.has_sorts or any(
        array._access for array in results.values()
    ):  # Only a view can be less than its storage.
        parts = dict(zip(results, evaluator.parts(sorts.set_apart(call, list(results.values()))), strict=True))
    if evaluator.scratch.held_bytes:
        for memory in (
            *leaves,
            *(memory for part in parts.values() for memory in (part._storage.memory, part._storage.home)),
        ):
            if isinstance(memory, np.ndarray | Spec) and not call.owns(memory):
                evaluator.scratch.discard(memory)
        evaluator.collect()
        snapshots.drop_copies(call)
    wanted = unique([*(part._storage for part in parts.values() if part._storage.memory is None), *evaluator.unsaved])

    def survivors() -> list[Storage]:
        live = [x._storage for x in call.live_arrays() if x._storage.memory is None and id(x) not in results]
        return evaluator.cheap(storage for storage in unique(live) if storage not in wanted) if live else []

    kept = survivors()
    if kept and not evaluator.can_spare(sum(storage.fresh_bytes for storage in kept)):
        gc.collect()  # Only arrays that the user has kept are worth more than the budget.
        kept = survivors()
    evaluator.compute(wanted + kept, scratch=False)
    return parts


def _close(call: Call, lent: Arguments, result: Any, parts: Mapping[int, Lazy]) -> Any:
    call.close()
    for storage in [*call.evaluator.unsaved]:  # They were refused.
        call.evaluator.drop_writes(storage)
    values: dict[int, Any] = {}

    def settle(leaf: Any) -> Any:
        if not call.owns(leaf) or (part := parts.get(id(leaf), leaf))._storage.memory is None:
            return datasets.released(leaf)
        if id(leaf) not in values:
            values[id(leaf)] = value = call.value(part)
            leaf._become(part)
            leaf._origin = value if isinstance(value, np.ndarray) else None
        return values[id(leaf)]

    result = lent.restore(result, settle)
    if any(array._storage.memory is None for array in call.live_arrays()):
        snapshots.protect(call, None, None)
    else:
        call.tape, call.external_feeds = {}, {}
    call.datasets.clear()
    return result


def run_nested(
    call: Call,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    modules: Sequence[str] = (),
) -> Any:
    """Trace a jitted function as part of the call that it is called from."""

    def settle(leaf: Any) -> Any:
        """An array that was not lazy when it came in is not when it goes out."""
        if id(leaf) not in borrowed:
            return leaf
        return leaf._origin if isinstance(leaf, Lazy) else datasets.released(leaf)

    def lift(leaf: Any) -> Any:
        if (array := borrow(leaf)) is not leaf:
            borrowed.add(id(array))
        return array

    borrow, borrowed = lifter(call, lambda array: True, nested=True), set[int]()
    lent = Arguments(arguments, keywords, lift)
    result = None
    try:
        with scope.Running(call, function, modules):
            result = function(*lent.positional, **lent.keywords)
    finally:
        result = lent.restore(result, settle)
    return result
