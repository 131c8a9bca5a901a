"""Say where in a tree a rewrite failed, and return failures as values.

An exception that passes through a mutator keeps its type and identity. It gains a path, which `error_path`
returns and its traceback shows as a note.
"""

from typing import Any, Generic, NamedTuple, TypeVar

from tilewise.errors import Error
from tilewise.ir.node import Node
from tilewise.ir.traversal import DICT, KINDS, SEQUENCE

T = TypeVar("T")

_TRAIL = "_tilewise_trail"
_NOTE_PREFIX = "while rewriting "
_STEPS_IN_NOTE = 12


class InternalError(Error):
    """A pass raised something other than a `tw.Error`. That exception is the `__cause__`."""


class PathStep(NamedTuple):
    """A node above a failure, and its field that leads there, such as `body[2]`.

    `field` is `None` for the node that failed, and for one whose handler went on to something other than a child.
    """

    node: Node
    field: str | None

    def __str__(self) -> str:
        return type(self.node).__name__ + (f".{self.field}" if self.field else "")


class _Trail:
    """The steps so far, and the value that the next node up has to find among its fields."""

    def __init__(self, innermost: object = None) -> None:
        self.steps: list[PathStep] = []
        self.last = innermost

    def __reduce__(self) -> tuple[object, ...]:
        # An exception sent to another process keeps its note, and leaves the tree behind.
        return _Trail, ()


def error_path(error: BaseException) -> tuple[PathStep, ...]:
    """Return the nodes and fields that lead to a mutator's failure, innermost first."""
    trail = vars(error).get(_TRAIL)
    return tuple(trail.steps) if trail else ()


def _find_field(node: Node, child: object) -> str | None:
    layout = node.__layout__
    stack: list[tuple[str, Any]] = list(zip(layout.visited, layout.visited_values(node), strict=True))[::-1]
    seen = set()
    while stack:
        label, value = stack.pop()
        if value is child:
            return label
        kind = KINDS[type(value)]
        if kind in (SEQUENCE, DICT) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if kind == DICT else enumerate(value)
            stack += [(f"{label}[{key!r}]", item) for key, item in items][::-1]
    return None


def extend_path(error: Exception, value: object) -> None:
    """Record that `error` is leaving the rewrite of `value`."""
    trail = vars(error).get(_TRAIL)
    if trail is None:
        trail = vars(error)[_TRAIL] = _Trail(value)
        if isinstance(value, Node):
            trail.steps.append(PathStep(value, None))
    elif isinstance(value, Node) and value is not trail.last:
        trail.steps.append(PathStep(value, _find_field(value, trail.last)))
        trail.last = value


def note_path(error: Exception) -> None:
    """Put the path so far into the exception's notes, in place of any shorter one."""
    if path := error_path(error):
        words = [str(step) for step in path[:_STEPS_IN_NOTE]]
        if len(path) > _STEPS_IN_NOTE:
            words.append(f"{len(path) - _STEPS_IN_NOTE} more")
        notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_NOTE_PREFIX)]
        vars(error)["__notes__"] = [*notes, _NOTE_PREFIX + ", in ".join(words)]


class Expected(Generic[T]):
    """A `value` or an `error`. The one that is absent is `None`."""

    __slots__ = ("error", "value")

    def __init__(self, value: T | None = None, error: Error | None = None) -> None:
        self.value = value
        self.error = error

    @property
    def ok(self) -> bool:
        """Whether the call succeeded."""
        return self.error is None

    def __repr__(self) -> str:
        return f"Expected(value={self.value!r})" if self.ok else f"Expected(error={self.error!r})"


def failure(error: Exception) -> Expected[Any]:
    """Wrap a `tw.Error` as it is, and any other exception as the cause of an `InternalError` with the same path."""
    if not isinstance(error, Error):
        cause, error = error, InternalError(f"{type(error).__name__}: {error}")
        error.__cause__ = cause
        vars(error)[_TRAIL] = vars(cause).get(_TRAIL)
    note_path(error)
    return Expected(error=error)
