"""Optimise LLVM text, make machine code for this host, and load it.

A target that the host cannot run keeps its vector width and register count, and is compiled to the host's own
instructions: LLVM splits the vectors.
"""

import contextlib
import ctypes
import functools
import itertools
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tilewise import target as targets
from tilewise.runtime import arena, locks, pool
from tilewise.target import Target

_X86_LEVELS = {"avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"), "avx2": ("avx2", "fma"), "sse2": ()}
_LEAST_WORKING_BYTES = 32 * 2**20
_WORKING_BYTES_PER_CHARACTER = 100
_THREAD_HEAP_BYTES = 128 * 2**20
"""What glibc maps to give a thread a heap. Without one, it takes a whole page for each of LLVM's small objects."""
_BRIEF_CHARACTERS = 20_000
"""LLVM is done with a module of this size before Ctrl-C would seem slow."""

_benches = [threading.RLock() for _ in range(4)]
"""A thread holds one while it makes machine code. More would wait for the Python that writes their text."""
_lock = threading.RLock()
# llvmlite takes a lock of its own for each call, also when garbage is collected, and does nothing about forks.
locks.await_at_fork(*_benches, _lock, getattr(llvm.ffi.lib, "_lock", _lock))
# It unloads no code once it knows of the exit, but it misses that if it is first imported by an exit handler.
locks.call_at_exit(getattr(llvm.common, "_at_shutdown", lambda: None))
_library_numbers = itertools.count()


@dataclass(frozen=True)
class Symbol:
    """The address of a loaded function. Its code is unloaded when nothing refers to `owner` any more."""

    address: int
    owner: object


@functools.cache
def describe(cpu: str | None = None) -> Target:
    """The target that `cpu` names, or this host."""
    if cpu:
        return targets.named(cpu).on([describe()])
    features = _host_features()
    level = "neon"
    if platform.machine().lower() in ("x86_64", "amd64"):
        level = next(level for level, needs in _X86_LEVELS.items() if all(features.get(need) for need in needs))
    return targets.of_host(llvm.get_host_cpu_name(), level)


def identity() -> tuple[object, ...]:
    """All that the code for a target depends on, of LLVM and of this host."""
    return llvmlite.__version__, llvm.llvm_version_info, triple(), describe().name, tuple(_host_features().items())


def compile_object(text: str, target: Target) -> bytes:
    return compile_objects([text], target, 1)[0]


def compile_objects(texts: Iterable[str], target: Target, threads: int) -> list[bytes]:
    """Workers compile each text while the next is being written."""
    width, codes = min(threads, len(_benches)), list[bytes]()
    waits: deque[Callable[[], bytes]] = deque()
    for number, text in enumerate(texts):
        if len(waits) == width:
            codes.append(waits.popleft()())
        waits.append(_started(text, target, number % width, may_defer=width > 1 or pool.sees_signals()))
    return codes + [wait() for wait in waits]


def _started(text: str, target: Target, bench: int, may_defer: bool) -> Callable[[], bytes]:
    def work() -> bytes:
        with _benches[bench]:
            with _lock:
                _check_room(len(text))
                machine = _machine(target, bench)
                module = _optimised(text, machine)
            return _emitted(module, machine)

    if may_defer and len(text) > _BRIEF_CHARACTERS and not locks.exiting:
        with contextlib.suppress(MemoryError):  # A worker needs more room than the main thread.
            _check_room(len(text), in_worker=True)
            return pool.start(work)
    code = work()
    return lambda: code


def _emitted(module: Any, machine: Any) -> bytes:
    """`machine.emit_object(module)`, without the lock by which llvmlite guards LLVM's global context.

    Each module here has a context of its own, and each thread a machine, which is all that LLVM asks of threads.
    """
    native = llvm.ffi.lib
    if (emit := getattr(native.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)) is None:
        return bytes(machine.emit_object(module))
    with llvm.ffi.OutputString() as error:
        if not (buffer := emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(native.LLVMPY_GetBufferStart(buffer), native.LLVMPY_GetBufferSize(buffer))
    finally:
        native.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_portable_object(text: str, target: Target) -> bytes:
    """For another machine of this architecture: tuned for the target, with only the instructions of its level."""
    with _lock:
        _check_room(len(text))
        _host_features()
        llvm.initialize_native_asmparser()
        machine = _new_machine(targets.LEVELS[target.level].name, "")
        tuned = f'{text}\nattributes #0 = {{ "tune-cpu"="{target.name}" }}\n'
        return bytes(machine.emit_object(_optimised(tuned, machine)))


def triple() -> str:
    return str(llvm.get_process_triple())


def assembly(text: str, target: Target) -> str:
    with _benches[0], _lock:
        machine = _machine(target, 0)
        return str(machine.emit_assembly(_optimised(text, machine)))


def load(code: bytes, names: Sequence[str]) -> list[Symbol]:
    """Link an object file into this process, whose C library serves it."""
    with _lock:
        _check_room(0)
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            library.export_symbol(name)
        tracker = library.link(_engine(), f"tilewise{next(_library_numbers)}")
    return [Symbol(tracker[name], tracker) for name in names]


def _check_room(characters: int, in_worker: bool = False) -> None:
    """LLVM ends the process when an allocation fails."""
    heap_bytes = _THREAD_HEAP_BYTES if in_worker or threading.current_thread() is not threading.main_thread() else 0
    arena.check_room(_LEAST_WORKING_BYTES + heap_bytes + _WORKING_BYTES_PER_CHARACTER * characters, "the compiler")


@functools.cache
def _host_features() -> dict[str, bool]:
    _check_room(0)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return dict(sorted(llvm.get_host_cpu_features().items()))
    except RuntimeError:
        return {}


@functools.cache
def _engine() -> Any:
    _host_features()
    # The older linker maps code and constants apart, and ends the process if large arrays leave 2 GB between them.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


@functools.cache
def _machine(target: Target, bench: int) -> Any:
    """One for each of `_benches`."""
    host = describe()
    order = list(_X86_LEVELS)
    older = target.level in order and host.level in order and order.index(target.level) > order.index(host.level)
    if older:
        # The level's baseline, because a named processor may have extensions that this one lacks.
        cpu, features = targets.LEVELS[target.level].name, ""
    else:
        cpu, features = host.name, ",".join(f"{'-+'[on]}{name}" for name, on in _host_features().items())
    return _new_machine(cpu, features)


def _new_machine(cpu: str, features: str) -> Any:
    native = llvm.Target.from_triple(llvm.get_process_triple())
    return native.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


def _optimised(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The loops are vectorised, unrolled and hoisted already, so a few passes do all that the full pipeline would.
    # A pass manager that runs twice ends the process, so each module gets a new one.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module
