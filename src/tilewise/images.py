"""Turn plans into images: lower each phase, compile the functions that are new, and name them all in tables."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tilewise import dump, ir
from tilewise.llvm import machine
from tilewise.llvm.text import Module, module_text
from tilewise.loops.driver import driver_function
from tilewise.loops.frame import Routine
from tilewise.loops.fused import fused_function
from tilewise.loops.kernel import Kernel
from tilewise.loops.matrix import matrix_function
from tilewise.loops.tasks import Task, lower_phase, opaque_values
from tilewise.runtime.callbacks import Callback
from tilewise.runtime.code import CodeCache
from tilewise.runtime.image import Image, Phase, Reference, Result, Unit
from tilewise.schedule.plan import Plan
from tilewise.target import Target

Compiled = CodeCache[tuple[Target, Routine | str], tuple[Unit, str]]
"""The unit that has each function, and its name there."""
CompileObjects = Callable[[Iterable[str], Target, int], list[bytes]]
"""From LLVM texts, on so many threads."""

_LEAST_UNIT_CHARACTERS = 30_000
_UNIT_SHARE = 1 / 6
"""Of the text before it. So the threads have work soon, and a large program still has few units to load."""


def make_images(plans: Sequence[Plan], compile_objects: CompileObjects, cache: Compiled, threads: int) -> list[Image]:
    """The new functions make one unit, or several if there are `threads` to compile them side by side."""
    target = plans[0].target
    lowered = [[lower_phase(phase, plan) for phase in plan.phases] for plan in plans]
    tasks = [task for each in lowered for task in each]
    routines = [number for task in tasks for number in task.numbers if not isinstance(number, int)]
    # A routine's description is its key. The other functions have none, so their text is.
    written = [driver_function(), *(task.function for task in tasks)]
    texts = [module_text([function], target.fma) for function in written]
    by_text = dict(zip(texts, written, strict=True))

    def function(key: Routine | str, number: int) -> ir.Function:
        if isinstance(key, str):
            made = by_text[key]
        else:
            made = fused_function(key, target) if isinstance(key, Kernel) else matrix_function(key, target)
        return ir.replace(made, name=f"{made.name}{number}")

    def compile_units(missing: list[tuple[Target, Routine | str]]) -> list[tuple[Unit, str]]:
        names: list[tuple[str, ...]] = []

        def unit_texts() -> Iterator[str]:
            functions = (function(key, number) for number, (_, key) in enumerate(missing))
            for module in _modules(functions, target, divided=threads > 1):
                names.append(tuple(each.name for each in module.functions))
                text = module.text()
                dump.code(module.functions, text, functools.partial(machine.assembly, text, target))
                yield text

        codes = compile_objects(unit_texts(), target, threads)
        return [(unit, name) for unit in map(Unit, codes, names) for name in unit.names]

    found = cache.get([(target, key) for key in (*texts, *routines)], compile_units)
    units = {unit: position for position, unit in enumerate(dict.fromkeys(unit for unit, _ in found.values()))}
    references = {key: Reference(units[unit], name) for (_, key), (unit, name) in found.items()}
    entries = iter([references[text] for text in texts])
    drive = next(entries)
    return [_image(*each, tuple(units), drive, entries, references) for each in zip(plans, lowered, strict=True)]


def _modules(functions: Iterable[ir.Function], target: Target, divided: bool) -> Iterator[Module]:
    module, earlier = Module(target.fma), 0
    for function in functions:
        module.add(function)
        if divided and module.characters > max(_LEAST_UNIT_CHARACTERS, earlier * _UNIT_SHARE):
            yield module
            module, earlier = Module(target.fma), earlier + module.characters
    if module.functions:
        yield module


def _image(
    plan: Plan,
    tasks: Sequence[Task],
    units: tuple[Unit, ...],
    drive: Reference,
    entries: Iterator[Reference],
    references: Mapping[Routine | str, Reference],
) -> Image:
    """It takes the function of each task from `entries`."""
    phases = [
        Phase(
            next(entries),
            tuple(number if isinstance(number, int) else references[number] for number in task.numbers),
            task.tasks,
            phase.threads,
            phase.scratch_offset,
            phase.thread_bytes,
            phase.seconds,
            phase.is_triangular,
        )
        for phase, task in zip(plan.phases, tasks, strict=True)
    ]
    results = [Result(output.shape, output.dtype, output.strides) for output in plan.graph.outputs]
    callbacks = tuple(
        Callback(value.function, len(value.extents), (*(each.dtype for each in value.operands), value.dtype))
        for value in opaque_values(plan)
    )
    return Image(units, drive, tuple(phases), tuple(results), plan.peak_bytes, plan.seconds, callbacks)
