"""Generate what a library checks before it runs anything: the processor, and every tensor that it was given.

Each generated function returns a status, and leaves a message in the context if that is not zero.
"""

import enum
from collections.abc import Sequence

from tilewise.export import abi
from tilewise.export.abi import Status
from tilewise.export.manifest import Tensor
from tilewise.export.module import Module, c_call, int32, is_null, pass_on_failure, word
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.llvm import data
from tilewise.runtime.abi import WORD_BYTES
from tilewise.target import LEVELS

_EAX, _EBX, _ECX = 0, 4, 8
_EXTENDED = 0x80000000
_OSXSAVE = 27
# All that LLVM may use at each level of x86-64: for a leaf and a register of `cpuid`, the bit of each feature.
_V3 = {
    (1, _ECX): {"SSE3": 0, "SSSE3": 9, "FMA": 12, "CMPXCHG16B": 13, "SSE4.1": 19, "SSE4.2": 20, "MOVBE": 22}
    | {"POPCNT": 23, "OSXSAVE": _OSXSAVE, "AVX": 28, "F16C": 29},
    (7, _EBX): {"BMI1": 3, "AVX2": 5, "BMI2": 8},
    (_EXTENDED + 1, _ECX): {"LAHF": 0, "LZCNT": 5},
}
_AVX512 = {"AVX512F": 16, "AVX512DQ": 17, "AVX512CD": 28, "AVX512BW": 30, "AVX512VL": 31}
_FEATURES = {"avx2": _V3, "avx512": _V3 | {(7, _EBX): _V3[7, _EBX] | _AVX512}}
_SAVED_STATE = {"avx2": 0b110, "avx512": 0b11100110}
_DTYPE_NAMES = {0: "int#", 1: "uint#", 2: "float#", 4: "bfloat#", 5: "complex#", 6: "bool"}


class _Row(enum.IntEnum):
    """What is expected of one tensor."""

    SUBJECT = 0
    DTYPE = 1
    NDIM = 2
    SHAPE = 3
    STRIDES = 4
    LOW = 5
    HIGH = 6
    WRITTEN = 7


def write_processor_check(module: Module, level: str) -> None:
    """`check_processor(context)`."""
    with module.function("check_processor", "int32", context="ptr") as (b, (context,)):
        if level in _FEATURES:
            # A hypervisor traps `cpuid`, at the cost of a short call, so a pass is remembered.
            passed = b.address(module.table([0], writable=True))
            with b.when(b.call_for("int64", "load_acquire", passed).eq(0)):
                _check_x86(module, b, context, level)
                b.call_for("int64", "fetch_add", passed, 1)
        b.leave(int32(b, Status.OK))


def _check_x86(module: Module, b: Builder, context: Term, level: str) -> None:
    module.definitions["cpuid"] = data.x86_cpuid("cpuid")
    module.definitions["saved_state"] = data.x86_saved_state("saved_state")
    registers = b.call_for("ptr", "stack", 16)

    def cpuid(leaf: int, register: int) -> Term:
        b.call(b.address("cpuid"), b.term(leaf, "uint32"), registers)
        return b.load(registers, register, "uint32")

    def refuse(why: str) -> None:
        advice = 'Export it again with a lower level, such as cpu="x86-64".'
        module.fail(b, context, Status.CPU, f"it needs an {LEVELS[level].name} processor, and {why}. {advice}")

    for (leaf, register), features in _FEATURES[level].items():
        bits = b.select(cpuid(leaf & _EXTENDED, _EAX) >= leaf, cpuid(leaf, register), 0)
        for name, bit in features.items():
            with b.when((bits & 1 << bit).eq(0)):
                refuse(f"this one lacks {name}")
    with b.when((c_call(b, "uint32", "saved_state") & _SAVED_STATE[level]).ne(_SAVED_STATE[level])):
        refuse("the operating system has switched off this one's vector registers")


def write_tensor_checks(module: Module, tensors: Sequence[Tensor]) -> None:
    """`check_tensors(tensors, count, context)`. After it, a plan stays inside the memory that they describe."""
    _write_check_of_one(module)
    rows = module.table([item for tensor in tensors for item in _row(module, tensor)])
    with module.function("check_tensors", "int32", given="ptr", count="int32", context="ptr") as (b, params):
        given, count, context = params

        def row_and_tensor(position: Term) -> tuple[Term, Term]:
            row = b.offset(b.address(rows), position * (len(_Row) * WORD_BYTES))
            return row, b.load(given, position * WORD_BYTES, "ptr")

        def reach(position: Term) -> tuple[Term, Term, Term]:
            row, tensor = row_and_tensor(position)
            first = first_element(b, tensor).cast("int64")
            return row, first + word(b, row, _Row.LOW), first + word(b, row, _Row.HIGH)

        with b.when(count.ne(len(tensors))):
            refuse_count(module, b, context, tensors, count)
        if tensors:
            with b.when(is_null(given)):
                module.fail(b, context, Status.NULL, "the list of tensors is a null pointer.")
        with b.loop(0, len(tensors)) as position:
            pass_on_failure(b, c_call(b, "int32", "check_tensor", *row_and_tensor(position), context))
        # Tiles are written in any order, so a result that shares memory would be wrong without a sign.
        with b.loop(0, len(tensors)) as position:
            row, low, high = reach(position)
            with b.when(word(b, row, _Row.WRITTEN).ne(0) & (low < high)), b.loop(0, len(tensors)) as other:
                _, other_low, other_high = reach(other)
                with b.when(other.ne(position) & (b.maximum(low, other_low) < b.minimum(high, other_high))):
                    complaint = "with memory of its own, but it overlaps tensor #."
                    module.fail(b, context, Status.OVERLAP, complaint, other, subject=word(b, row, _Row.SUBJECT, "ptr"))
        b.leave(int32(b, Status.OK))


def refuse_count(module: Module, b: Builder, context: Term, tensors: Sequence[Tensor], count: Term) -> None:
    names = ", ".join(f"`{tensor.name}`" for tensor in tensors)
    subject = module.subject(f"it takes {len(tensors)} tensor{'s' * (len(tensors) != 1)} ({names}), ")
    module.fail(b, context, Status.COUNT, "but the count is #.", count, subject=b.address(subject))


def first_element(b: Builder, tensor: Term) -> Term:
    return b.offset(
        b.load(tensor, abi.Tensor.data.offset, "ptr"), b.load(tensor, abi.Tensor.byte_offset.offset, "int64")
    )


def _row(module: Module, tensor: Tensor) -> list[int | str]:
    code, bits, shape, strides = tensor.form
    spelt = f"{tensor}, passed as uint8{list(shape)}" if tensor.dtype.names else tensor
    subject = module.subject(f"`{tensor.name}` must be {spelt}, ")
    dtype = int.from_bytes(abi.Dtype(code, bits, 1), "little")
    return [
        subject,
        dtype,
        len(shape),
        module.table(shape),
        module.table(strides),
        *tensor.span,
        int(tensor.access != "read"),
    ]


def _write_check_of_one(module: Module) -> None:
    with module.function("check_tensor", "int32", row="ptr", tensor="ptr", context="ptr") as (
        b,
        (row, tensor, context),
    ):
        subject = word(b, row, _Row.SUBJECT, "ptr")

        def refuse(condition: Term, status: Status, complaint: str, *numbers: Operand) -> None:
            with b.when(condition):
                module.fail(b, context, status, complaint, *numbers, subject=subject)

        refuse(is_null(tensor), Status.NULL, "but it is a null pointer.")
        device = b.load(tensor, abi.Tensor.device.offset, "int32")
        refuse(device.ne(abi.CPU_DEVICE), Status.DEVICE, "on the CPU, but its DLPack device type is #.", device)

        dtype = b.load(tensor, abi.Tensor.dtype.offset, "uint32").cast("int64")
        with b.when(dtype.ne(word(b, row, _Row.DTYPE))):
            code, bits, lanes = dtype & 0xFF, (dtype >> 8) & 0xFF, dtype >> 16
            for number, name in _DTYPE_NAMES.items():
                known = code.eq(number) & lanes.eq(1) & (bits.eq(8) if name == "bool" else bits > 0)
                refuse(known, Status.DTYPE, f"but its dtype is {name}.", bits)
            complaint = "but its dtype has DLPack's code #, # bits and # lanes."
            module.fail(b, context, Status.DTYPE, complaint, code, bits, lanes, subject=subject)

        ndim = b.load(tensor, abi.Tensor.ndim.offset, "int32").cast("int64")
        refuse(ndim.ne(word(b, row, _Row.NDIM)), Status.SHAPE, "but the rank of its shape is #.", ndim)
        shape = b.load(tensor, abi.Tensor.shape.offset, "ptr")
        refuse(is_null(shape) & (ndim > 0), Status.NULL, "but its shape is a null pointer.")
        with b.loop(0, ndim) as axis:
            extent, wanted = (
                b.load(each, axis * WORD_BYTES, "int64") for each in (shape, word(b, row, _Row.SHAPE, "ptr"))
            )
            refuse(extent.ne(wanted), Status.SHAPE, "but its shape has the extent # on axis #.", extent, axis)
        with b.when(word(b, row, _Row.HIGH).eq(0)):
            b.leave(int32(b, Status.OK))  # An empty array has neither memory nor an order.

        refuse(is_null(b.load(tensor, abi.Tensor.data.offset, "ptr")), Status.NULL, "but its data is a null pointer.")
        strides, row_major = b.load(tensor, abi.Tensor.strides.offset, "ptr"), b.declare(b.term(1))
        with b.loop(0, ndim) as step:
            axis = ndim - 1 - step
            stride = b.declare(row_major)
            with b.when(~is_null(strides)):
                b.assign(stride, b.load(strides, axis * WORD_BYTES, "int64"))
            extent, wanted = (
                b.load(each, axis * WORD_BYTES, "int64") for each in (shape, word(b, row, _Row.STRIDES, "ptr"))
            )
            complaint = "with the stride # on axis #, in elements, but that stride is #."
            refuse((extent > 1) & stride.ne(wanted), Status.STRIDES, complaint, wanted, axis, stride)
            b.assign(row_major, row_major * extent)
        b.leave(int32(b, Status.OK))
