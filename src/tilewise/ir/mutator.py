"""Write a pass as a class with one handler for each node type that it cares about.

A mutator takes a tree and returns the rewritten one. It rebuilds only the paths to changes, rewrites a shared
node once, and edits in place only when asked, and then only what nothing else can see.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from tilewise.ir import ownership
from tilewise.ir.failures import Expected, failure, note_path
from tilewise.ir.node import Node
from tilewise.ir.ownership import SOLE_OWNER, InplaceMode
from tilewise.ir.rewrite import ALLOW, DISALLOW, UNCHANGED, Action, Dispatch, Method, Rewrite
from tilewise.ir.traversal import KINDS, SCALAR

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_HANDLED = "_tilewise_handles"


def handles(*types: type[Node]) -> Callable[[F], F]:
    """Make a method `(self, node, inplace)` the handler of exactly these node types, and not of their subclasses.

    It returns the replacement or `UNCHANGED`. If `inplace` is `ALLOW` it may instead edit the node and return it.
    """
    if not types or not all(isinstance(cls, type) and issubclass(cls, Node) for cls in types):
        raise TypeError(f"handles takes one or more node classes, not {types!r}")

    def mark(method: F) -> F:
        setattr(method, _HANDLED, (*getattr(method, _HANDLED, ()), *types))
        return method

    return mark


def _declared_handlers(cls: type, inherited: dict[type, Method]) -> dict[type, Method]:
    """Return the handlers that the body of `cls` adds to `inherited`, or replaces there."""
    body = {name: value for name, value in vars(cls).items() if callable(value)}
    declared: dict[type, Method] = {}
    for name, method in body.items():
        for node_type in getattr(method, _HANDLED, ()):
            if (other := declared.setdefault(node_type, method)) is not method:
                raise TypeError(f"{cls.__name__} handles {node_type.__name__} twice: in {other.__name__} and {name}")
    for node_type, handler in inherited.items():
        # A plain method that overrides a handler would otherwise be silently passed over.
        if (method := body.get(handler.__name__)) is not None and not hasattr(method, _HANDLED):
            declared.setdefault(node_type, method)
    return declared


def _inherited_mutate(cls: Any) -> Method:
    return lambda self, value, inplace: super(cls, self).mutate(value, inplace)


def _allows(inplace: object) -> bool:
    if inplace is not ALLOW:
        raise TypeError(f"inplace must be an InplaceMode, not {inplace!r}")
    return True


def _checked_key(var: object) -> Node:
    if not isinstance(var, Node):
        raise TypeError(f"only a node can be remapped, not {type(var).__name__}")
    return var


class Mutator:
    """The base of passes. An instance serves one thread at a time.

    Each method reads the reference count of its argument itself, because a helper would add to the count.
    """

    __dispatch: ClassVar[Dispatch] = Dispatch({}, None)
    __declared: ClassVar[dict[type, Method]] = {}
    __remap: dict[Node, Any]
    __run: Rewrite | None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        handlers: dict[type, Method] = {}
        for base in reversed(cls.__mro__[1:]):
            handlers |= vars(base)["_Mutator__declared"] if issubclass(base, Mutator) else _declared_handlers(base, {})
        cls.__declared = _declared_handlers(cls, handlers)

        override: Method | None = None
        if cls.mutate is not Mutator.mutate:
            override = vars(cls).get("mutate") or _inherited_mutate(cls)
            cls.mutate = Mutator.__guard(cls, override)  # type: ignore[method-assign,assignment]
        cls.__dispatch = Dispatch(handlers | cls.__declared, override)

    @staticmethod
    def __guard(owner: "type[Mutator]", override: Method) -> Method:
        """Put the engine in front of an override, which then sees a shared node once, and `ALLOW` only if proved."""

        @functools.wraps(owner.mutate)
        def mutate(self: Mutator, value: Any, inplace: InplaceMode = DISALLOW) -> Any:
            own = inplace is not DISALLOW and _allows(inplace) and ownership.count(value) <= SOLE_OWNER
            if type(self) is owner:
                return self.__enter(Rewrite.visit, value, own)
            # A subclass has called super().mutate.
            if inplace is ALLOW and self.__run is not None and self.__run.owned == id(value):
                return override(self, value, ALLOW)
            return override(self, value, ALLOW if own and KINDS[type(value)] in ownership.EDITABLE else DISALLOW)

        return mutate

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.__remap = {}
        self.__run = None
        return self

    def __init__(self) -> None:
        """Take no arguments. The state is made in `__new__`, so that a subclass can be a dataclass."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"a mutator cannot be copied or pickled: make a new {type(self).__name__}")

    def mutate(self, value: Any, inplace: InplaceMode = DISALLOW) -> Any:
        """Return the replacement of `value`, which is `value` itself after an edit in place, or `UNCHANGED`.

        Numbers, strings and `None` are returned as they are. An override sees every descendant, and
        `super().mutate(x, inplace)` skips the override for `x` alone.
        """
        own = inplace is not DISALLOW and _allows(inplace) and ownership.count(value) <= SOLE_OWNER
        if KINDS[type(value)] == SCALAR:
            return value
        run = self.__run
        if self.__dispatch.override is None:
            return self.__enter(Rewrite.visit, value, own) if run is None else run.visit(value, own)
        if run is not None and run.overriding == id(value):
            return run.resume(value, inplace is ALLOW and run.owned == id(value))
        return self.__enter(lambda run, value, own: run.visit(value, own, bypass=True), value, own)

    def apply(self, value: T, inplace: InplaceMode = DISALLOW) -> T:
        """Like `mutate`, but give `value` itself for `UNCHANGED`."""
        own = inplace is not DISALLOW and _allows(inplace) and ownership.count(value) <= SOLE_OWNER
        run = self.__run
        result: T = self.__enter(Rewrite.visit, value, own) if run is None else run.visit(value, own)
        return value if result is UNCHANGED else result

    def try_mutate(self, value: Any, inplace: InplaceMode = DISALLOW) -> Expected[Any]:
        """Like `mutate`, but return a failure instead of raising it."""
        try:
            own = inplace is not DISALLOW and _allows(inplace) and ownership.count(value) <= SOLE_OWNER
            return Expected(self.__enter(Rewrite.visit, value, own))
        except Exception as error:
            return failure(error)

    def mutate_children(self, node: Any, inplace: InplaceMode = DISALLOW) -> Any:
        """Rewrite the children of `node` as if it had no handler. Return its replacement or `UNCHANGED`."""
        run = self.__run
        own = inplace is not DISALLOW and _allows(inplace)
        own = own and ((run is not None and run.owned == id(node)) or ownership.count(node) <= SOLE_OWNER)
        return self.__enter(Rewrite.visit_children, node, own) if run is None else run.visit_children(node, own)

    def apply_children(self, node: T, inplace: InplaceMode = DISALLOW) -> T:
        """Like `mutate_children`, but give `node` itself for `UNCHANGED`."""
        run = self.__run
        own = inplace is not DISALLOW and _allows(inplace)
        own = own and ((run is not None and run.owned == id(node)) or ownership.count(node) <= SOLE_OWNER)
        result: T = self.__enter(Rewrite.visit_children, node, own) if run is None else run.visit_children(node, own)
        return node if result is UNCHANGED else result

    def remap_get(self, var: Node) -> Any:
        """Return what replaces `var`, or `None`."""
        replacement = self.__remap.get(_checked_key(var))
        if self.__run is not None:
            self.__run.note_read(var)
        return replacement

    def remap_set(self, var: Node, value: object) -> None:
        """Replace later uses of `var` by `value`, which is not itself rewritten. `None` removes the entry."""
        if self.__remap.get(_checked_key(var)) is value:
            return
        if value is None:
            del self.__remap[var]
        else:
            self.__remap[var] = value
        if self.__run is not None:
            self.__run.forget(var)

    def try_remap_get(self, var: Node) -> Expected[Any]:
        """Like `remap_get`, but return a failure instead of raising it."""
        try:
            return Expected(self.remap_get(var))
        except Exception as error:
            return failure(error)

    def try_remap_set(self, var: Node, value: object) -> Expected[None]:
        """Like `remap_set`, but return a failure instead of raising it."""
        try:
            self.remap_set(var, value)
        except Exception as error:
            return failure(error)
        return Expected()

    def __enter(self, action: Action, value: object, own: bool) -> Any:
        """Run `action` as part of the call in progress, or as a new outermost call."""
        if self.__run is not None:
            result = action(self.__run, value, own)
        else:
            self.__run = Rewrite(self, self.__dispatch, self.__remap)
            try:
                result = action(self.__run, value, own)
            except Exception as error:
                note_path(error)
                raise
            finally:
                self.__run = None
        return value if result is UNCHANGED and KINDS[type(value)] == SCALAR else result
