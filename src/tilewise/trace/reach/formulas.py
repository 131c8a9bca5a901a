"""Give a compiled routine its formula in NumPy, so that a call of it stays lazy."""

import functools
import sys
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

from tilewise.runtime import locks
from tilewise.trace import breaks, constants, kinds, trees
from tilewise.trace.call import Call
from tilewise.trace.lazy import Lazy
from tilewise.trace.namespaces import globals_of, package_of
from tilewise.trace.reach.stand_ins import STAND_INS, Function, StandIn, is_importing

F = TypeVar("F", bound=Callable[..., Any])

_BUILT_IN = {"pyscf": "tilewise.interop.pyscf", "scipy": "tilewise.interop.scipy"}
"""The modules that have the formulas for a package. Each is imported when a call first has its package in scope."""


class _Formula(NamedTuple):
    function: Function
    holders: frozenset[str]
    """The packages that define the routine."""
    packages: frozenset[str]
    """It applies in a call that has one of these in scope."""


_formulas: dict[int, _Formula] = {}


def formula(routine: Callable[..., Any]) -> Callable[[F], F]:
    """Declare that the decorated function computes with NumPy what `routine` computes in compiled code.

    A jitted function then traces the formula in place of the routine, if the package of either is its own or is in
    `modules=`. The formula takes the routine's arguments. For those that it does not cover it returns
    `NotImplemented`, and the routine runs as a break. The routine itself is not changed.

    >>> import math
    >>> @formula(math.dist)
    ... def dist(p, q):
    ...     return np.sqrt(np.sum((p - q) ** 2))
    """
    if type(routine) is StandIn:
        routine = routine.__wrapped__
    if not callable(routine) or isinstance(routine, type):
        raise TypeError(f"formula takes the function that is to be replaced, not {routine!r}: @formula(routine).")
    holders = _holders(routine)
    if "numpy" in holders:
        raise ValueError(f"{breaks.name_of(routine)} is NumPy's own, and formulas are written in terms of those.")
    if not holders:
        raise ValueError(f"{routine!r} is no module's attribute. Give the formula to the function that calls it.")

    def register(function: F) -> F:
        if not callable(function):
            raise TypeError(f"a formula is a function, not {function!r}.")
        own = package_of(getattr(function, "__module__", None))
        _formulas[id(routine)] = _Formula(function, holders, holders | {own})
        STAND_INS.setdefault(id(routine), StandIn(routine, _by_formula)).route = _by_formula
        return function

    return register


def holders(packages: frozenset[str]) -> set[str]:
    """The packages that define the routines whose formulas apply, where `packages` are in scope."""
    for package in packages & _BUILT_IN.keys():
        _load(package)
    return {holder for each in list(_formulas.values()) if each.packages & packages for holder in each.holders}


@functools.cache
def _load(package: str) -> None:
    given = dict(_formulas)
    locks.require(_BUILT_IN[package])
    _formulas.update(given)  # The user's own win, whichever came first.


def _holders(routine: Function) -> frozenset[str]:
    name = getattr(routine, "__name__", "")
    home = sys.modules.get(getattr(routine, "__module__", None) or "")
    if home is not None and _holds(home, name, routine):
        return frozenset({package_of(home.__name__)})
    # A ufunc or an f2py routine does not say where it is from.
    modules = (each for each in sys.modules.copy().items() if isinstance(each[1], ModuleType))
    return frozenset(package_of(key) for key, module in modules if _holds(module, None, routine))


def _holds(module: ModuleType, name: str | None, routine: Function) -> bool:
    namespace = globals_of(module)
    values = namespace.copy().values() if name is None else [namespace.get(name)]
    return any(value is routine or value is STAND_INS.get(id(routine), routine) for value in values)


def _by_formula(
    call: Call, frame: FrameType, routine: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    known = _formulas[id(routine)]
    leaves = trees.leaves((arguments, keywords))
    if not known.packages & call.scope.packages or is_importing(call, frame):
        return NotImplemented
    if any(not isinstance(leaf, Lazy) and kinds.has_own_semantics(leaf) for leaf in leaves):
        return NotImplemented
    lazy = any(call.owns(leaf) for leaf in leaves)
    large = {id(leaf): leaf for leaf in leaves if kinds.is_plain(leaf) and not constants.stays_plain(call, leaf.size)}
    if not (lazy or large) or any(caller.f_code is _code(known) for caller in call.scope.callers(frame)):
        return _as_break(call, routine, arguments, keywords) if lazy else NotImplemented
    borrowed = {key: constants.borrow(call, leaf) for key, leaf in large.items()}
    given, named = trees.map_leaves(lambda leaf: borrowed.get(id(leaf), leaf), (arguments, keywords))
    result = known.function(*given, **named)
    if result is NotImplemented:
        return _as_break(call, routine, arguments, keywords) if lazy else NotImplemented
    returned = {id(array): large[key] for key, array in borrowed.items()}
    return trees.map_leaves(lambda leaf: returned.get(id(leaf), leaf), result)


def _code(known: _Formula) -> object:
    """A formula may call its own routine."""
    return getattr(known.function, "__code__", None)


def _as_break(call: Call, routine: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """The routine may write to any of its arguments, so each is handed out as `np.asarray` would."""

    def value(leaf: Any) -> Any:
        return call.hand_out(leaf, lambda concrete: concrete, breaks.name_of(routine)) if call.owns(leaf) else leaf

    arguments, keywords = trees.map_leaves(value, (arguments, keywords))
    with breaks.untraced():
        return routine(*arguments, **keywords)
