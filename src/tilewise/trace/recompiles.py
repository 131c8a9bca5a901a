"""Warn once of a function that keeps needing new programs, and say what differs between them."""

import warnings
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import NamedTuple

from tilewise.errors import RecompileWarning
from tilewise.options import Options
from tilewise.trace.segment import Segment, Structure
from tilewise.trace.spec import describe

MOST_PROGRAMS = 32
"""For the work that ends at one line. A function with many breaks has many programs, but each at a line of its own."""

_MOST_FUNCTIONS = 256
_MOST_LINES = 64

_ADVICE = {
    "shapes": "Pad the arrays to a few sizes.",
    "dtypes": "Convert the arrays to one dtype.",
    "strides": "Pass contiguous arrays.",
    "operations": "An index, a length or a count of rounds that is a Python number is compiled in.",
    "options": "Keep the options the same.",
}


class _Seen(NamedTuple):
    programs: int
    structure: Structure
    options: Options
    differences: dict[str, str]
    """The latest example of each kind."""


_functions: dict[Hashable, dict[tuple[str, int], _Seen] | None] = {}
"""By function and then by line, oldest first. None stands for a function that has had its warning."""


def note(owner: Hashable, segment: Segment, options: Options) -> None:
    """Count a new program. The caller holds the compiler's lock."""
    lines = _functions[owner] = _functions.pop(owner, {})
    if len(_functions) > _MOST_FUNCTIONS:
        del _functions[next(iter(_functions))]
    if lines is None or not segment.lines:
        return
    line = segment.lines[-1]
    last = lines.pop(line, _Seen(0, segment.structure, options, {}))
    differences = last.differences | dict(_differences(last, segment.structure, options))
    lines[line] = _Seen(last.programs + 1, segment.structure, options, differences)
    if len(lines) > _MOST_LINES:
        del lines[next(iter(lines))]
    if last.programs >= MOST_PROGRAMS and differences:
        _functions[owner] = None
        name = f"`{owner.co_qualname}`" if isinstance(owner, CodeType) else "This function"
        varying = " ".join(f"The {kind} vary: {example}. {_ADVICE[kind]}" for kind, example in differences.items())
        message = f"{name} has needed more than {MOST_PROGRAMS} programs, and each takes time to compile. {varying}"
        warnings.warn_explicit(message, RecompileWarning, *line)


def _differences(last: _Seen, structure: Structure, options: Options) -> Iterator[tuple[str, str]]:
    for name in ("memory", "threads"):
        if (before := getattr(last.options, name)) != (after := getattr(options, name)):
            yield "options", f"{name}={before}, then {name}={after}"
    old, new = last.structure, structure
    if len(old.feeds) != len(new.feeds) or len(old.steps) != len(new.steps):
        yield "operations", ", then ".join(f"{len(each.steps)} on {len(each.feeds)} arrays" for each in (old, new))
        return
    for was, now in zip(old.feeds, new.feeds, strict=True):
        if was[:2] != now[:2]:
            yield "shapes" if was[0] != now[0] else "dtypes", f"{describe(*was[:2])}, then {describe(*now[:2])}"
            return
        if was != now:
            yield "strides", f"{was[2]}, then {now[2]}, for {describe(*now[:2])}"
            return
    for first, second in zip(old.steps, new.steps, strict=True):
        if first != second:
            yield "operations", ", then ".join(_spell(step[0], step[2], step[3]) for step in (first, second))
            return


def _spell(name: str, attributes: tuple[tuple[str, object], ...], shape: tuple[int, ...]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in attributes)}) of shape {list(shape)}"
