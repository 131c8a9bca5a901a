"""Make a program of an image. Images that share an object file share its code in memory."""

from tilewise.llvm import machine
from tilewise.runtime.code import CodeCache
from tilewise.runtime.image import Image, Unit
from tilewise.runtime.program import Program

_loaded: CodeCache[Unit, dict[str, machine.Symbol]] = CodeCache(capacity=512)


def load(image: Image) -> Program:
    return Program(image, _loaded.get(image.units, _link).__getitem__)


def _link(units: list[Unit]) -> list[dict[str, machine.Symbol]]:
    return [dict(zip(unit.names, machine.load(*unit), strict=True)) for unit in units]
