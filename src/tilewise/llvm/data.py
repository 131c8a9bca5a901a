"""LLVM text for what a library holds beside its functions. Each function here gives the definition of one symbol.

Users' text appears only as escaped bytes.
"""

import os
from collections.abc import Sequence


def words(symbol: str, values: Sequence[int | str], writable: bool = False) -> str:
    """A table of 64-bit words. A string stands for the address of that symbol."""
    items = ", ".join(
        f"i64 ptrtoint (ptr @{word} to i64)" if isinstance(word, str) else f"i64 {word}" for word in values
    )
    return f"@{symbol} = {'global' if writable else 'constant'} [{len(values)} x i64] [{items}], align 8"


def text(symbol: str, value: str) -> str:
    """A C string in UTF-8."""
    encoded = value.encode() + b"\0"
    return f'@{symbol} = constant [{len(encoded)} x i8] c"{_escaped(encoded)}"'


def embedded_file(symbol: str, path: os.PathLike[str], mach_o: bool) -> str:
    """A file's bytes, on a cache line. The assembler copies them, since as text they would be three times as many."""
    section, label = (".const", f"_{symbol}") if mach_o else (".section .rodata", symbol)
    quoted = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
    lines = [section, ".p2align 6", f".globl {label}", f"{label}:", f'.incbin "{quoted}"', ".text"]
    return "\n".join([*(f'module asm "{_escaped(line.encode())}"' for line in lines), external(symbol)])


def external(symbol: str) -> str:
    return f"@{symbol} = external global i8"


def alias(name: str, symbol: str) -> str:
    """Another name for a symbol, which need not be ASCII."""
    return f'@"{_escaped(name.encode())}" = alias i8, ptr @{symbol}'


def x86_cpuid(symbol: str) -> str:
    """`void (int32 leaf, ptr registers)`, which stores eax, ebx, ecx and edx."""
    return f"""define void @{symbol}(i32 %leaf, ptr %registers) nounwind {{
  %all = call {{i32, i32, i32, i32}} asm sideeffect "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},0,2"(i32 %leaf, i32 0)
  store {{i32, i32, i32, i32}} %all, ptr %registers
  ret void
}}"""


def x86_saved_state(symbol: str) -> str:
    """`int32 ()`: a bit for each set of registers that the operating system saves. It traps without OSXSAVE."""
    return f"""define i32 @{symbol}() nounwind {{
  %low = call i32 asm sideeffect "xgetbv", "={{ax}},{{cx}},~{{dx}}"(i32 0)
  ret i32 %low
}}"""


def _escaped(data: bytes) -> str:
    return "".join(f"\\{byte:02X}" for byte in data)
