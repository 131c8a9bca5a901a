"""Find the compiled code for a segment.

Programs are shared by every function in the process. They are keyed by structure, the scalars that are compiled in,
the options and the environment's settings. A scalar is compiled in until a function is seen to change it; from then on
it is an argument, so a time step costs one more compilation and no more.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewise import programs
from tilewise.options import Options
from tilewise.runtime import locks
from tilewise.runtime.program import Program
from tilewise.runtime.recent import Recent
from tilewise.trace import encoding, files, recompiles
from tilewise.trace.cost import Cost, measure
from tilewise.trace.limits import NONE, Limits
from tilewise.trace.segment import Segment, Structure, checks, result_dtypes, to_graph
from tilewise.trace.spec import Array, DType, Spec

MAX_PROGRAMS = 256


class Interned:
    """A structure as a key. It is hashed and compared once, however many tables it is looked up in."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self._hash = hash(structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Interned) and self.structure == other.structure

    @functools.cached_property
    def cost(self) -> Cost:
        return measure(self.structure)


class Compiled(NamedTuple):
    program: Program
    parameters: tuple[int, ...]
    """The positions of the scalars that it takes as arguments."""
    dtypes: tuple[DType, ...]
    """Those of its results."""
    options: Options
    checks: tuple[Limits, ...] = ()
    media: files.Media = ()
    direct: bool = False
    """The program takes and gives NumPy's arrays as they are, and nothing else."""

    def __call__(
        self, feeds: Sequence[Array], scalars: Sequence[np.generic], destinations: Mapping[int, Array] | None = None
    ) -> list[Array]:
        """`destinations` has the arrays that receive the results at some positions."""
        arrays = (
            (*feeds, *[np.asarray(scalars[position]) for position in self.parameters]) if self.parameters else feeds
        )
        if self.direct and Spec not in map(type, arrays):  # A dataset has to be read first.
            return self.program(arrays, destinations, self.options)
        stored = files.destinations(destinations, self.media) if destinations else None
        results = self.program(files.arguments(arrays, self.media), stored, self.options)
        for limits, offender in zip(self.checks, results[len(self.dtypes) :], strict=True):
            if offender != NONE:
                limits.refuse(int(offender))
        given, typed = destinations or {}, enumerate(zip(results, self.dtypes, strict=False))
        return [given[at] if at in given else encoding.from_stored(*each) for at, each in typed]


Bits = tuple[bytes | None, ...]
"""Each scalar's bytes, or None for one that varies."""

_programs: Recent[Compiled] = Recent(MAX_PROGRAMS)
_structures: Recent[Interned] = Recent(MAX_PROGRAMS)
_scalars: Recent[Bits] = Recent(4 * MAX_PROGRAMS)
_generation = [object()]


def interned(segment: Segment) -> Interned:
    """The same object for all recent segments with one structure."""
    found = _structures.get(structure := Interned(segment.structure))
    if found is None:
        _structures.put(structure, found := structure)
    return found


def compiled(segment: Segment, options: Options, owner: Hashable, structure: Interned | None = None) -> Compiled:
    """The code for a segment of the function `owner`. `structure` is `interned(segment)`, if that is at hand."""
    structure = structure or interned(segment)
    bits = _settled_bits(segment, (owner, structure))
    found = _programs.get(key := _key(structure, bits, options))
    if found is None:
        with locks.compiler:
            found = _programs.get(key)  # Another thread may have made it meanwhile.
            if found is None:
                parameters = tuple(position for position, known in enumerate(bits) if known is None)
                program = programs.obtain((segment.structure, bits), lambda: to_graph(segment, parameters), options)
                dtypes, limits = result_dtypes(segment.structure), checks(segment.structure)
                media, given = segment.structure.media, (dtype for _, dtype, _ in segment.structure.feeds)
                plain = all(map(encoding.is_plain, (*given, *segment.structure.scalars, *dtypes)))
                found = Compiled(program, parameters, dtypes, options, limits, media, plain and not (limits or media))
                _programs.put(key, found)
                recompiles.note(owner, segment, options)
    return found if found.options is options else found._replace(options=options)


def recalled(segment: Segment, options: Options, owner: Hashable) -> Compiled:
    """As `compiled`, but raises `LookupError` if the code is not at hand."""
    structure = interned(segment)
    if (found := _programs.get(_key(structure, _settled_bits(segment, (owner, structure)), options))) is None:
        raise LookupError("the segment has not been compiled")
    return found._replace(options=options)


def _key(structure: Interned, bits: Bits, options: Options) -> Hashable:
    return structure, bits, options.for_planning, programs.settings()


def _settled_bits(segment: Segment, key: Hashable) -> Bits:
    if not segment.scalars:
        return ()
    bits: Bits = tuple([scalar.data.tobytes() for scalar in segment.scalars])
    before = _scalars.get(key)
    if before != bits:
        if before is not None:
            bits = tuple([old if old == new else None for old, new in zip(before, bits, strict=True)])
        if before != bits:
            _scalars.put(key, bits)
    return bits


def generation() -> object:
    """It is another object after `clear`, for those who keep code of their own."""
    return _generation[0]


def clear() -> None:
    _generation[0] = object()
    _programs.clear()
    _scalars.clear()
