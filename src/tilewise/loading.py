"""`tw.load`: call an export from Python, through its manifest and the C ABI alone, so that any release can."""

import ctypes
import html
import inspect
import os
import platform
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.errors import ExportError
from tilewise.export import abi, manifest, publishing
from tilewise.export.manifest import Export, Tensor
from tilewise.export.names import library_identifier
from tilewise.options import resolve
from tilewise.schedule.report import Report
from tilewise.trace import kinds
from tilewise.trace.ahead import outlines
from tilewise.trace.ahead.executable import Executable
from tilewise.trace.lazy import Lazy
from tilewise.trace.spec import Array, describe

_INTERRUPTIBLE_SECONDS = 0.02


def load(directory: str | os.PathLike[str], name: str | None = None) -> Executable[..., Any]:
    """The `Executable` that was exported to a directory, without compiling. `name` chooses among several.

    It runs the machine code that it finds there, so load only what you trust.
    """
    found = {path.name.removesuffix(manifest.SUFFIX): path for path in manifest.find(directory)}
    wanted = [*found] if name is None else [each for each in found if each == library_identifier(name)]
    if len(wanted) != 1:
        advice = "Choose one with name=." if name is None else f"None is named {name!r}."
        raise ExportError(f"the exports in {os.fspath(directory)} are: {', '.join(found)}. {advice}")
    return Loaded(manifest.read(found[wanted[0]]))


class Loaded(Executable[..., Any]):
    """It has the interface of an `Executable` and none of its state, since there is no Python body."""

    def __init__(self, export: Export) -> None:
        self._export, self._interface = export, export.manifest.interface
        self._name = self._interface.name
        self._entry = _open(export)[abi.symbol(export.manifest.identifier, "cancellable")]
        self._entry.argtypes = ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(abi.Context), ctypes.c_void_p
        self._templates = [*map(_template, self._interface.tensors)]
        self._outlines = {each["name"]: each["value"] for each in self._interface.parameters if each["value"]}
        self._parameters = inspect.Signature([*map(_parameter, self._interface.parameters)])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, given = self._interface.tensors, self._match(args, kwargs)
        arrays = [
            _allocate(tensor) if tensor.access == "write" else self._conform(tensor, given[position])
            for position, tensor in enumerate(tensors)
        ]
        self._run(arrays)
        for position, value in given.items():
            if tensors[position].access == "update" and not np.may_share_memory(arrays[position], np.asarray(value)):
                value[...] = arrays[position]
        return outlines.rebuild(self._interface.result, lambda leaf: _result(arrays[leaf["tensor"]], leaf))

    def explain(self) -> Report:
        """The report on the plan, as it was at export."""
        return _StoredReport(self._export.manifest.plan)

    def export(self, directory: str | os.PathLike[str], *, cpu: str | None = None, name: str | None = None) -> Path:
        """Copy the export. Its code cannot be made again, so neither can its processor or its name."""
        if cpu not in (None, self._export.manifest.library["cpu"]) or name not in (None, self._name):
            raise ExportError(f"{self._name} was loaded as machine code. For another cpu or name, compile it again.")
        current = manifest.read(self._export.directory / self._export.manifest.file)
        if current.manifest.library != self._export.manifest.library:
            raise ExportError(f"{self._export.library} has been replaced since {self._name} was loaded from it.")
        return publishing.publish(current.manifest, current.library, Path(directory))

    def __repr__(self) -> str:
        arguments = (f"{each.name}: {each}" for each in self._interface.tensors if each.access != "write")
        return f"<Executable {self._name}({', '.join(arguments)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._export.directory, self._name)

    def _match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Any]:
        """What was given for each tensor, by its position."""
        try:
            bound = self._parameters.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        if bound.keys() != self._outlines.keys():
            wanted, got = (", ".join(names) or "nothing" for names in (self._outlines, bound))
            raise TypeError(f"{self._name} was compiled for the arguments {wanted}, and was given {got}.")
        try:
            pairs = [pair for name, each in self._outlines.items() for pair in outlines.match(each, bound[name], name)]
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self._name} was compiled for {error}") from None
        given = dict(pairs)
        for position, value in pairs:
            if given[position] is not value:
                name = self._interface.tensors[position].name
                raise ValueError(f"{self._name} was compiled for `{name}` in two places, and was given two arrays.")
        return given

    def _conform(self, tensor: Tensor, value: Any) -> Array:
        """The array, or a copy with the strides that the library was compiled for."""
        is_array = kinds.is_plain(value) or isinstance(value, Lazy)
        same_dtype = is_array and manifest.same_dtype(value.dtype, tensor.dtype)
        if not same_dtype or value.shape != tensor.shape:
            spelt = describe(value.shape, value.dtype) if is_array else kinds.name_of(value)
            wanted = describe(tensor.shape, tensor.dtype)
            error = ValueError if same_dtype else TypeError
            raise error(f"{self._name} was compiled for `{tensor.name}` as {wanted}, and was given {spelt}.")
        array: Array = np.asarray(value)  # Inside a jitted function, this is a break.
        if tensor.access == "update" and not array.flags.writeable:
            raise ValueError(f"{self._name} writes to `{tensor.name}`, which is read-only.")
        axes = [each for each in zip(tensor.shape, tensor.strides_bytes, array.strides, strict=True) if each[0] > 1]
        if not array.size or all(wanted == stride for _, wanted, stride in axes):
            return array
        copied = _allocate(tensor)
        copied[...] = array
        # Where the library's strides give several elements one address, as broadcasting does, it has only one value.
        if copied.nbytes > copied.base.nbytes and copied.tobytes() != array.tobytes():  # type: ignore[union-attr]
            raise ValueError(
                f"{self._name} was compiled for `{tensor.name}` with the strides {tensor.strides_bytes}, which repeat "
                "elements, and was given an array that does not repeat them."
            )
        return copied

    def _run(self, arrays: Sequence[Array]) -> None:
        described = [abi.Tensor.from_buffer_copy(template) for template in self._templates]
        for tensor, array in zip(described, arrays, strict=True):
            tensor.data = array.__array_interface__["data"][0]
        pointers = (ctypes.c_void_p * len(described))(*map(ctypes.addressof, described))
        context = abi.Context(min(resolve({}).threads, 2**31 - 1))
        control = (ctypes.c_int64 * -(-self._export.manifest.library["control_bytes"] // 8))()

        def call(kept: object = (arrays, described)) -> None:
            self._entry(pointers, len(described), context, control)

        if self._export.manifest.plan["seconds"] > _INTERRUPTIBLE_SECONDS:
            _interruptibly(call, lambda: control.__setitem__(0, 1))
        else:
            call()
        if context.status:
            raise abi.EXCEPTIONS[abi.Status(context.status)](context.message.decode(errors="replace"))


class _StoredReport(Report):
    def __init__(self, plan: Mapping[str, Any]) -> None:
        super().__init__([], [], budget_bytes=plan["memory_bytes"])
        vars(self).update({key: plan[key] for key in manifest.REPORT_FIGURES})
        self._text: str = plan["text"]

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._text)}</pre>"


def _open(export: Export) -> ctypes.CDLL:
    library = export.manifest.library
    if (library["system"], library["machine"]) != (here := (platform.system(), platform.machine())):
        raise ExportError(
            f"{export.library} is for {library['system']} on {library['machine']}, not {' on '.join(here)}."
        )
    try:
        opened = ctypes.CDLL(str(export.library))
        build = ctypes.c_char.in_dll(opened, abi.symbol(export.manifest.identifier, "build"))
        if ctypes.string_at(ctypes.addressof(build)) == library["build"].encode():
            return opened
        # The system has handed back what it loaded from this path before the file was replaced.
        with tempfile.TemporaryDirectory(prefix="tilewise-") as folder:
            return ctypes.CDLL(shutil.copy(export.library, folder))
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot load {export.library}: {error}") from error


def _parameter(data: Mapping[str, Any]) -> inspect.Parameter:
    kind = getattr(inspect.Parameter, data["kind"].upper())
    return inspect.Parameter(data["name"], kind, default=None if data["optional"] else inspect.Parameter.empty)


def _template(tensor: Tensor) -> abi.Tensor:
    code, bits, shape, strides = tensor.form
    words = ctypes.c_int64 * len(shape)
    return abi.Tensor(
        None, abi.Device(abi.CPU_DEVICE, 0), len(shape), abi.Dtype(code, bits, 1), words(*shape), words(*strides)
    )


def _allocate(tensor: Tensor) -> Array:
    if tensor.access == "write":
        return np.empty(tensor.shape, tensor.dtype)
    low, high = tensor.span
    return np.ndarray(tensor.shape, tensor.dtype, np.empty(high - low, np.uint8), -low, tensor.strides_bytes)


def _result(array: Array, outline: Mapping[str, Any]) -> Any:
    return array[()] if outline["scalar"] else array


def _interruptibly(call: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Native code cannot see Ctrl-C, so this thread only waits."""
    ended = threading.Event()

    def work() -> None:
        try:
            call()
        finally:
            ended.set()

    try:
        threading.Thread(target=work, name="tilewise", daemon=True).start()
    except RuntimeError:  # The system has no thread to spare.
        work()
    try:
        ended.wait()
    except BaseException:
        cancel()
        ended.wait()
        raise
