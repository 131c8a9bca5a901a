"""Write bindings as one header, which is valid as C11 and as C++11. Every name that it defines starts with `tw_`."""

import re
from collections.abc import Iterator

from tilewise.export import abi, files
from tilewise.export.bindings.model import Function, Mirror, Model, is_runtime
from tilewise.export.bindings.types import Content, Named, Pointer, Repeated, Scalar
from tilewise.export.names import Scope, comment, identifier

_SCALARS = {"bool": "bool", "char": "char", "float32": "float", "float64": "double"}

# The keywords of both languages, and the macros of common headers that have the look of a field's name.
_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq complex imaginary noreturn
    errno stdin stdout stderr linux unix i386 math_errhandling memcpy
"""
_LIKE_A_MACRO_OR_TYPE = re.compile(r"I|EOF|NAN|[A-Z][A-Z0-9_]{3,}|(u?int\w*|size|ptrdiff|w?char\d*)_t|tw_\w*")

_PRELUDE = """\
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TILEWISE_ABI_1
#define TILEWISE_ABI_1

#ifdef __cplusplus
#define TW_ASSERT(condition) static_assert(condition, #condition)
#else
#define TW_ASSERT(condition) _Static_assert(condition, #condition)
#endif

/* A tw_tensor has the layout of DLPack's DLTensor, so a pointer to one may be cast to the other.
 * A call returns a status. Given a tw_context, it also leaves the status there, with a message, and uses at most
 * that many threads. Start from a context of zeros, which sets no limit. */
"""


def bindings(model: Model) -> dict[str, str]:
    return {"bindings.h": header(model, "bindings")}


def header(model: Model, name: str) -> str:
    writer, guard = _Writer(model), f"TILEWISE_HEADER_{name}"
    statuses = [
        f"  TW_{'' if status is abi.Status.OK else 'ERROR_'}{status.name} = {status:d}" for status in abi.Status
    ]
    blocks = [
        f"/* {files.MARK} */\n#ifndef {guard}\n#define {guard}",
        _PRELUDE + "enum {\n" + ",\n".join(statuses) + "\n};",
    ]
    blocks += [writer.mirror(mirror) for mirror in model.mirrors.values() if is_runtime(mirror)]
    blocks.append("#endif")
    blocks += [writer.mirror(mirror) for mirror in model.mirrors.values() if not is_runtime(mirror)]
    blocks += [f"typedef {writer.types[key]} {writer.take(alias)};" for alias, key in model.aliases.items()]
    blocks += map(writer.function, model.functions)
    return "\n\n".join([*blocks, "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"])


class _Writer:
    def __init__(self, model: Model) -> None:
        self.scope = Scope()
        runtime = {key: mirror for key, mirror in model.mirrors.items() if is_runtime(mirror)}
        self.types = {key: self.take(mirror.title.lower()) for key, mirror in runtime.items()}
        self.functions = {each.manifest.identifier: self.take(each.manifest.identifier) for each in model.functions}
        self.types |= {key: self.take(key) for key in model.mirrors if key not in runtime}

    def take(self, title: str) -> str:
        return self.scope.take(f"tw_{identifier(title)}")

    def declare(self, content: Content, declarator: str) -> str:
        match content:
            case Scalar(name):
                return f"{_SCALARS.get(name, f'{name}_t')} {declarator}"
            case Pointer(target):
                return f"void *{declarator}" if target is None else f"const {self.declare(target, f'*{declarator}')}"
            case Named(key):
                return f"{self.types[key]} {declarator}"
            case Repeated(item, count):
                return self.declare(item, f"{declarator}[{count}]")

    def mirror(self, mirror: Mirror) -> str:
        lines = self.struct(mirror) if mirror.is_struct else self.handle(mirror)
        return "\n".join([f"/* {comment(mirror.summary)} */", *lines])

    def struct(self, mirror: Mirror) -> Iterator[str]:
        name, scope = self.types[mirror.type.key], _local_scope()
        fields = [(scope.take(identifier(slot.name)), slot) for slot in mirror.slots]
        yield f"typedef struct {'__attribute__((packed)) ' * mirror.packed}{name} {{"
        yield from (f"  {self.declare(slot.content, field)};" for field, slot in fields)
        yield f"}} {name};"
        yield f"TW_ASSERT(sizeof({name}) == {mirror.type.total_size});"
        yield from (f"TW_ASSERT(offsetof({name}, {field}) == {slot.offset});" for field, slot in fields)

    def handle(self, mirror: Mirror) -> Iterator[str]:
        name = self.types[mirror.type.key]
        body = "" if mirror.type.is_object else f" {{ unsigned char bytes[{mirror.type.total_size}]; }}"
        yield f"typedef struct {name}{body} {name};"
        for slot in mirror.slots:
            getter = self.scope.take(f"{name}_get_{identifier(slot.name)}")
            read = f"(const unsigned char *)self + {slot.offset}, {slot.size}"
            value = self.declare(slot.content, "value")
            # C cannot pass an array by value.
            if isinstance(slot.content, Repeated):
                yield f"static inline void {getter}(const {name} *self, {value}) {{\n  memcpy(value, {read});\n}}"
                value, address = f"const {value}", "value"
            else:
                yield f"static inline {self.declare(slot.content, getter)}(const {name} *self) {{"
                yield f"  {value};\n  memcpy(&value, {read});\n  return value;\n}}"
                address = "&value"
            if slot.writable:
                setter = self.scope.take(f"{name}_set_{identifier(slot.name)}")
                yield f"static inline void {setter}({name} *self, {value}) {{"
                yield f"  memcpy((unsigned char *)self + {slot.offset}, {address}, {slot.size});\n}}"

    def function(self, function: Function) -> str:
        manifest, parameters = function
        name, entry = self.functions[manifest.identifier], abi.symbol(manifest.identifier, "call")
        scope = _local_scope()
        context, tensors, pointers, axes = map(scope.take, ("context", "tensors", "pointers", "axes"))
        scope.take(entry)
        names = [scope.take(identifier(each.tensor.name)) for each in parameters]

        lines = [f"/* {comment(manifest.interface.name)}, in {manifest.library['file']}:"]
        lines += [f" *   {comment(each.summary)}" for each in parameters]
        lines += [
            " * The first function takes these as tensors, and the second a pointer to the first element of each. */"
        ]
        lines += [f"int32_t {entry}(const tw_tensor *const *tensors, int32_t count, tw_context *context);", ""]
        declared, described, numbers = [], [], list[int]()
        for local, (tensor, element) in zip(names, parameters, strict=True):
            declared.append("const " * (tensor.access == "read") + self.declare(element, f"*{local}"))
            code, bits, shape, strides = tensor.form
            where = f"{axes} + {len(numbers)}, {axes} + {len(numbers) + len(shape)}"
            described.append(
                f"{{(void *){local}, {{{abi.CPU_DEVICE}, 0}}, {len(shape)}, {{{code}, {bits}, 1}}, {where}, 0}}"
            )
            numbers += [*shape, *strides]
        for local, each in zip(names, parameters, strict=True):
            lines.append(f"#define {self.scope.take(f'{name}_{local}_count'.upper())} {each.length}")
        lines += [f"static inline int32_t {name}({', '.join([*declared, f'tw_context *{context}'])}) {{"]
        if parameters:
            lines += [f"  static const int64_t {axes}[] = {{{', '.join(map(str, numbers or [0]))}}};"]
            lines += [f"  const tw_tensor {tensors}[] = {{", *(f"    {each}," for each in described), "  };"]
            each_address = ", ".join(f"{tensors} + {position}" for position in range(len(parameters)))
            lines += [f"  const tw_tensor *const {pointers}[] = {{{each_address}}};"]
        lines += [f"  return {entry}({pointers if parameters else 'NULL'}, {len(parameters)}, {context});", "}"]
        return "\n".join(lines)


def _local_scope() -> Scope:
    return Scope(_RESERVED.split(), _LIKE_A_MACRO_OR_TYPE.fullmatch)
