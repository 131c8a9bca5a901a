"""Generate the entry point of the tvm-ffi calling convention, on top of the library's own.

    int __tvm_ffi_<name>(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);

The function that raises an error is looked up only when there is one, so the library loads without tvm-ffi.
"""

import sys

from tilewise.export import abi
from tilewise.export.abi import Status
from tilewise.export.checks import refuse_count
from tilewise.export.manifest import Interface
from tilewise.export.module import Module, c_call, int32, is_null
from tilewise.llvm import data
from tilewise.runtime.abi import WORD_BYTES

PREFIX = "__tvm_ffi_"

ANY_BYTES, ANY_VALUE_OFFSET = 16, 8
NONE_INDEX, DLTENSOR_POINTER_INDEX, TENSOR_OBJECT_INDEX = 0, 7, 70
OBJECT_HEADER_BYTES = 24

_RTLD_DEFAULT = -2 if sys.platform == "darwin" else 0


def write_tvm_entry(module: Module, identifier: str, interface: Interface) -> None:
    tensors = interface.tensors
    subjects = module.table([module.subject(f"`{tensor.name}` must be a tensor, ") for tensor in tensors])
    with module.function("unpack", "int32", args="ptr", count="int32", context="ptr") as (b, (args, count, context)):
        with b.when(count.ne(len(tensors))):
            refuse_count(module, b, context, tensors, count)
        with b.when(is_null(args) & (count > 0)):
            module.fail(b, context, Status.NULL, "the list of arguments is a null pointer.")
        unpacked = b.call_for("ptr", "stack", len(tensors) * WORD_BYTES)
        with b.loop(0, len(tensors)) as position:
            index = b.load(args, position * ANY_BYTES, "int32")
            value = b.load(args, position * ANY_BYTES + ANY_VALUE_OFFSET, "int64")
            is_object, is_none = index.eq(TENSOR_OBJECT_INDEX), index.eq(NONE_INDEX)
            with b.when(~(is_object | is_none | index.eq(DLTENSOR_POINTER_INDEX))):
                subject = b.load(b.address(subjects), position * WORD_BYTES, "ptr")
                module.fail(b, context, Status.DTYPE, "but its tvm-ffi type index is #.", index, subject=subject)
            tensor = value + b.select(is_object, OBJECT_HEADER_BYTES, 0)
            b.store(unpacked, position * WORD_BYTES, b.select(is_none | value.eq(0), 0, tensor))
        b.leave(c_call(b, "int32", abi.symbol(identifier, "call"), unpacked, count, context))

    kinds = module.table([module.text(abi.EXCEPTIONS[status].__name__) for status in Status])
    params = {"handle": "ptr", "args": "ptr", "count": "int32", "result": "ptr"}
    with module.function(PREFIX + identifier, "int32", **params) as (b, (_, args, count, _)):
        context = b.call_for("ptr", "stack", abi.Context.message.offset + abi.MESSAGE_BYTES)
        b.store(context, abi.Context.threads.offset, int32(b, 0))
        status = c_call(b, "int32", "unpack", args, count, context)
        with b.when(status.eq(Status.OK)):
            b.leave(status)  # The caller has set the result to None.
        name = b.address(module.text("TVMFFIErrorSetRaisedFromCStr"))
        set_raised = c_call(b, "ptr", "dlsym", b.term(_RTLD_DEFAULT).cast("ptr"), name)
        with b.when(~is_null(set_raised)):
            kind = b.load(b.address(kinds), status.cast("int64") * WORD_BYTES, "ptr")
            b.call(set_raised, kind, b.offset(context, abi.Context.message.offset))
        b.leave(int32(b, -1))

    if interface.name != identifier and interface.name.isidentifier():
        module.definitions[PREFIX + interface.name] = data.alias(PREFIX + interface.name, PREFIX + identifier)
