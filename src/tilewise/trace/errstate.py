"""Whether NumPy's floating-point error state lets an operation be compiled. Nearly every operation asks."""

import functools
import sys
from collections.abc import Callable

import numpy as np

# NumPy keeps the state in an object that never changes, and `np.geterr` takes ten times as long to spell it out.
_variable = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
_state: Callable[[], object] = object if _variable is None else _variable.get


def is_quiet() -> bool:
    """Whether no error would raise or call, which compiled code cannot do."""
    return _is_quiet(_state())


@functools.lru_cache(maxsize=16)
def _is_quiet(state: object) -> bool:
    return {"raise", "call"}.isdisjoint(np.geterr().values())
