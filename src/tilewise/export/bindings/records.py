"""The byte facts of tilewise's own structs, and of NumPy's records."""

import ctypes
from typing import Any

import numpy as np

from tilewise.export import abi
from tilewise.export.bindings.types import Content, Member, Named, NativeType, Pointer, Repeated, Scalar, words


def runtime_key(name: str) -> str:
    return f"tilewise.{name}"


def runtime_types() -> list[NativeType]:
    """The structs of the C ABI."""

    def content(ctype: Any) -> Content:
        if ctype in abi.STRUCTS:
            return Named(runtime_key(ctype.__name__))
        if issubclass(ctype, ctypes.Array):
            return Repeated(content(ctype._type_), ctypes.sizeof(ctype) // ctypes.sizeof(ctype._type_))
        if issubclass(ctype, ctypes._Pointer):
            return Pointer(Scalar(np.dtype(ctype._type_).name))
        special: dict[Any, Content] = {ctypes.c_void_p: Pointer(), ctypes.c_char: Scalar("char")}
        return special.get(ctype) or Scalar(np.dtype(ctype).name)

    def members(struct: Any) -> list[Member]:
        return [
            Member(name, getattr(struct, name).offset, ctypes.sizeof(ctype), ctypes.alignment(ctype), content(ctype))
            for name, ctype in struct._fields_
        ]

    return [
        NativeType(runtime_key(each.__name__), None, ctypes.sizeof(each), members(each), True) for each in abi.STRUCTS
    ]


class Records:
    """Collects a type for each distinct structured dtype, so that one array can be given to several functions."""

    def __init__(self) -> None:
        self.types: dict[np.dtype[Any], NativeType] = {}

    def content(self, dtype: np.dtype[Any], key: str) -> Content | None:
        """What holds one element. A record that has not been seen before gets this key."""
        if dtype.subdtype is not None:
            content = self.content(dtype.base, key)
            for count in reversed(dtype.shape):
                content = content and Repeated(content, count)
            return content if dtype.itemsize else None
        if dtype.names:
            return self._record(dtype, key) if dtype.itemsize else None
        if not dtype.isnative or not dtype.itemsize:
            return None
        if dtype.kind in "SVU":
            return words(dtype.itemsize, dtype.alignment)
        if dtype.kind in "mM":
            return Scalar("int64")
        if not abi.is_number(dtype) or dtype == np.float16:
            return None
        return Named(runtime_key(dtype.name.title())) if dtype.kind == "c" else Scalar(dtype.name)

    def _record(self, dtype: np.dtype[Any], key: str) -> Named:
        if dtype not in self.types:
            members = []
            for name in dtype.names or ():
                held, offset = dtype.fields[name][:2]  # type: ignore[index]
                members.append(Member(name, offset, held.itemsize, held.alignment, self.content(held, f"{key}.{name}")))
            while any(each.key == key for each in self.types.values()):
                key += "_"
            self.types[dtype] = NativeType(key, None, dtype.itemsize, members, True, dtype=dtype)
        return Named(self.types[dtype].key)
