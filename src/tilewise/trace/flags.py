"""`ndarray.flags` for a lazy array, from the strides that NumPy would have used."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilewise.trace import layout

if TYPE_CHECKING:
    from tilewise.trace.lazy import Lazy

_FLAG_LETTERS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "O": "owndata", "A": "aligned"}


class Flags:
    __slots__ = ("_array",)
    writebackifcopy = False

    def __init__(self, array: Lazy) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return layout.is_contiguous(self._array.shape, self._array.strides, self._array.itemsize)

    @property
    def f_contiguous(self) -> bool:
        return layout.is_contiguous(self._array.shape, self._array.strides, self._array.itemsize, fortran=True)

    contiguous, fortran = c_contiguous, f_contiguous

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def writeable(self) -> bool:
        return self._array._writeable

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        self._array.setflags(write=allowed)

    @property
    def owndata(self) -> bool:
        origin = self._array._origin
        return not self._array._access if origin is None else bool(origin.flags.owndata)

    @property
    def aligned(self) -> bool:
        memory = self._array._storage.memory
        return not isinstance(memory, np.ndarray) or memory.flags.aligned

    @property
    def behaved(self) -> bool:
        return self.aligned and self.writeable

    def __getitem__(self, key: str) -> bool:
        flag = getattr(self, _FLAG_LETTERS.get(key, key.lower()), None)
        if not isinstance(flag, bool):
            raise KeyError("Unknown flag")
        return flag

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, _FLAG_LETTERS.get(key, key.lower()), value)
