"""The engine behind `Mutator`: one outermost call, from the root down.

Every function here takes a value and `own`, which is true only if the value and all owners above it are proved
unique. It returns the replacement, the value itself if that was edited in place, or `UNCHANGED`.

Reference counts are read where a child is taken from its owner. At that point exactly one local variable may
hold the child, or it will look shared and be copied.
"""

import copy
import enum
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Final

from tilewise.ir import ownership, stack
from tilewise.ir.failures import extend_path
from tilewise.ir.node import Node
from tilewise.ir.ownership import SOLE_OWNER, InplaceMode
from tilewise.ir.traversal import COMMON_LEAVES, DICT, INTERNED, KINDS, NODE, SEQUENCE, children
from tilewise.ir.variables import PrimType, Var


class Unchanged(enum.Enum):
    """The type of `UNCHANGED`."""

    UNCHANGED = enum.auto()

    def __repr__(self) -> str:
        return "UNCHANGED"


UNCHANGED: Final = Unchanged.UNCHANGED
ALLOW: Final = InplaceMode.ALLOW
DISALLOW: Final = InplaceMode.DISALLOW

Method = Callable[[Any, Any, InplaceMode], Any]
Action = Callable[["Rewrite", Any, bool], Any]

_LEVELS_PER_CHECK: Final = 16
_CYCLE_CHECK_DEPTH: Final = 1024
"""Above this, a handler may well be visiting its own node again on purpose."""
_MAX_DEPTH: Final = 1_000_000
"""Stops a handler that recurses without end before it has taken all memory."""


class Dispatch(dict[type, tuple[int, Action]]):
    """For one mutator class, the kind of each type and the action that rewrites it."""

    def __init__(self, handlers: Mapping[type, Method], override: Method | None) -> None:
        self.handlers = handlers
        self.override = override
        self.without_override: Dispatch = self if override is None else Dispatch(handlers, None)

    def __missing__(self, cls: type) -> tuple[int, Action]:
        if self.override is not None:
            action = _override_action(self.override)
        elif cls in self.handlers:
            action = _handler_action(self.handlers[cls])
        else:
            action = FALLBACKS[cls]
        self[cls] = entry = KINDS[cls], action
        return entry


class Rewrite:
    """The state of one outermost call."""

    __slots__ = (
        "ancestors",
        "cancelled",
        "depth",
        "dispatch",
        "held",
        "memo",
        "mutator",
        "overriding",
        "owned",
        "remap",
        "skipped",
        "substituted",
    )

    def __init__(self, mutator: object, dispatch: Dispatch, remap: dict[Node, Any]) -> None:
        self.mutator = mutator
        self.dispatch = dispatch
        self.remap = remap
        # An override sees leaves and remapped variables too, so nothing may be settled before it is called.
        self.skipped = COMMON_LEAVES if dispatch.override is None else frozenset()
        self.substituted = remap if dispatch.override is None else {}
        # Results in order of completion. The key is a node, a container's id, or the negated id of a value that
        # bypassed the override. A key `(var,)` only marks when the variable's replacement was first asked for.
        self.memo: dict[Any, Any] = {}
        self.held: list[object] = []  # Keeps the ids in the memo from being reused.
        self.owned = 0  # The id of the innermost value whose handler was told ALLOW.
        self.overriding = 0  # The id of the innermost value that the override was called with.
        self.depth = 0
        self.ancestors: set[int] = set()
        self.cancelled = False

    def visit(self, value: Any, own: bool, bypass: bool = False) -> Any:
        """Rewrite `value`, unless that has been done. With `bypass`, skip the override for `value` alone."""
        kind, action = self.dispatch[type(value)]
        if kind == NODE:
            key = value
        elif kind == INTERNED:
            key = value
            own = False
        elif kind <= DICT:
            key = id(value)
        else:
            return UNCHANGED if bypass else self._visit_leaf(action, value)
        if bypass:
            key = -id(value)
            action = Rewrite.resume
        memo = self.memo
        if key in memo:
            return memo[key]

        self.depth = depth = self.depth + 1
        try:
            if key in self.substituted:
                result = self.substituted[key]
            elif depth % _LEVELS_PER_CHECK:
                result = action(self, value, own)
            else:
                result = self._check_depth_and_run(action, value, own)
        except Exception as error:
            extend_path(error, value)
            raise
        finally:
            self.depth = depth - 1

        # Nothing else leads to an owned value, and remembering it would make it shared.
        if not own:
            if result is value:
                result = UNCHANGED
            memo[key] = result
            if key is not value:
                self.held.append(value)
        return result

    def resume(self, value: Any, own: bool) -> Any:
        """Do what `visit` would have done, had `mutate` not been overridden."""
        kind, action = self.dispatch.without_override[type(value)]
        if kind <= INTERNED:
            if isinstance(value, Var):
                self.note_read(value)
            if value in self.remap:
                return UNCHANGED if self.remap[value] is value else self.remap[value]
        return action(self, value, own and kind != INTERNED)

    def visit_children(self, value: Any, own: bool) -> Any:
        """Apply the structural fallback to `value`, whatever handler it has."""
        cls = type(value)
        try:
            return FALLBACKS[cls](self, value, own and KINDS[cls] != INTERNED)
        except Exception as error:
            extend_path(error, value)
            raise

    def define(self, value: Any, own: bool) -> Any:
        """Visit a field that defines variables, and record the ones that were replaced."""
        if isinstance(value, Var):
            if value in self.remap and not self._is_definable(value):
                return UNCHANGED
            result = self.visit(value, own)
            if result is not UNCHANGED and result is not value and isinstance(result, Var):
                self.remap[value] = result
            return result
        if KINDS[type(value)] not in (SEQUENCE, DICT):
            return self.visit(value, own)

        # Weak, so that the variables do not look shared while they are visited.
        defined = [weakref.ref(child) for child in children(value) if isinstance(child, Var)]
        if not all(self._is_definable(reference()) for reference in defined):
            return _rewrite_items(self, value, own, Rewrite.define)
        result = self.visit(value, own)
        for reference in defined:
            if (var := reference()) is not None and isinstance(self.memo.get(var), Var):
                self.remap[var] = self.memo[var]
        return result

    def note_read(self, var: Node) -> None:
        """Record that results from now on may depend on the replacement of `var`."""
        self.memo.setdefault((var,))

    def forget(self, var: Node) -> None:
        """Drop the results that may depend on the replacement of `var`: those completed since it was first read."""
        memo = self.memo
        pending = {key for key in (var, (var,)) if key in memo}
        kept = []
        while pending:
            key, result = memo.popitem()
            if key in pending:
                pending.remove(key)
            elif isinstance(key, Var | tuple):
                # Nodes still being rewritten have read these, so a later `forget` has to find them.
                kept.append((key, result))
        memo.update(reversed(kept))

    def _is_definable(self, var: Any) -> bool:
        """False if the uses of `var` become an expression, which cannot stand where a variable is defined."""
        return isinstance(self.remap.get(var, var), Var)

    def _visit_leaf(self, action: Action, value: object) -> Any:
        try:
            result = action(self, value, False)
        except Exception as error:
            extend_path(error, value)
            raise
        return UNCHANGED if result is value else result

    def _check_depth_and_run(self, action: Action, value: object, own: bool) -> Any:
        if self.cancelled:
            raise KeyboardInterrupt
        if self.depth > _MAX_DEPTH:
            raise RecursionError(f"the rewrite is more than {_MAX_DEPTH:,} levels deep")
        if self.depth > _CYCLE_CHECK_DEPTH:
            if id(value) in self.ancestors:
                raise RecursionError(f"a {type(value).__name__} contains itself, or its handler visits it without end")
            self.ancestors.add(id(value))
        try:
            if stack.is_half_full():
                return stack.call_on_fresh_stack(lambda: action(self, value, own), self._cancel)
            return action(self, value, own)
        finally:
            self.ancestors.discard(id(value))

    def _cancel(self) -> None:
        self.cancelled = True


def _handler_action(handler: Method) -> Action:
    def call_handler(run: Rewrite, node: Node, own: bool) -> Any:
        if not own:
            return handler(run.mutator, node, DISALLOW)
        outer = run.owned
        run.owned = id(node)
        try:
            return handler(run.mutator, node, ALLOW)
        finally:
            run.owned = outer

    return call_handler


def _override_action(override: Method) -> Action:
    def call_override(run: Rewrite, value: object, own: bool) -> Any:
        outer = run.overriding, run.owned
        run.overriding = id(value)
        run.owned = id(value) if own else 0
        try:
            return override(run.mutator, value, ALLOW if own else DISALLOW)
        finally:
            run.overriding, run.owned = outer

    return call_override


def _fields_action(cls: type[Node]) -> Action:
    """Generate the fallback for one node class. Most of a pass is spent there, so it has no loop."""
    layout = cls.__layout__
    lines = ["changed = False"]
    for name in layout.visited:
        child, new = f"node.{name}", f"new_{name}"
        # The call's first argument is on the stack by the time `count` runs, and stands for the local variable.
        arguments = f"{child}, own and ownership.count({child}) <= SOLE_OWNER"
        visit = f"run.{'define' if layout.fields[name].defines else 'visit'}({arguments})"
        # Every expression has a type, and nearly always one that has been visited: save the call.
        settled = f" or (cls is PrimType and run.memo.get({child}) is UNCHANGED)" if name == "ty" else ""
        lines += [
            f"if (cls := type({child})) in run.skipped{settled}: {new} = UNCHANGED",
            f"elif ({new} := {visit}) is not UNCHANGED:",
            "    changed = True",
            f"    if own: {child} = {new}",
        ]
    values = ", ".join(
        f"node.{name}" if spec.ignored else f"node.{name} if new_{name} is UNCHANGED else new_{name}"
        for name, spec in layout.fields.items()
    )
    lines += ["if not changed: return UNCHANGED", f"if not own: return build({values})"]
    lines += ["node.__post_init__()"] * layout.post_init + ["return node"]
    scope: dict[str, Any] = {"UNCHANGED": UNCHANGED, "SOLE_OWNER": SOLE_OWNER, "ownership": ownership}
    scope.update(PrimType=PrimType, build=layout.build)
    source = "def rewrite_fields(run, node, own):\n    " + "\n    ".join(lines)
    exec(compile(source, f"<fields of {cls.__name__}>", "exec"), scope)
    action: Action = scope["rewrite_fields"]
    return action


def _rewrite_items(run: Rewrite, container: Any, own: bool, visit: Action = Rewrite.visit) -> Any:
    """The fallback for lists, tuples and dicts. A tuple is never edited, but an owned one owns its items."""
    skipped = run.skipped
    result = UNCHANGED
    # Applied at the end, since a copy made on the way would be a second reference to the remaining items.
    changes = {}
    for key in container if isinstance(container, dict) else range(len(container)):
        item = container[key]
        if type(item) in skipped:
            continue
        unique = own and ownership.count(item) <= SOLE_OWNER
        new = visit(run, item, unique)
        if new is not UNCHANGED:
            result = container
            if new is not item:
                changes[key] = new
    if not changes:
        return result
    target = list(container) if isinstance(container, tuple) else container if own else copy.copy(container)
    for key, new in changes.items():
        target[key] = new
    if type(container) is tuple:
        return tuple(target)
    # Not through the subclass's constructor, whose signature is unknown: a named tuple takes one argument a field.
    return tuple.__new__(type(container), target) if isinstance(container, tuple) else target


class _Fallbacks(dict[type, Action]):
    def __missing__(self, cls: type) -> Action:
        action: Action
        if issubclass(cls, Node):
            action = _fields_action(cls)
        elif KINDS[cls] in (SEQUENCE, DICT):
            action = _rewrite_items
        else:
            action = _leave
        self[cls] = action
        return action


def _leave(run: Rewrite, value: object, own: bool) -> Unchanged:
    return UNCHANGED


FALLBACKS: Final = _Fallbacks()
