"""The byte facts of the types in the live registry of `apache-tvm-ffi`.

They are read through that package's C API, which it keeps stable, and nothing of its own classifier is used.
"""

import ctypes
import importlib
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from tilewise.errors import ExportError
from tilewise.export.bindings.records import runtime_key
from tilewise.export.bindings.types import Content, Member, Named, NativeType, Pointer, Scalar, words

_INT, _BOOL, _FLOAT, _OPAQUE_POINTER, _DTYPE, _DEVICE, _FIRST_OBJECT = 1, 2, 3, 4, 5, 6, 64
_WRITABLE = 1
_FINAL = b"__ffi_type_final__"
_PLAIN: dict[tuple[int, int], Content] = {
    **{(_INT, size): Scalar(f"int{8 * size}") for size in (1, 2, 4, 8)},
    **{(_FLOAT, size): Scalar(f"float{8 * size}") for size in (4, 8)},
    (_BOOL, 1): Scalar("bool"),
    (_OPAQUE_POINTER, 8): Pointer(),
    (_DTYPE, 4): Named(runtime_key("Dtype")),
    (_DEVICE, 8): Named(runtime_key("Device")),
}
"""By type index and size: what owns nothing, and so may be overwritten."""


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))

    def __str__(self) -> str:
        return ctypes.string_at(self.data, self.size).decode(errors="replace")


class _Any(ctypes.Structure):
    _fields_ = (("type_index", c_int32), ("value", c_int64))


class _Field(ctypes.Structure):
    _fields_ = (
        *((name, _Bytes) for name in ("name", "doc", "metadata")),
        *((name, c_int64) for name in ("flags", "size", "alignment", "offset")),
        *(("getter", c_void_p), ("setter", c_void_p), ("default", _Any), ("type_index", c_int32)),
    )


class _Metadata(ctypes.Structure):
    _fields_ = (("doc", _Bytes), ("creator", c_void_p), ("total_size", c_int32))


class _Type(ctypes.Structure):
    _fields_ = (
        *(("index", c_int32), ("depth", c_int32), ("key", _Bytes), ("ancestors", POINTER(c_void_p)), ("hash", c_int64)),
        *(("field_count", c_int32), ("method_count", c_int32), ("fields", POINTER(_Field)), ("methods", c_void_p)),
        ("metadata", POINTER(_Metadata)),
    )


class _Column(ctypes.Structure):
    _fields_ = (("values", POINTER(_Any)), ("size", c_int32), ("first_index", c_int32))


def registered_types() -> list[NativeType]:
    """Those of every library that has been loaded, and of the package's testing module."""
    try:
        package = importlib.import_module("tvm_ffi")
        importlib.import_module("tvm_ffi.testing")
    except ImportError as error:
        raise ExportError(f"the tvm-ffi registry needs `pip install 'tilewise[tvm-ffi]'`: {error}.") from error
    library = ctypes.CDLL(importlib.import_module("tvm_ffi.libinfo").find_libtvm_ffi())
    library.TVMFFIGetTypeInfo.restype = POINTER(_Type)
    library.TVMFFIGetTypeAttrColumn.restype = POINTER(_Column)
    finals = library.TVMFFIGetTypeAttrColumn(_reference_to(_FINAL))

    types = []
    for key in map(str, package.registry.get_registered_type_keys()):
        index = c_int32()
        if library.TVMFFITypeKeyToIndex(_reference_to(encoded := key.encode()), ctypes.byref(index)):
            raise ExportError(f"tvm-ffi lists the type {encoded!r}, and does not know it.")
        if index.value < _FIRST_OBJECT and "." not in key:
            continue  # A spelling of C's, such as `int` or `void*`, which is listed only to be shown in errors.
        info = library.TVMFFIGetTypeInfo(index).contents
        parent = str(_Type.from_address(info.ancestors[info.depth - 1]).key) if info.depth else None
        size = (info.metadata.contents.total_size or None) if info.metadata else None
        members = [_member(info.fields[position]) for position in range(info.field_count)]
        types.append(NativeType(key, parent, size, members, _flag(finals, index.value), is_object=True))
    return types


def _reference_to(text: bytes) -> Any:
    """It does not keep the bytes alive."""
    return ctypes.byref(_Bytes(ctypes.cast(ctypes.c_char_p(text), c_void_p), len(text)))


def _flag(column: Any, index: int) -> bool | None:
    if not column or not 0 <= (position := index - column.contents.first_index) < column.contents.size:
        return None
    entry = column.contents.values[position]
    return bool(entry.value) if entry.type_index == _BOOL else None


def _member(field: _Field) -> Member:
    content = _PLAIN.get((field.type_index, field.size))
    writable = content is not None and bool(field.flags & _WRITABLE)
    if content is None:
        is_reference = field.type_index >= _FIRST_OBJECT and field.size == ctypes.sizeof(c_void_p)
        content = Pointer() if is_reference else words(field.size, field.alignment)
    return Member(str(field.name), field.offset, field.size, field.alignment, content, writable)
