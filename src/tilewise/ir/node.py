"""Declare the nodes of a tree.

Takes a class body with annotated fields, as a dataclass has, and returns a class with slots, a constructor and
a `Layout`, from which traversal, comparison, rewriting and printing follow. Annotations are never evaluated.
Nodes compare and hash by identity.
"""

import enum
import reprlib
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, Final, TypeVar, dataclass_transform, get_origin

from tilewise.ir.interning import SELF_KEYED, InternTable, key_of

N = TypeVar("N", bound="Node")


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING: Final = _Missing.MISSING


class Field:
    """One declared field. `default` is `MISSING` if there is none."""

    __slots__ = ("default", "default_factory", "defines", "ignored", "kw_only")

    def __init__(
        self, default: object, default_factory: Callable[[], object] | None, defines: bool, ignored: bool, kw_only: bool
    ) -> None:
        self.default = default
        self.default_factory = default_factory
        self.defines = defines
        self.ignored = ignored
        self.kw_only = kw_only

    @property
    def required(self) -> bool:
        """Whether the constructor must be given this field."""
        return self.default is MISSING and self.default_factory is None


def field(
    *,
    default: Any = MISSING,
    default_factory: Callable[[], Any] | None = None,
    defines: bool = False,
    ignored: bool = False,
    kw_only: bool = False,
) -> Any:
    """Give a field a default or a role.

    A field that `defines` holds variables, bare or in containers, that this node binds. An `ignored` one is
    carried along by rewrites, but is not traversed, compared, hashed or used for interning.
    """
    if default is not MISSING and default_factory is not None:
        raise ValueError("a field takes `default` or `default_factory`, not both")
    if defines and ignored:
        raise ValueError("an ignored field cannot define variables")
    if isinstance(default, list | dict | set):
        raise ValueError(f"every node would share this default {type(default).__name__}: use `default_factory`")
    return Field(default, default_factory, defines, ignored, kw_only)


def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    if names:
        get = attrgetter(names[0])
        return lambda node: (get(node),)
    return lambda node: ()


class Layout:
    """What a node class declares, in the forms that its readers need."""

    __slots__ = ("build", "fields", "interned", "positions", "post_init", "values", "visited", "visited_values")

    build: Callable[..., Any]
    """Make a node from the values of all fields, in order."""

    def __init__(self, fields: dict[str, Field], interned: bool, post_init: bool) -> None:
        self.fields = fields
        self.positions = {name: position for position, name in enumerate(fields)}
        self.interned = interned
        self.post_init = post_init
        self.visited = tuple(name for name, spec in fields.items() if not spec.ignored)
        self.values = _getter(tuple(fields))
        self.visited_values = _getter(self.visited)


def _annotations(namespace: dict[str, Any]) -> dict[str, object]:
    if sys.version_info >= (3, 14) and "__annotations__" not in namespace:
        import annotationlib

        if annotate := annotationlib.get_annotate_from_class_namespace(namespace):
            return annotationlib.call_annotate_function(annotate, annotationlib.Format.STRING)
    return dict(namespace.get("__annotations__", {}))


def _is_class_variable(annotation: object) -> bool:
    if isinstance(annotation, str):
        return annotation.partition("[")[0].rpartition(".")[2].strip("'\" ") == "ClassVar"
    return annotation is ClassVar or get_origin(annotation) is ClassVar


def _take_fields(class_name: str, namespace: dict[str, Any]) -> dict[str, Field]:
    """Remove the defaults from a class body, where they would collide with the slots."""
    fields = {}
    for name, annotation in _annotations(namespace).items():
        if not _is_class_variable(annotation):
            value = namespace.pop(name, MISSING)
            fields[name] = value if isinstance(value, Field) else field(default=value)
    for name, value in namespace.items():
        if isinstance(value, Field):
            raise TypeError(f"{class_name}.{name} needs an annotation to be a field")
        if name in ("__init__", "__new__"):
            raise TypeError(f"{class_name} cannot define {name}, since rewrites rebuild it: use __post_init__")
        if name in ("__eq__", "__hash__"):
            raise TypeError(f"{class_name} cannot define {name}: nodes compare by identity, or by structural_equal")
    return fields


def _parameters(cls: type, fields: dict[str, Field]) -> tuple[list[str], list[str]]:
    """Return the source of the positional and of the keyword-only parameters."""
    positional: list[str] = []
    keyword: list[str] = []
    for name, spec in fields.items():
        if spec.required and not spec.kw_only and positional and "=" in positional[-1]:
            raise TypeError(f"{cls.__name__}.{name} needs a default or kw_only=True, as it follows a field with one")
        (keyword if spec.kw_only else positional).append(name if spec.required else f"{name}=__default_{name}")
    return positional, keyword


def _interning_body(cls: type, layout: Layout, scope: dict[str, Any]) -> list[str]:
    table = InternTable()
    scope.update(__find=table.entries.get, __publish=table.publish, __allocate=object.__new__, __settle=_settle)
    scope.update(__type=type, __self_keyed=SELF_KEYED, __key_of=key_of)
    scope.update({f"__set_{name}": getattr(cls, name).__set__ for name in layout.fields})
    parts = "".join(f"{name} if __type({name}) in __self_keyed else __key_of({name}), " for name in layout.visited)
    return [
        f"__key = ({parts})",
        "__entry = __find(__key)",
        "if __entry is not None and (__node := __entry()) is not None: return __node",
        "__node = __allocate(__self)",
        *(f"__set_{name}(__node, {name})" for name in layout.fields),
        f"return __publish({'__settle(__node)' if layout.post_init else '__key'}, __node)",
    ]


def _install_constructor(cls: type, layout: Layout) -> None:
    """Generate straight-line code, which is several times as fast as a loop over the fields."""
    scope: dict[str, Any] = {"__missing": MISSING, "__class": cls}
    body = []
    for name, spec in layout.fields.items():
        scope[f"__default_{name}"] = spec.default
        if spec.default_factory is not None:
            scope[f"__factory_{name}"] = spec.default_factory
            body.append(f"if {name} is __missing: {name} = __factory_{name}()")
    if layout.interned:
        body += _interning_body(cls, layout, scope)
    else:
        body += [f"__self.{name} = {name}" for name in layout.fields]
        body.append("__self.__post_init__()" if layout.post_init else "pass")

    method = "__new__" if layout.interned else "__init__"
    positional, keyword = _parameters(cls, layout.fields)
    signature = ", ".join(["__self", "/", *positional, *(["*", *keyword] if keyword else [])])
    source = f"def {method}({signature}):\n    " + "\n    ".join(body)
    if keyword:
        arguments = ", ".join(f"{name}={name}" for name in layout.fields)
        source += f"\n__build = lambda {', '.join(layout.fields)}: __class({arguments})"
    exec(source, scope)

    scope[method].__qualname__ = f"{cls.__qualname__}.{method}"
    setattr(cls, method, staticmethod(scope[method]) if layout.interned else scope[method])
    layout.build = scope.get("__build", cls)


_settling: set[int] = set()
"""The ids of the interned nodes whose `__post_init__` is running, and may still assign to fields."""


def _settle(node: Any) -> tuple[object, ...]:
    """Run `__post_init__` on a new interned node, and return the key of what it left in the fields."""
    _settling.add(id(node))
    try:
        node.__post_init__()
    finally:
        _settling.remove(id(node))
    return tuple(map(key_of, node.__layout__.visited_values(node)))


def _set_if_not_key(node: "Node", name: str, value: object) -> None:
    if name in node.__layout__.visited and id(node) not in _settling:
        raise AttributeError(f"{type(node).__name__} is interned, so `{name}` cannot change: use ir.replace")
    object.__setattr__(node, name, value)


def _reduce_interned(node: "Node") -> tuple[object, ...]:
    return _restore, (type(node), *node.__layout__.values(node))


def _restore(cls: "type[Node]", *values: object) -> object:
    return cls.__layout__.build(*values)


class _NodeMeta(type):
    """A metaclass, because slots have to be chosen before the class exists."""

    __layout__: Layout

    def __new__(
        mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], interned: bool | None = None, **options: Any
    ) -> "_NodeMeta":
        parents = [base.__layout__ for base in reversed(bases) if isinstance(base, _NodeMeta)]
        inherited = {key: spec for parent in parents for key, spec in parent.fields.items()}
        declared = _take_fields(name, namespace)
        if hidden := sorted(inherited.keys() & namespace.keys()):
            raise TypeError(f"{name}.{hidden[0]} hides an inherited field: annotate it to give the field a default")
        if any(parent.interned for parent in parents):
            if interned is False:
                raise TypeError(f"{name} inherits from an interned class, so it is interned too")
            interned = True

        fields = inherited | declared
        namespace["__slots__"] = (*namespace.get("__slots__", ()), *(key for key in declared if key not in inherited))
        namespace.setdefault("__match_args__", tuple(key for key, spec in fields.items() if not spec.kw_only))
        if interned:
            namespace.update(__init__=object.__init__, __setattr__=_set_if_not_key, __reduce__=_reduce_interned)
        cls = super().__new__(mcs, name, bases, namespace, **options)
        cls.__layout__ = Layout(fields, bool(interned), hasattr(cls, "__post_init__"))
        _install_constructor(cls, cls.__layout__)
        SELF_KEYED.add(cls)
        return cls


class _Brief(reprlib.Repr):
    """Cuts a node's `repr` short, since the whole of a shared graph can be exponentially long."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 4
        self.maxstring = self.maxother = 80

    def repr1(self, x: Any, level: int) -> str:
        if not isinstance(x, Node) or (level < self.maxlevel and type(x).__repr__ is not Node.__repr__):
            return super().repr1(x, level)
        if level <= 0:
            return f"{type(x).__name__}(...)"
        parts = (f"{name}={self.repr1(getattr(x, name, MISSING), level - 1)}" for name in x.__layout__.visited)
        return f"{type(x).__name__}({', '.join(parts)})"


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class Node(metaclass=_NodeMeta):
    """The base of every tree's nodes. Subclasses declare fields as a dataclass does.

    With `class Name(Node, interned=True)`, equal fields give the same object, which is then read-only.
    An optional `__post_init__` checks or normalises the fields. It runs again whenever a rewrite changes one.
    """

    __slots__ = ("__weakref__",)
    __layout__: ClassVar[Layout]

    def __init_subclass__(cls, interned: bool = False) -> None:
        # The metaclass consumes `interned`. It is named here for type checkers.
        super().__init_subclass__()

    def __repr__(self) -> str:
        return _Brief().repr(self)


def replace(node: N, /, **changes: object) -> N:
    """Return a node of the same class with some fields changed. The others hold the same objects."""
    layout = node.__layout__
    values = list(layout.values(node))
    for name, value in changes.items():
        if name not in layout.positions:
            raise TypeError(f"{type(node).__name__} has no field `{name}`")
        values[layout.positions[name]] = value
    result: N = layout.build(*values)
    return result
