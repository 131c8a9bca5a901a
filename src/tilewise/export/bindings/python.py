"""Write bindings as one Python module, which needs NumPy and ctypes but not tilewise."""

import builtins
import keyword
from collections.abc import Iterator

from tilewise.export import abi, files
from tilewise.export.bindings.model import Function, Mirror, Model, dtype_literal
from tilewise.export.bindings.types import Content, Named, Pointer, Repeated, Scalar
from tilewise.export.names import Scope, camel_case, comment, identifier

_SCALARS = {"float32": "float", "float64": "double"}
_OF_CTYPES = ("from_address", "from_buffer", "from_buffer_copy", "from_param", "in_dll", "mro")

_PRELUDE = '''\
"""Bindings to functions that tilewise exported, and mirrors of native types.

A function takes NumPy arrays, or anything else that has `__dlpack__`, and returns its results. It raises `Error`.
"""

from __future__ import annotations

import ctypes
import enum
import pathlib
import typing

import numpy as np
from numpy.typing import NDArray


class Error(Exception):
    """Why a call failed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = Status(status), message

    def __str__(self) -> str:
        return self.message


def _assert_layout(struct, size, offsets):
    found = ctypes.sizeof(struct), [getattr(struct, name).offset for name, _ in struct._fields_]
    if found != (size, offsets):
        raise ImportError(f"{struct.__name__} has the size and offsets {found} here, not {size, offsets}.")


def _accessor(offset, ctype, writable):
    """For a handle, which is a structure of no fields that `from_address` or `from_buffer` puts over the memory."""
    holder = type("holder", (ctypes.Structure,), {"_fields_": [("value", ctype)]})

    def read(self):
        return holder.from_buffer_copy(ctypes.string_at(ctypes.addressof(self) + offset, ctypes.sizeof(ctype))).value

    def write(self, value):
        holder.from_address(ctypes.addressof(self) + offset).value = value

    return property(read, write if writable else None)


def tensor_of(array: NDArray[typing.Any]) -> Tensor:
    """DLPack's description of an array, which it keeps alive. Records are their bytes, along one more axis."""
    dtype, shape, strides = array.dtype, array.shape, array.strides
    if dtype.names is not None:
        dtype, shape, strides = np.dtype("uint8"), (*shape, dtype.itemsize), (*strides, 1)
    code = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}.get(dtype.kind)
    if code is None or not dtype.isnative:
        raise Error(Status.DTYPE, f"DLPack cannot describe the dtype {dtype}.")
    if array.size and any(extent > 1 and stride % dtype.itemsize for extent, stride in zip(shape, strides)):
        raise Error(Status.STRIDES, f"the strides {strides} are not whole elements of {dtype}.")
    words = ctypes.c_int64 * len(shape)
    axes = words(*shape), words(*(stride // dtype.itemsize for stride in strides))
    tensor = Tensor(array.ctypes.data, Device(1, 0), len(shape), Dtype(code, 8 * dtype.itemsize, 1), *axes, 0)
    tensor.array = array
    return tensor


class _Library:
    """`parameters` has the name, the access, the dtype and the shape of each tensor."""

    def __init__(self, file, symbol, parameters):
        self.entry = ctypes.CDLL(str(pathlib.Path(__file__).absolute().with_name(file)))[symbol]
        self.entry.argtypes = ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(Context)
        self.parameters = parameters

    def raw(self, *tensors: Tensor | None, threads: int = 0) -> None:
        """Call with a `Tensor` for each argument and each result, and at most so many threads. 0 sets no limit."""
        pointers = (ctypes.POINTER(Tensor) * len(tensors))(*(each and ctypes.pointer(each) for each in tensors))
        context = Context(threads)
        if status := self.entry(pointers, len(tensors), context):
            raise Error(status, context.message.decode(errors="replace"))

    def __call__(self, *arguments):
        results = [np.empty(shape, dtype) for _, _, dtype, shape in self.parameters[len(arguments) :]]
        self.raw(*(self.describe(value, *each) for value, each in zip((*arguments, *results), self.parameters)))
        return results[0] if len(results) == 1 else tuple(results) or None

    def describe(self, value, name, access, dtype, shape):
        if value is None:
            return None
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__"):
            if (device := int(value.__dlpack_device__()[0])) != 1:
                raise Error(Status.DEVICE, f"{name} must be on the CPU, but its DLPack device type is {device}.")
            value = np.from_dlpack(value)
        if access == "update" and not (isinstance(value, np.ndarray) and value.flags.writeable):
            raise Error(Status.DTYPE, f"{name} is written to, so it must be a writeable array.")
        array = np.asarray(value)
        if (dtype.names or array.dtype.names) and array.dtype != dtype:
            raise Error(Status.DTYPE, f"{name} must have the dtype {dtype}, but its dtype is {array.dtype}.")
        return tensor_of(array)


class Status(enum.IntEnum):
    """What a library returns."""
'''
_PRELUDE_NAMES = ["annotations", "ctypes", "enum", "pathlib", "typing", "np", "NDArray", "Error", "Status", "tensor_of"]


def bindings(model: Model) -> dict[str, str]:
    writer = _Writer(model)
    statuses = [f"    {status.name} = {status:d}" for status in abi.Status]
    blocks = ["\n".join([f"# {files.MARK}", _PRELUDE, *statuses])]
    blocks += ["\n".join(writer.mirror(mirror)) for mirror in model.mirrors.values()]
    blocks += [f"{writer.scope.take(camel_case(alias))} = {writer.types[key]}" for alias, key in model.aliases.items()]
    blocks += ["\n".join(writer.function(function)) for function in model.functions]
    return {"bindings.py": "\n\n\n".join(blocks) + "\n"}


class _Writer:
    def __init__(self, model: Model) -> None:
        # The prelude calls built-in functions, which a function of the same name would hide.
        self.scope = Scope([*keyword.kwlist, *_PRELUDE_NAMES, *dir(builtins)])
        self.types = {key: self.scope.take(camel_case(mirror.title)) for key, mirror in model.mirrors.items()}

    def spell(self, content: Content) -> str:
        match content:
            case Scalar(name):
                return f"ctypes.c_{_SCALARS.get(name, name)}"
            case Pointer(target):
                return "ctypes.c_void_p" if target is None else f"ctypes.POINTER({self.spell(target)})"
            case Named(key):
                return self.types[key]
            case Repeated(item, count):
                return f"{self.spell(item)} * {count}"

    def mirror(self, mirror: Mirror) -> Iterator[str]:
        name, scope = self.types[mirror.type.key], Scope([*keyword.kwlist, *_OF_CTYPES])
        fields = [(scope.take(identifier(slot.name)), slot) for slot in mirror.slots]
        yield f'class {name}(ctypes.Structure):\n    """{comment(mirror.summary)}"""\n'
        if mirror.type.dtype is not None:
            yield f"    _dtype_ = np.dtype({dtype_literal(mirror.type.dtype)!a})"
        if mirror.is_struct:
            if mirror.packed:
                yield '    _pack_, _layout_ = 1, "ms"'
            yield "    _fields_ = ["
            yield from (f'        ("{field}", {self.spell(slot.content)}),' for field, slot in fields)
            offsets = [slot.offset for slot in mirror.slots]
            yield f"    ]\n\n\n_assert_layout({name}, {mirror.type.total_size}, {offsets})"
        else:
            size = 0 if mirror.type.is_object else mirror.type.total_size
            yield f'    _fields_ = [("_bytes", ctypes.c_uint8 * {size})]\n\n'
            # Outside the class, where a field's name cannot hide a module or a type.
            for field, slot in fields:
                yield f"{name}.{field} = _accessor({slot.offset}, {self.spell(slot.content)}, {slot.writable})"

    def function(self, function: Function) -> Iterator[str]:
        manifest, parameters = function
        name, scope = self.scope.take(manifest.identifier), Scope(keyword.kwlist)
        library = f"_library_{name}"
        arguments, results = {}, []
        yield f"{library} = _Library(\n    {manifest.library['file']!a},"
        yield f"    {abi.symbol(manifest.identifier, 'call')!a},\n    ["
        for tensor, _ in parameters:
            subject, dtype = f"{manifest.interface.name}: `{tensor.name}`", dtype_literal(tensor.dtype)
            yield f"        ({subject!a}, {tensor.access!a}, np.dtype({dtype!a}), {tensor.shape}),"
            annotation = f"NDArray[np.{'void' if tensor.dtype.names else tensor.dtype.name}]"
            if tensor.access == "write":
                results.append(annotation)
            else:
                arguments[scope.take(identifier(tensor.name))] = annotation
        returned = f"tuple[{', '.join(results)}]" if len(results) > 1 else results[0] if results else "None"
        yield f"    ],\n)\n\n\ndef {name}({', '.join(map(': '.join, arguments.items()))}) -> {returned}:"
        yield f'    """{comment(manifest.interface.name)}:\n'
        yield from (f"    - {comment(each.summary)}" for each in parameters)
        yield f'    """\n    return {library}({", ".join(arguments)})\n\n\n{name}.raw = {library}.raw'
