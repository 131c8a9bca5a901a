"""Describe an `Executable` as the function of a native library, which takes a flat list of tensors.

They are the arrays among the arguments, in the order of the parameters, and then the arrays among the results. An
argument has the strides of its example. A result is row-major, and shares memory with nothing.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.errors import ExportError
from tilewise.export import library, manifest
from tilewise.export.manifest import Interface, Tensor
from tilewise.options import Options
from tilewise.trace import feeds, kinds, trees
from tilewise.trace.ahead import outlines, staging
from tilewise.trace.evaluation import script, windows
from tilewise.trace.spec import Memory, Spec, describe
from tilewise.trace.storage import Access


class Returned:
    """An array among the results, as a view of some memory. As a dataclass it would be taken for a container."""

    def __init__(self, source: Memory, access: Access, scalar: bool) -> None:
        self.source, self.access, self.scalar = source, access, scalar


@dataclasses.dataclass(frozen=True)
class Source:
    """What an `Executable` knows. `leaves` has the leaves of the `arguments` by path, as the script names them."""

    name: str
    signature: inspect.Signature | None
    arguments: tuple[Any, Mapping[str, Any]]
    leaves: Mapping[trees.Path, Any]
    script: script.Script
    result: Any
    options: Options


_ANY_ARGUMENTS = inspect.signature(lambda *args, **keywords: None)


def export(source: Source, directory: Path, cpu: str | None) -> Path:
    if not isinstance(source.name, str) or not source.name:
        raise ValueError(f"the name of an export is some text, not {source.name!r}.")
    target, processor = library.targets_for(cpu)
    flat = _Flattener(source)
    parameters, result = flat.parameters(), outlines.of(source.result, flat.result, ((dict, "result"),))
    for text in outlines.unreadable(result):
        raise ExportError(
            f"{source.name} returns {text}, and an export can return only arrays, numbers, text and None."
        )
    stages, constants = staging.stage(source.script, flat.deliveries, flat.memories, source.options, target)
    interface = Interface(source.name, tuple(flat.tensors), parameters, result)
    return library.write(library.Function(interface, source.options.memory, stages, constants), processor, directory)


class _Flattener:
    """Numbers the tensors as it makes the outlines."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.written = {id(feeds.owner(memory)) for action in source.script for memory in action.destinations}
        self.tensors: list[Tensor] = []
        self.memories: list[Spec] = []
        self.deliveries: list[staging.Delivery] = []

    def parameters(self) -> list[dict[str, Any]]:
        signature, (positional, keywords) = self.source.signature or _ANY_ARGUMENTS, self.source.arguments
        given = signature.bind(*positional, **keywords).arguments
        return [
            {
                "name": name,
                "kind": parameter.kind.name.lower(),
                "optional": parameter.default is not parameter.empty,
                "value": outlines.of(given[name], self.argument, ((dict, name),)) if name in given else None,
            }
            for name, parameter in signature.parameters.items()
        ]

    def argument(self, path: trees.Path, example: Any) -> outlines.Outline:
        # A function without a signature has its keywords at the root.
        leaf = self.source.leaves[path if path in self.source.leaves else path[1:]]
        if type(leaf) is not Spec:
            return outlines.constant(leaf)
        for position, known in enumerate(self.memories):
            if known is leaf:  # A container was passed twice.
                return {"tensor": position}
        axes = zip(leaf.shape, leaf.strides, strict=True)
        if leaf.size and leaf.dtype.itemsize and any(n > 1 and stride % leaf.dtype.itemsize for n, stride in axes):
            raise self.refusal(path, leaf, f"its strides {leaf.strides} are not whole elements. Compile it for a copy")
        return self.add(path, leaf, "update" if id(leaf) in self.written else "read")

    def result(self, path: trees.Path, leaf: Any) -> outlines.Outline:
        if kinds.is_plain(leaf) or (isinstance(leaf, np.generic) and leaf.dtype.kind in "biufcV"):
            leaf = Returned(np.asarray(leaf), (), isinstance(leaf, np.generic))
        if not isinstance(leaf, Returned):
            return outlines.constant(leaf)
        view = windows.view(leaf.source, leaf.access)
        tensor = script.fresh(view.shape, view.dtype, None)
        self.deliveries.append(staging.Delivery(leaf.source, leaf.access, tensor))
        return self.add(path, tensor, "write") | {"scalar": leaf.scalar}

    def add(self, path: trees.Path, memory: Spec, access: manifest.Access) -> outlines.Outline:
        if not manifest.can_hold(memory.dtype):
            raise self.refusal(path, memory, "DLPack has no such dtype")
        if memory.nbytes >= 2**63:
            raise self.refusal(path, memory, "no machine can address it")
        self.tensors.append(Tensor(trees.spell(path), access, memory.dtype, memory.shape, memory.strides))
        self.memories.append(memory)
        return {"tensor": len(self.tensors) - 1}

    def refusal(self, path: trees.Path, memory: Spec, why: str) -> ExportError:
        spelt = describe(memory.shape, memory.dtype)
        return ExportError(f"{self.source.name} cannot be exported with `{trees.spell(path)}` as {spelt}: {why}.")
