"""Make an export from plans: its library, its C header and its manifest."""

import dataclasses
import hashlib
import os
import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilewise import pipeline
from tilewise import target as targets
from tilewise.errors import ExportError
from tilewise.export import abi, checks, launch, link, manifest, names, publishing, tvm_entry
from tilewise.export.launch import Stage
from tilewise.export.manifest import Interface, Manifest
from tilewise.export.module import Module
from tilewise.export.puts import Put, write_put
from tilewise.llvm import data, machine
from tilewise.runtime.image import Image
from tilewise.schedule.plan import Plan
from tilewise.schedule.report import Report
from tilewise.target import Target
from tilewise.units import format_bytes

_MOST_CONSTANT_BYTES = 1_900_000_000
"""Code reaches its data by 32-bit offsets."""


class Function(NamedTuple):
    """What is exported. It has at least one plan among its stages."""

    interface: Interface
    budget_bytes: int
    stages: Sequence[Stage]
    constants: Mapping[str, NDArray[Any]]
    """Gapless arrays that go into the library, by the symbols that places have as their homes."""


def write(function: Function, processor: Target, directory: Path) -> Path:
    """Returns the library's path. Nothing is written unless all of it could be made."""
    linker = link.find_linker()
    if (constant_bytes := sum(array.nbytes for array in function.constants.values())) > _MOST_CONSTANT_BYTES:
        raise ExportError(
            f"{function.interface.name} reads {format_bytes(constant_bytes)} of arrays that are not its arguments, and "
            f"a library can hold {format_bytes(_MOST_CONSTANT_BYTES)}. Pass them as arguments."
        )
    module = Module(function.interface.name)
    images = _images(function.stages, processor, module)
    identifier = names.library_identifier(function.interface.name)

    with tempfile.TemporaryDirectory(prefix="tilewise-") as workshop:
        library = Path(workshop, f"lib{identifier}.{link.SUFFIX}")
        entries, build = _entries(module, function, identifier, images, processor, library.parent)
        link.link(linker, [entries, images[0].units[0].code], library, ["tilewise_", tvm_entry.PREFIX])
        facts = {
            "file": library.name,
            "sha256": manifest.file_digest(library),
            "build": build,
            "system": platform.system(),
            "machine": platform.machine(),
            "cpu": targets.LEVELS[processor.level].name,
            "control_bytes": launch.Control.of(function.stages, images).nbytes,
        }
        described = Manifest(function.interface, identifier, facts, _figures(function, images))
        return publishing.publish(described, library, directory)


def targets_for(cpu: str | None) -> tuple[Target, Target]:
    """What the plan is made for, and whose instructions the code may use."""
    host = machine.describe()
    if cpu is None:
        target = machine.describe(os.environ.get("TILEWISE_CPU"))
        runs_here = _is_x86(target) == _is_x86(host) and target.vector_bytes <= host.vector_bytes
        return target, target if runs_here else host
    if not isinstance(cpu, str):
        raise TypeError(f"cpu is the name of a processor or a level, such as 'x86-64-v3', not {cpu!r}.")
    try:
        target = targets.LEVELS.get(cpu.strip().lower()) or targets.named(cpu)
    except ValueError as error:
        raise ValueError(str(error).replace("TILEWISE_CPU", "cpu", 1)) from None
    if _is_x86(target) != _is_x86(host):
        raise ExportError(f"cpu={cpu!r} is of another architecture than this {platform.machine()} machine's linker.")
    return target, target


def _is_x86(target: Target) -> bool:
    return target.level != "neon"


def _images(stages: Sequence[Stage], processor: Target, module: Module) -> list[Image]:
    """One for each stage. The rounds of a loop share theirs."""
    plans = {id(stage.work): stage.work for stage in stages if isinstance(stage.work, Plan)}
    made = pipeline.make_standalone_images(
        [*plans.values()], lambda text, _: machine.compile_portable_object(text, processor)
    )
    if any(image.callbacks for image in made):
        raise ExportError(f"{module.name} calls into Python as it runs, which an exported library cannot do.")
    images: dict[int | Put, Image] = dict(zip(plans, made, strict=True))
    for work in dict.fromkeys(stage.work for stage in stages if isinstance(stage.work, Put)):
        images[work] = write_put(module, work, made[0])
    return [images[stage.work if isinstance(stage.work, Put) else id(stage.work)] for stage in stages]


def _entries(
    module: Module, function: Function, identifier: str, images: Sequence[Image], processor: Target, workshop: Path
) -> tuple[bytes, str]:
    """The object file with all but the plan's code, and a digest of all that is in the library."""
    checks.write_processor_check(module, processor.level)
    checks.write_tensor_checks(module, function.interface.tensors)
    launch.write_entries(module, identifier, function.stages, images)
    tvm_entry.write_tvm_entry(module, identifier, function.interface)

    digest = hashlib.sha256(module.llvm_text().encode() + images[0].units[0].code)
    for symbol, array in function.constants.items():
        array.ravel("K").tofile(path := workshop / symbol)
        digest.update(manifest.file_digest(path).encode())
        module.definitions[symbol] = data.embedded_file(symbol, path, link.MACH_O)
    build = abi.symbol(identifier, "build")
    module.definitions[build] = data.text(build, digest.hexdigest())
    # It has to run on the processors that it refuses.
    oldest = dataclasses.replace(processor, level="sse2") if _is_x86(processor) else processor
    return machine.compile_portable_object(module.llvm_text(), oldest), digest.hexdigest()


def _figures(function: Function, images: Sequence[Image]) -> dict[str, Any]:
    plans = [stage.work for stage in function.stages if isinstance(stage.work, Plan)]
    held_bytes = launch.arena_bytes(function.stages) - max(plan.peak_bytes for plan in plans)
    report = Report(plans, [], held_bytes=held_bytes, budget_bytes=function.budget_bytes)
    threads = max(image.threads for image in images)
    figures = {key: getattr(report, key) for key in manifest.REPORT_FIGURES}
    return {"memory_bytes": function.budget_bytes, "threads": threads, **figures, "text": str(report)}
