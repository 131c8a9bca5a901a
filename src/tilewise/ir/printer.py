"""Lay a tree out as lines of text, once `format_tree` has checked and merged its options.

Nothing here recurses, so depth is no limit, in a fold or outside one.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewise.ir.node import MISSING, Node
from tilewise.ir.notation import TIGHTEST, Operand, Pieces
from tilewise.ir.selection import Choice, Rules, Treatment, choose
from tilewise.ir.structural import structural_equal
from tilewise.ir.traversal import DICT, INTERNED, KINDS, SCALAR, SEQUENCE, sorted_items
from tilewise.ir.variables import PrimType, Var

Formatter = Callable[[Any], str]


class Notation:
    """A formatter that leaves its operands to the printer. Called directly, it uses `standalone`."""

    def __init__(self, spell: Callable[[Any, int], Pieces], standalone: Formatter) -> None:
        self.spell = spell
        self._standalone = standalone

    def __call__(self, node: Node) -> str:
        return self._standalone(node)


class _Column(NamedTuple):
    """A field of a class that is not hidden."""

    name: str
    choice: Choice
    defines: bool
    omitted: object
    """The value for which the field is left out, or `MISSING`."""


class _Edge(NamedTuple):
    label: str
    value: Any
    depth: int
    spelled_out: bool
    """A variable here shows `name = Var(...)`, and not only its name."""


class _Bare(str):
    """Text that is shown without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _is_scalar(value: object) -> bool:
    return KINDS[type(value)] == SCALAR or isinstance(value, enum.Enum)


def _leaf_text(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}({value.name or value.value})"
    return repr(value) if KINDS[type(value)] == SCALAR else f"<{type(value).__name__}>"


def _items(container: Any) -> list[tuple[str, object]]:
    """Return the contents of a container, each with its subscript."""
    if KINDS[type(container)] == SEQUENCE:
        return [(f"[{index}]", item) for index, item in enumerate(container)]
    if (items := sorted_items(container)) is not None:
        return [(f"[{_leaf_text(key)}]", item) for key, item in items]
    return [(f"[{index}][{side}]", pair[side]) for index, pair in enumerate(container.items()) for side in (0, 1)]


def _brackets(container: object) -> str:
    return "{}" if isinstance(container, dict) else "[]"


def _joined(opening: str, groups: list[Pieces], closing: str) -> Pieces:
    return [opening, *[piece for group in groups for piece in (", ", *group)][1:], closing]


class Printer:
    """The options of one call, and what follows from them for each class."""

    def __init__(
        self,
        caller: Rules,
        defaults: Rules,
        formatters: Mapping[type, Formatter],
        max_depth: int | None,
        show_defaults: bool,
    ) -> None:
        self._caller = caller
        self._defaults = defaults
        self._formatters = formatters
        self._max_depth = float("inf") if max_depth is None else max_depth
        self._show_defaults = show_defaults
        self._columns: dict[type, list[_Column]] = {}
        self._formatter_by_class: dict[type, Formatter | None] = {}
        self._ancestors: set[int] = set()

    def tree(self, root: object) -> str:
        """Return the lines of `root`, joined."""
        lines: list[str] = []
        # An int is the id of an ancestor to leave. An edge comes with its indent, and whether it is the last there.
        stack: list[int | tuple[_Edge, str, bool]] = [(_Edge("", root, 0, isinstance(root, Var)), "", True)]
        while stack:
            task = stack.pop()
            if isinstance(task, int):
                self._ancestors.remove(task)
                continue
            edge, indent, last = task
            header, edges = self._describe(edge)
            if edge.depth == 0:
                lines.append(type(root).__name__ if header is None else header)
            elif header is not None:
                lines.append(f"{indent}{'└── ' if last else '├── '}{edge.label}: {header}")
                indent += "    " if last else "│   "
                last = True
            if edges:
                self._ancestors.add(id(edge.value))
                stack += (id(edge.value), (edges.pop(), indent, last))
                stack += [(below, indent, False) for below in reversed(edges)]
        return "\n".join(lines)

    def fold(self, root: object, depth: int) -> str:
        """Return all that is visible of `root` on one line."""
        text: list[str] = []
        stack: list[str | int | tuple[object, int, int]] = [(root, depth, TIGHTEST)]
        while stack:
            task = stack.pop()
            if isinstance(task, str):
                text.append(task)
            elif isinstance(task, int):
                self._ancestors.remove(task)
            else:
                value, depth, context = task
                pieces = self._spell(value, depth, context)
                if isinstance(pieces, str):
                    text.append(pieces)
                    continue
                self._ancestors.add(id(value))
                stack.append(id(value))
                stack += [p if isinstance(p, str) else (p.value, depth + p.steps, p.context) for p in reversed(pieces)]
        return "".join(text)

    def _describe(self, edge: _Edge) -> tuple[str | None, list[_Edge]]:
        """Return the header of a value and its edges. A container that flattens into its edges has no header."""
        label, value, depth, spelled_out = edge
        kind = KINDS[type(value)]
        if kind >= SCALAR:
            return _leaf_text(value), []
        if isinstance(value, Var) and not spelled_out:
            return str(value.name), []
        if stub := self._stub(value, depth):
            return f"{value.name} = {stub}" if isinstance(value, Var) else stub, []
        if kind > INTERNED:
            return None, [_Edge(label + key, item, depth + 1, spelled_out) for key, item in _items(value)]

        inline, edges = [], []
        self._ancestors.add(id(value))
        for column, item in self._visible(value):
            treatment = column.choice.treatment
            if treatment is Treatment.FOLD:
                inline.append(f"{column.name}={self.fold(item, depth + 1)}")
            elif treatment is Treatment.PLAIN and _is_scalar(item):
                inline.append(f"{column.name}={_leaf_text(item)}")
            else:
                edges.append(_Edge(column.name, item, depth + 1, column.defines or treatment is Treatment.EXPAND))
        self._ancestors.remove(id(value))
        header = type(value).__name__ + (f"({', '.join(inline)})" if inline or not edges else "")
        return f"{value.name} = {header}" if isinstance(value, Var) else header, edges

    def _spell(self, value: Any, depth: int, context: int) -> str | Pieces:
        """Return the text of a value in a fold, or the pieces of it."""
        if depth > self._max_depth:
            return "..."
        formatter = self._formatter(type(value))
        if isinstance(formatter, Notation):
            return "<cycle>" if id(value) in self._ancestors else formatter.spell(value, context)
        if formatter is not None:
            text = formatter(value)
            if not isinstance(text, str) or text.splitlines() not in ([], [text]):
                raise TypeError(f"the fold formatter for {type(value).__name__} must return one line, not {text!r}")
            return text
        kind = KINDS[type(value)]
        if kind >= SCALAR:
            return _leaf_text(value)
        if stub := self._stub(value, depth):
            return stub
        if kind == SEQUENCE:
            return _joined("[", [[Operand(item)] for item in value], "]")
        if kind == DICT:
            items = sorted_items(value) or value.items()
            return _joined("{", [[Operand(key), ": ", Operand(item)] for key, item in items], "}")
        fields: list[Pieces] = [[f"{column.name}=", Operand(item)] for column, item in self._visible(value)]
        return _joined(f"{type(value).__name__}(", fields, ")")

    def _stub(self, value: Any, depth: int) -> str | None:
        """Return what stands for a node or container whose contents are not shown, if they are not."""
        if id(value) in self._ancestors:
            return "<cycle>"
        if isinstance(value, Node):
            return f"{type(value).__name__}(...)" if depth >= self._max_depth and self._visible(value) else None
        if not value:
            return _brackets(value)
        return "...".join(_brackets(value)) if depth >= self._max_depth else None

    def _visible(self, node: Node) -> list[tuple[_Column, object]]:
        cls = type(node)
        if cls not in self._columns:
            self._columns[cls] = self._columns_of(cls)
        visible = []
        for column in self._columns[cls]:
            item = getattr(node, column.name)
            if column.omitted is MISSING or not structural_equal(item, column.omitted):
                visible.append((column, _Bare(item) if isinstance(node, PrimType) and column.name == "dtype" else item))
        return visible

    def _columns_of(self, cls: type[Node]) -> list[_Column]:
        columns = []
        for name, spec in cls.__layout__.fields.items():
            choice = choose(cls, name, self._caller, self._defaults)
            if choice.treatment is Treatment.HIDE or (name == "name" and issubclass(cls, Var)):
                continue
            omitted: object = MISSING
            if not (self._show_defaults or choice.requested):
                omitted = spec.default if spec.default_factory is None else spec.default_factory()
            columns.append(_Column(name, choice, spec.defines, omitted))
        return columns

    def _formatter(self, cls: type) -> Formatter | None:
        if cls not in self._formatter_by_class:
            formatter = next((self._formatters[base] for base in cls.__mro__ if base in self._formatters), None)
            # A notation cannot leave an operand out, so a node with a field that the caller hides is spelled in full.
            if isinstance(formatter, Notation) and issubclass(cls, Node) and self._caller_hides_part_of(cls):
                formatter = None
            self._formatter_by_class[cls] = formatter
        return self._formatter_by_class[cls]

    def _caller_hides_part_of(self, cls: type[Node]) -> bool:
        return any(
            choose(cls, name, self._caller, self._defaults).treatment is Treatment.HIDE
            and choose(cls, name, {}, self._defaults).treatment is not Treatment.HIDE
            for name in cls.__layout__.fields
        )
