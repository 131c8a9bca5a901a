"""What the compiler knows of a processor.

The scheduler and the kernels see the machine only through a `Target`, so code for any vector width can be made, and
run, on any host.
"""

import dataclasses
import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

LINE_BYTES = 64
HUGE_PAGE_BYTES = 2**21

_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Target:
    """A processor core. `name` is LLVM's, and `level` the instruction set: a key of `LEVELS`."""

    name: str
    level: str
    vector_bytes: int
    registers: int
    fma: bool
    l1_bytes: int = 32 * _KIB
    l2_bytes: int = 512 * _KIB
    l3_bytes: int = 16 * _MIB
    """Shared with other cores."""
    lookups: bool = False
    """Whether code may use the instructions of `llvm.avx512`, which look up small tables and take floats apart."""

    def on(self, hosts: "Sequence[Target]") -> "Target":
        """Without the instructions that some host lacks, and that LLVM could not make of others."""
        cores = (self, *hosts)
        return dataclasses.replace(self, fma=all(c.fma for c in cores), lookups=all(c.lookups for c in cores))

    @property
    def masks(self) -> bool:
        """Whether a store of some lanes is as fast as one of all. AVX2 has the instruction, but AMD's is slow."""
        return self.level == "avx512"

    @property
    def spare_loads(self) -> bool:
        """Whether the matrix kernel has room to prefetch each line that it loads.

        A vector of AVX-512 is a whole line, and on Skylake a prefetch for each costs a tenth of the speed.
        """
        return self.vector_bytes < LINE_BYTES or self.name.startswith("znver")


LEVELS = {
    target.level: target
    for target in (
        Target("x86-64", "sse2", 16, 16, fma=False, l2_bytes=256 * _KIB),
        Target("x86-64-v3", "avx2", 32, 16, fma=True, l2_bytes=256 * _KIB),
        Target("x86-64-v4", "avx512", 64, 32, fma=True, l2_bytes=_MIB, lookups=True),
        Target("generic", "neon", 16, 32, fma=True, l1_bytes=64 * _KIB, l2_bytes=_MIB),
    )
}

# LLVM ends the process on a name that it does not know, so only these reach it.
_NAMES = {
    "sse2": "x86-64 x86-64-v2 core2 nehalem westmere sandybridge ivybridge",
    "avx2": "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake znver1 znver2 znver3",
    "avx512": "x86-64-v4 skylake-avx512 cascadelake icelake-client icelake-server tigerlake sapphirerapids "
    "emeraldrapids graniterapids znver4 znver5",
    "neon": "generic cortex-a72 cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1 apple-m2 apple-m3",
}
_LEVEL_OF = {name: level for level, names in _NAMES.items() for name in names.split()}


def named(name: str) -> Target:
    """The target that `TILEWISE_CPU` names.

    >>> named("haswell").vector_bytes
    32
    """
    key = name.strip().lower()
    if key not in _LEVEL_OF:
        close = difflib.get_close_matches(key, _LEVEL_OF, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The names are: {', '.join(_LEVEL_OF)}."
        raise ValueError(f"TILEWISE_CPU={name!r}: unknown processor. {hint}")
    return dataclasses.replace(LEVELS[_LEVEL_OF[key]], name=key)


def of_host(name: str, level: str) -> Target:
    """This machine, with its cache sizes where the system tells them."""
    target = dataclasses.replace(LEVELS[level], name=name)
    sizes = {1: target.l1_bytes, 2: target.l2_bytes, 3: target.l3_bytes}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            depth, kind, size = ((cache / field).read_text().strip() for field in ("level", "type", "size"))
            if kind != "Instruction" and (size_bytes := int(size.removesuffix("K")) * _KIB):
                sizes[int(depth)] = size_bytes
        except (OSError, ValueError):
            continue
    return dataclasses.replace(target, l1_bytes=sizes[1], l2_bytes=sizes[2], l3_bytes=sizes[3])
