"""What a set of bindings holds, in no language: each type as a struct or a handle, and each function's parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewise import layout
from tilewise.errors import ExportError
from tilewise.export.bindings.records import Records, runtime_key, runtime_types
from tilewise.export.bindings.types import Content, Member, Named, NativeType, Pointer, Repeated, Scalar, words
from tilewise.export.manifest import Manifest, Tensor
from tilewise.layout import Verdict

_POINTER_BYTES = 8


class Slot(NamedTuple):
    """A run of a type's bytes: a field, the parent, or padding."""

    name: str
    offset: int
    size: int
    content: Content
    writable: bool = True


@dataclass(frozen=True)
class Mirror:
    """A complete type is a struct with these slots. An opaque one is a handle with an accessor for each.

    A struct is `packed` where a compiler's own rules would not give its offsets, and its padding is then slots too.
    """

    type: NativeType
    verdict: Verdict
    slots: Sequence[Slot]
    packed: bool = False
    alignment: int = 1

    @property
    def is_struct(self) -> bool:
        return self.verdict.reason is None

    @property
    def title(self) -> str:
        """What it is named after."""
        return self.type.key.removeprefix(runtime_key(""))

    @property
    def summary(self) -> str:
        state = "complete" if self.is_struct else f"opaque ({self.verdict.reason})"
        return f"{self.type.key} is {state}. {self.verdict.detail}"


class Parameter(NamedTuple):
    tensor: Tensor
    element: Content

    @property
    def length(self) -> int:
        """The elements from the lowest address to the highest, with any gaps."""
        low, high = self.tensor.span
        return -((low - high) // self.tensor.dtype.itemsize)

    @property
    def summary(self) -> str:
        tensor = self.tensor
        steps = [stride // tensor.dtype.itemsize for stride in tensor.strides_bytes]
        verb = {"read": "reads", "update": "updates", "write": "writes"}[tensor.access]
        return f"{verb} `{tensor.name}`: `{tensor}`" + (f", strides `{steps}`" if steps else "")


class Function(NamedTuple):
    manifest: Manifest
    parameters: Sequence[Parameter]


class Model(NamedTuple):
    mirrors: Mapping[str, Mirror]
    """By key. A type comes after those that it holds, and the runtime's come first."""
    functions: Sequence[Function]
    aliases: Mapping[str, str]
    """The key of each parameter whose record is named after another, with that one's key."""


def of(manifests: Iterable[Manifest], others: Iterable[NativeType] = ()) -> Model:
    records, functions, aliases = Records(), dict[str, Function](), {}
    for manifest in manifests:
        if manifest.identifier in functions:
            raise ExportError(
                f"two exports are named {manifest.identifier!r}. Give one another: export(..., name=...)."
            )
        parameters = []
        for tensor in manifest.interface.tensors:
            key = f"{manifest.identifier}.{tensor.name}"
            element = records.content(tensor.dtype, key) or Scalar("uint16")  # The bits of a float16.
            parameters.append(Parameter(tensor, element))
            if isinstance(element, Named) and tensor.dtype.names and element.key != key:
                aliases[key] = element.key
        functions[manifest.identifier] = Function(manifest, parameters)
    return Model(_mirrors([*runtime_types(), *records.types.values(), *others]), [*functions.values()], aliases)


def is_runtime(mirror: Mirror) -> bool:
    return mirror.type.dtype is None and mirror.type.key.startswith(runtime_key(""))


def dtype_literal(dtype: np.dtype[Any]) -> object:
    """What `np.dtype` makes the same dtype of, out of Python's literals."""
    if dtype.subdtype is not None:
        return dtype_literal(dtype.base), dtype.shape
    if dtype.fields is None:
        return dtype.str
    names = list(dtype.names or ())
    formats, offsets = [dtype_literal(dtype[name]) for name in names], [dtype.fields[name][1] for name in names]
    return {"names": names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def _mirrors(types: Sequence[NativeType]) -> dict[str, Mirror]:
    known = {each.key: each for each in types}
    verdicts = layout.classify(types, field_renderable=lambda field: isinstance(field, Member) and bool(field.content))
    mirrors: dict[str, Mirror] = {}
    for key, verdict in verdicts.items():
        if verdict.reason is None:
            mirrors[key] = _struct(known[key], verdict, mirrors)
        else:
            members = [member for each in (key, *verdict.ancestors) for member in known[each].fields]
            mirrors[key] = Mirror(known[key], verdict, [_slot(m) for m in members if m.offset is not None and m.size])
    return mirrors


def _slot(member: Member) -> Slot:
    size = member.size or 0
    return Slot(member.name, member.offset or 0, size, member.content or words(size, 1), member.writable)


def _struct(native: NativeType, verdict: Verdict, mirrors: Mapping[str, Mirror]) -> Mirror:
    size = native.total_size or 0
    slots = sorted((_slot(member) for member in native.fields if member.size), key=lambda slot: slot.offset)
    if native.parent is not None:
        slots.insert(0, Slot("base", 0, mirrors[native.parent].type.total_size or 0, Named(native.parent)))
    elif not native.fields:
        slots = [Slot("header", 0, size, words(size, 8))]

    def alignment(content: Content) -> int:
        match content:
            case Scalar():
                return content.size
            case Pointer():
                return _POINTER_BYTES
            case Named(key):
                return mirrors[key].alignment
            case Repeated(item):
                return alignment(item)

    widest = max((alignment(slot.content) for slot in slots), default=1)
    starts = [*((slot.offset, alignment(slot.content)) for slot in slots), (size, widest)]
    ends = [0, *(slot.offset + slot.size for slot in slots)]
    if all(start == end + -end % step for (start, step), end in zip(starts, ends, strict=True)):
        return Mirror(native, verdict, slots, alignment=widest)
    slots += [Slot("padding", a, b - a, words(b - a, 1)) for a, b in verdict.padding]
    return Mirror(native, verdict, sorted(slots, key=lambda slot: slot.offset), packed=True)
