"""Put stand-ins where a package finds its functions, and take them away after the last call that needs them.

`np.zeros` is answered by the module's class, which is exchanged for one that looks at who is asking. NumPy's own
namespace is not touched, so every other thread, package and C extension gets the real function. A name from
`from numpy import zeros` has to be rebound; to anyone outside a call's scope, what it is bound to acts as `zeros`.
"""

import dis
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewise.runtime import locks
from tilewise.runtime.recent import Recent
from tilewise.trace.namespaces import contents_of, globals_of, is_compiled, package_of
from tilewise.trace.reach.stand_ins import (
    CASTS,
    STAND_INS,
    StandIn,
    current_scope,
    is_numpys,
    register_numpy,
)

_NUMPY_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"})
_KEEPS = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_NAME"})
_KEEPS_IN_OBJECT = ["LOAD_FAST", "STORE_ATTR"]
_MAX_NAMESPACES = 64
_MAX_CODES = 4096


class _Use(NamedTuple):
    """An attribute that some code loads."""

    name: str
    called: bool


class Patch:
    """A change that is in force while any call uses it. The lock is held around every method."""

    users = 0

    def apply(self) -> None:
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError


class _Names(Patch):
    """The functions among a module's globals."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.sites: list[tuple[str, Any, StandIn]] = []
        self._scanned = (-1, -1)

    def scan(self) -> None:
        """Look again if names or stand-ins have been added."""
        if self._scanned != (state := (len(self.namespace), len(STAND_INS))):
            found = ((name, _stand_in_for(value)) for name, value in self.namespace.copy().items())
            self.sites = [(name, stand_in.__wrapped__, stand_in) for name, stand_in in found if stand_in is not None]
            self._scanned = state

    def apply(self) -> None:
        self.scan()
        namespace = self.namespace
        for name, original, stand_in in self.sites:
            if namespace.get(name) is original:
                namespace[name] = stand_in

    def undo(self) -> None:
        self.scan()
        namespace = self.namespace
        for name, original, stand_in in self.sites:
            if namespace.get(name) is stand_in:
                namespace[name] = original


class _Cell(Patch):
    """A function that the jitted one has from an enclosing scope."""

    def __init__(self, cell: CellType, stand_in: StandIn) -> None:
        self._cell, self._stand_in = cell, stand_in

    def apply(self) -> None:
        self._cell.cell_contents = self._stand_in

    def undo(self) -> None:
        del _cells[id(self._cell)]
        if contents_of(self._cell) is self._stand_in:
            self._cell.cell_contents = self._stand_in.__wrapped__


class _Attribute:
    """One function of a module."""

    __slots__ = ("_name", "_namespace")

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self._name = namespace, name

    def __get__(self, module: object, owner: object = None) -> Any:
        try:
            value = self._namespace[self._name]
        except KeyError:
            raise AttributeError(self._name) from None
        frame = sys._getframe().f_back
        if frame is None or frame.f_globals.get("__package__") in _FRONT_END:
            return value
        scope = current_scope()
        if scope is None or not scope.covers(frame) or (use := _use_by(frame)) is None or use.name != self._name:
            return value
        return STAND_INS.get(id(value)) or (CASTS.get(id(value), value) if use.called else value)

    def __set__(self, module: object, value: Any) -> None:
        self._namespace[self._name] = value

    def __delete__(self, module: object) -> None:
        del self._namespace[self._name]


_FRONT_END = frozenset({"tilewise.trace", "tilewise.trace.evaluation", "tilewise.trace.functions"})
"""They do most of the asking, so they are answered first."""


class _Module(Patch):
    """One of NumPy's modules, or a compiled one that has a routine with a formula."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._plain = module, type(module)
        # With a `__getattr__`, the interpreter stops reading the module's dictionary directly.
        self._watchful = type("module", (self._plain,), {"__getattr__": _missing, "__slots__": ()})
        self._scanned = -1

    def apply(self) -> None:
        if self._scanned != len(STAND_INS):
            self._scanned, namespace = len(STAND_INS), vars(self._module)
            for name, value in namespace.copy().items():
                if id(value) in STAND_INS or id(value) in CASTS:
                    setattr(self._watchful, name, _Attribute(namespace, name))
        self._module.__class__ = self._watchful

    def undo(self) -> None:
        self._module.__class__ = self._plain


def _missing(module: ModuleType, name: str) -> Any:
    return ModuleType.__getattribute__(module, name)


_lock = locks.table_lock()
_namespaces: dict[int, _Names] = {}
_packages: dict[str, tuple[object, list[Patch]]] = {}
_compiled_modules: dict[ModuleType, _Module] = {}
_cells: dict[int, _Cell] = {}
_loads: Recent[tuple[CodeType, dict[int, _Use]]] = Recent(_MAX_CODES)


def apply(
    packages: Iterable[str], namespaces: Iterable[dict[str, Any]], cells: Sequence[CellType], held: list[Patch]
) -> None:
    """Stand-ins for NumPy's attributes, for the globals of `packages`, and for those in `namespaces` and `cells`.

    Each patch is added to `held`, so that the caller can `undo` it even if this is interrupted.
    """
    with _lock:
        wanted: list[Patch] = [*_numpy_modules(), *map(_names, namespaces)]
        for package in packages:
            wanted += _package(package)
        for cell in cells:
            if (stand_in := _stand_in_for(contents_of(cell))) is not None:
                wanted.append(_cells.setdefault(id(cell), _Cell(cell, stand_in)))
        for patch in wanted:
            patch.users += 1
            held.append(patch)
            patch.apply()


def undo(held: Iterable[Patch]) -> None:
    with _lock:
        for patch in held:
            patch.users -= 1
            if not patch.users:
                patch.undo()
        if len(_namespaces) > _MAX_NAMESPACES:
            _forget_idle_namespaces()


@functools.cache
def _numpy_modules() -> list[_Module]:
    register_numpy()
    modules = (functools.reduce(getattr, name.split(".")[1:], np) for name in _NUMPY_MODULES)
    return [_Module(module) for module in modules]


def _names(namespace: dict[str, Any]) -> _Names:
    if id(namespace) not in _namespaces:
        _namespaces[id(namespace)] = _Names(namespace)
    return _namespaces[id(namespace)]


def _forget_idle_namespaces() -> None:
    """Those of no module would otherwise be kept alive, with all their arrays."""
    if len(_namespaces) > _MAX_NAMESPACES + sum(len(found) for _, found in _packages.values()):
        listed = {id(names) for _, found in _packages.values() for names in found}
        for key, names in list(_namespaces.items()):
            if not names.users and id(names) not in listed:
                del _namespaces[key]


def _package(package: str) -> list[Patch]:
    """The modules that have something to patch. They are sought again after any import."""
    state = len(sys.modules), len(STAND_INS), id(sys.modules.get(package))
    known = _packages.get(package)
    if known is None or known[0] != state:
        modules = (module for name, module in sys.modules.copy().items() if package_of(name) == package)
        found = (_patch_for(module, package) for module in modules if isinstance(module, ModuleType))
        known = _packages[package] = state, [patch for patch in found if patch is not None]
    return known[1]


def _patch_for(module: ModuleType, package: str) -> Patch | None:
    namespace = globals_of(module)
    if package_of(namespace.get("__name__")) != package:  # Another package's module, under a second name.
        return None
    names = _namespaces.get(id(namespace)) or _Names(namespace)
    names.scan()
    if not (is_compiled(module) or namespace["__name__"] in sys.builtin_module_names):
        return _namespaces.setdefault(id(namespace), names) if names.sites else None
    # Cython code takes what `empty` returns for an array without checking, so its own globals must stay real.
    if all(is_numpys(original) for _, original, _ in names.sites):
        return None
    return _compiled_modules.setdefault(module, _Module(module))


def _stand_in_for(value: Any) -> StandIn | None:
    return value if type(value) is StandIn else STAND_INS.get(id(value))


def _use_by(frame: FrameType) -> _Use | None:
    """What the frame's own instruction looks up. C code has no frame, and would pass for its caller."""
    while frame.f_code.co_name == "__getattr__" and frame.f_back is not None:  # A module that forwards to NumPy.
        frame = frame.f_back
    code = frame.f_code
    known = _loads.get(id(code))
    if known is None:
        known = code, dict(_uses(code))
        _loads.put(id(code), known)
    return known[1].get(frame.f_lasti)


def _uses(code: CodeType) -> Iterator[tuple[int, _Use]]:
    """The attributes that code loads, by offset, but for those that it only keeps or compares by identity."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    calls = {_start(step) for step in steps if step.opname.startswith("CALL")} - {(None, None)}
    for position, step in enumerate(steps):
        after = [later.opname for later in steps[position + 1 : position + 3]]
        if step.opname in _LOADS and not ("IS_OP" in after or after[0] in _KEEPS or after == _KEEPS_IN_OBJECT):
            yield step.offset, _Use(step.argval, _start(step) in calls and after[0] not in _LOADS)


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    """Where in the source its expression starts. That of a call starts with its function."""
    place = step.positions
    return (None, None) if place is None or place.col_offset is None else (place.lineno, place.col_offset)
