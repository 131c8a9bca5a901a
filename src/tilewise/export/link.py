"""Link object files into a shared library. This is the one step of an export that needs a tool of the system's."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tilewise.errors import ExportError

MACH_O = sys.platform == "darwin"
SUFFIX = "dylib" if MACH_O else "so"

_DRIVERS = ("cc", "gcc", "clang")
_BARE_LINKERS = () if MACH_O else ("ld", "ld.lld")
_GLIBC = ("libm.so.6", "libpthread.so.0", "libdl.so.2", "libc.so.6", "libgcc_s.so.1")
"""Named in full, since the short names come only with the packages for developers."""


def find_linker() -> list[str]:
    """The command that links: a C compiler's driver, which knows the system's libraries, or else a linker."""
    if os.name != "posix":
        raise ExportError("export makes libraries for Linux and macOS only. On Windows, run it under WSL.")
    if named := shlex.split(os.environ.get("CC", "")):
        if shutil.which(named[0]) is None:
            raise ExportError(f"export needs a linker, and CC names {named[0]!r}, which is not a program on the PATH.")
        return named
    for name in (*_DRIVERS, *_BARE_LINKERS):
        if found := shutil.which(name):
            return [found]
    advice = "run `xcode-select --install`" if MACH_O else "install gcc or binutils"
    tried = ", ".join((*_DRIVERS, *_BARE_LINKERS))
    raise ExportError(f"export needs a linker, and none of {tried} is on the PATH: {advice}, or name one in CC.")


def link(linker: Sequence[str], objects: Sequence[bytes], library: Path, public_prefixes: Sequence[str]) -> None:
    """Work in the library's directory. Other symbols stay private, or two libraries would call each other's."""
    inputs = [f"part{number}.o" for number in range(len(objects))]
    for name, code in zip(inputs, objects, strict=True):
        (library.parent / name).write_bytes(code)
    if MACH_O:
        symbols = "".join(f"_{prefix}*\n" for prefix in public_prefixes)
        options = ["-exported_symbols_list", "symbols", "-install_name", f"@rpath/{library.name}"]
    else:
        symbols = f"{{ global: {' '.join(f'{prefix}*;' for prefix in public_prefixes)} local: *; }};\n"
        options = ["--version-script=symbols", "-soname", library.name, "-z", "defs", "-z", "noexecstack", "-Bsymbolic"]
    (library.parent / "symbols").write_text(symbols, encoding="ascii")

    if Path(linker[0]).name in _BARE_LINKERS:
        options += ["--as-needed", *(f"-l:{name}" for name in _GLIBC)]
    else:
        options = [f"-Wl,{','.join(options)}", *([] if MACH_O else ["-lm", "-lpthread", "-ldl"])]
    program = str(Path(shutil.which(linker[0]) or linker[0]).absolute())
    command = [program, *linker[1:], "-shared", "-o", library.name, *inputs, *options]
    done = subprocess.run(command, cwd=library.parent, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or not library.exists():
        raise ExportError(
            f"the linker failed with status {done.returncode}: {shlex.join(command)}\n{done.stderr}".rstrip()
        )
