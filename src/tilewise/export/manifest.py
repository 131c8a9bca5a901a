"""The manifest of an export: what it holds, how it is written, and how it is read back and checked.

Every release reads every earlier version. So a key keeps its meaning, and a change that an older reader would
misread needs a new `VERSION`.
"""

import hashlib
import json
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tilewise.errors import ExportError
from tilewise.export import abi

FORMAT = "tilewise-export"
VERSION = 1
SUFFIX = ".manifest.json"
REPORT_FIGURES = ("peak_bytes", "numpy_bytes", "result_bytes", "flops", "recompute", "seconds")

Json = Any
Access = Literal["read", "update", "write"]


@dataclass(frozen=True)
class Tensor:
    """One array that the library's function takes. A result is one that it only writes."""

    name: str
    access: Access
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]

    @property
    def form(self) -> abi.Form:
        return abi.form(self.dtype, self.shape, self.strides_bytes)

    @property
    def span(self) -> tuple[int, int]:
        return abi.span(self.shape, self.strides_bytes, self.dtype.itemsize)

    def __str__(self) -> str:
        return f"{'record' if self.dtype.names is not None else self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Interface:
    """How a function is called: flatly from C, and with Python's parameters and containers from `tw.load`."""

    name: str
    tensors: tuple[Tensor, ...]
    parameters: Json
    result: Json


@dataclass(frozen=True)
class Manifest:
    interface: Interface
    identifier: str
    library: Mapping[str, Json]
    plan: Mapping[str, Json]

    @property
    def file(self) -> str:
        return f"{self.identifier}{SUFFIX}"


@dataclass(frozen=True)
class Export:
    """A manifest that has been checked, in the directory where its library has been checked against it."""

    directory: Path
    manifest: Manifest

    @property
    def library(self) -> Path:
        return self.directory / str(self.manifest.library["file"])


def dumps(manifest: Manifest) -> bytes:
    interface = manifest.interface
    data = {
        "format": FORMAT,
        "version": VERSION,
        "name": interface.name,
        "identifier": manifest.identifier,
        "library": dict(manifest.library),
        "tensors": [
            {
                "name": tensor.name,
                "access": tensor.access,
                "dtype": dtype_to_json(tensor.dtype),
                "shape": tensor.shape,
                "strides_bytes": tensor.strides_bytes,
            }
            for tensor in interface.tensors
        ],
        "parameters": interface.parameters,
        "result": interface.result,
        "plan": dict(manifest.plan),
    }
    return json.dumps(data | {"checksum": _checksum(data)}, indent=2, allow_nan=False).encode() + b"\n"


def find(directory: str | os.PathLike[str]) -> list[Path]:
    """The manifests in a directory, of which there is at least one."""
    try:
        found = sorted(path for path in Path(directory).iterdir() if path.name.endswith(SUFFIX))
    except OSError as error:
        raise ExportError(f"cannot read the export directory {os.fspath(directory)}: {error.strerror}.") from error
    if not found:
        raise ExportError(f"{os.fspath(directory)} holds no export: it has no file named *{SUFFIX}.")
    return found


def read(path: Path) -> Export:
    """Nothing is trusted before it is checked, since a damaged library would crash the process that loads it."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ExportError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _damaged(path, f"its format is not {FORMAT!r}")
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(path, f"its version is {version!r}")
    if version > VERSION:
        raise ExportError(
            f"{path} has format version {version}, which is newer than the version {VERSION} that this tilewise reads. "
            "Upgrade tilewise, or export the function again."
        )
    if data.pop("checksum", None) != _checksum(data):
        raise _damaged(path, "its contents do not match its checksum")
    try:
        export = Export(path.absolute().parent, _parse(data))
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)) from None

    try:
        digest = file_digest(export.library)
    except OSError as error:
        raise ExportError(f"cannot read {export.library}, the library of {path.name}: {error.strerror}.") from error
    if digest != export.manifest.library["sha256"]:
        raise _damaged(export.library, f"it does not match the checksum in {path.name}")
    return export


def name_in(path: Path) -> str | None:
    """The name of the export that a file describes, if it can be made out."""
    try:
        return str(json.loads(path.read_bytes())["name"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def dtype_to_json(dtype: np.dtype[Any]) -> Json:
    """
    >>> dtype_to_json(np.dtype([("x", "f4", 3)]))
    {'itemsize': 12, 'aligned': False, 'fields': [{'name': 'x', 'offset': 0, 'dtype': 'float32', 'shape': [3]}]}
    """
    if dtype.fields is None:
        return dtype.name if abi.is_number(dtype) else dtype.str
    members = [(name, *dtype.fields[name][:2]) for name in dtype.names or ()]
    fields = [
        {"name": name, "offset": offset, "dtype": dtype_to_json(member.base), "shape": list(member.shape)}
        for name, member, offset in members
    ]
    return {"itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct, "fields": fields}


def dtype_from_json(data: Json) -> np.dtype[Any]:
    if isinstance(data, str):
        return np.dtype(data)
    fields = data["fields"]
    description: Any = {
        "names": [field["name"] for field in fields],
        "offsets": [field["offset"] for field in fields],
        "formats": [(dtype_from_json(field["dtype"]), tuple(field["shape"])) for field in fields],
        "itemsize": data["itemsize"],
    }
    dtype: np.dtype[Any] = np.dtype(description, align=bool(data["aligned"]))
    return dtype


def same_dtype(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """In all that a manifest keeps, so not in the titles of fields."""
    return first == second or dtype_to_json(first) == dtype_to_json(second)


def can_hold(dtype: np.dtype[Any]) -> bool:
    """Whether a tensor may have this dtype."""
    return abi.is_number(dtype) or (bool(dtype.names) and dtype.itemsize > 0 and not dtype.hasobject)


def _parse(data: Mapping[str, Json]) -> Manifest:
    library, plan = data["library"], data["plan"]
    _require(data, str, "name", "identifier")
    _require(library, str, "file", "sha256", "build", "system", "machine", "cpu")
    _require(library, int, "control_bytes")
    _require(plan, str, "text")
    _require(plan, (int, float), "memory_bytes", "threads", *REPORT_FIGURES)
    # These two go into generated code as they are.
    if not re.fullmatch(r"[A-Za-z]\w*", data["identifier"], re.ASCII):
        raise ValueError(f"its identifier is {data['identifier']!r}")
    if library["file"] not in (f"lib{data['identifier']}.{suffix}" for suffix in ("so", "dylib")):
        raise ValueError(f"its library is {library['file']!r}")
    tensors = tuple(map(_parse_tensor, data["tensors"]))
    for parameter in data["parameters"]:
        _require(parameter, str, "name", "kind")
        _require(parameter, bool, "optional")
    given = {position for each in data["parameters"] if each["value"] for position in _positions(each["value"])}
    results = {position for position, tensor in enumerate(tensors) if tensor.access == "write"}
    if set(_positions(data["result"])) != results or given != set(range(len(tensors))) - results:
        raise ValueError("its parameters and its result do not account for its tensors")
    interface = Interface(data["name"], tensors, data["parameters"], data["result"])
    return Manifest(interface, data["identifier"], library, plan)


def _positions(outline: Json) -> list[int]:
    """Those of the tensors in the outline of an argument or a result."""
    if "container" in outline:
        return [position for key, child in outline["items"] for position in _positions(key) + _positions(child)]
    if "tensor" in outline:
        return [outline["tensor"]]
    _require(outline, str, "type", "text")
    return []


def _require(data: Mapping[str, Json], kind: type | tuple[type, ...], *keys: str) -> None:
    for key in keys:
        if not isinstance(data[key], kind):
            raise TypeError(f"its {key} is {data[key]!r}")


def _parse_tensor(data: Mapping[str, Json]) -> Tensor:
    shape, strides = (tuple(map(operator.index, data[key])) for key in ("shape", "strides_bytes"))
    tensor = Tensor(str(data["name"]), data["access"], dtype_from_json(data["dtype"]), shape, strides)
    if tensor.access not in ("read", "update", "write") or len(shape) != len(strides) or not can_hold(tensor.dtype):
        raise ValueError(f"its tensor {tensor.name!r} is malformed")
    return tensor


def _checksum(data: Mapping[str, Json]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _damaged(path: Path, why: str) -> ExportError:
    return ExportError(f"{path} is damaged: {why}. Restore it, or export the function again.")
