"""Check a call's options, and settle their values.

An option comes from the first of these that has it: the arguments of `tw.jit`, the innermost `with tw.options(...)`,
`TILEWISE_<NAME>` in the environment, the default. `validate` runs once, where the user wrote the value, and `resolve`
runs on every call. The host is asked for its memory and CPUs once, at first use, so that plans stay in the cache.
"""

import contextlib
import difflib
import functools
import importlib.util
import numbers
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType, ModuleType
from typing import Any, SupportsFloat, SupportsIndex, TypedDict, Unpack

import numpy as np

from tilewise import host
from tilewise.units import parse_bytes

DEFAULT_MIN_WORK = 500_000
"""Below this many element operations, NumPy has finished before a traced call has.

Measured with six functions of two to five operations (two maps, a sum of squares, a variance, a softmax and a sum of
exponentials), at sizes that double, as the best of 25 warm calls with `min_work=0` against NumPy on two AVX2 cores.
The geometric mean of the ratios passes 1 near this in float64, and near twice this in float32.
"""

MAX_THREADS = 4096
"""A larger count is a slip, and starting that many threads would stall the machine."""

_LEAST_DEFAULT_MEMORY_BYTES = 2**20
_FLAG_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class ClusterSpec:
    """A cluster that exists only in a model. Make one with `tw.cluster_spec`."""

    workers: int
    threads: int

    def __repr__(self) -> str:
        return f"cluster_spec({self.workers}, threads={self.threads})"


def cluster_spec(workers: SupportsIndex, threads: SupportsIndex = 1) -> ClusterSpec:
    """Stand for an `executor` in `explain`: so many workers with this machine's processor, and `threads` each."""
    counts = (("workers", workers), ("threads", threads))
    return ClusterSpec(*(_parse(name, n, f"{name}={n!r}", _parse_positive) for name, n in counts))


@dataclass(frozen=True, slots=True)
class Options:
    """The settled options of one call."""

    memory: int
    """The ceiling on scratch over all threads, in bytes."""
    threads: int
    """The number of threads that do the work."""
    min_work: int
    """Below this many element operations the call goes straight to NumPy."""
    strict: bool
    """Compile however small, and raise `GraphBreakError` instead of handing any operation to NumPy."""
    modules: tuple[str, ...] = field(default=(), repr=False)
    """Further packages in which `np.zeros`, `np.asarray` and their kin stay lazy."""
    fastmath: bool = field(default=False, repr=False)
    """Allow rewrites that change NumPy's bits or add cancellation."""
    progress: bool | None = field(default=None, repr=False)
    """Whether a long program shows a bar. With `None`, it does on a terminal or in a notebook."""
    executor: Any = field(default=None, repr=False)
    """A `distributed.Client` to run on, or a `ClusterSpec`. `memory` is then for each worker."""
    defaults: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The options that nobody set. Concurrent calls share the default `memory` and `threads`."""

    @property
    def for_planning(self) -> tuple[object, ...]:
        """Those that a plan depends on."""
        local = self.memory, self.threads, self.fastmath
        return local if self.executor is None else (*local, self.executor, self.min_work)


class OptionArguments(TypedDict, total=False):
    """The options as a user gives them. `None` is the same as leaving one out."""

    memory: SupportsFloat | str | None
    threads: SupportsIndex | None
    min_work: SupportsFloat | None
    strict: bool | None
    modules: str | ModuleType | Iterable[str | ModuleType] | None
    fastmath: bool | None
    progress: bool | None
    executor: Any


def validate(given: Mapping[str, object]) -> dict[str, object]:
    """The options in the form that `resolve` takes. Raises `TypeError` or `ValueError` with the option and the cause.

    >>> validate({"memory": "64MB", "threads": None})
    {'memory': 64000000}
    """
    for name in given:
        if name not in _PARSERS:
            raise TypeError(_unknown_option_message(name))
    return {name: _parse(name, value, f"{name}={value!r}") for name, value in given.items() if value is not None}


def resolve(validated: Mapping[str, object]) -> Options:
    """The options in force, for a function that was given `validated`.

    >>> with options(memory="1GB", threads=3):
    ...     resolve(validate({"memory": "64MB", "min_work": 0, "strict": True}))
    Options(memory=64000000, threads=3, min_work=0, strict=True)
    """
    outside = _UNSET
    if host.may_be_set(_ENCODED_VARIABLES):
        outside = {name: host.environment(variable) for name, variable in _VARIABLES}
    return _settle(*{**outside, **_scoped.get(), **validated}.values())


def options(**kwargs: Unpack[OptionArguments]) -> contextlib.AbstractContextManager[None]:
    """Set options for the calls inside a `with` block, in this thread or asyncio task.

    Blocks nest, and the inner one wins. An option that was given to `tw.jit` wins over both.
    """

    def on_entry() -> None:
        unused.detach()

    scope = _scope(validate(kwargs), on_entry)
    # Called as if it set them for good, it would leave a budget unenforced without a word.
    advice = "tw.options(...) does nothing outside a `with` statement. For a whole process, set TILEWISE_<NAME>."
    unused: weakref.finalize[..., Any] = weakref.finalize(scope, warnings.warn, advice, RuntimeWarning, stacklevel=2)
    unused.atexit = False
    return scope


@contextlib.contextmanager
def _scope(validated: Mapping[str, object], on_entry: Callable[[], None]) -> Iterator[None]:
    on_entry()
    token = _scoped.set({**_scoped.get(), **validated})
    try:
        yield
    finally:
        _scoped.reset(token)


@functools.lru_cache(maxsize=256)
def _settle(*sources: object) -> Options:
    """Each source is a validated value, the text of an environment variable, or `None`."""
    values: dict[str, Any] = {}
    defaults = set()
    for (name, variable), source in zip(_VARIABLES, sources, strict=True):
        if isinstance(source, str):
            setting = f"{variable}={source!r} in the environment"
            source = _parse(name, source, setting) if source.strip() else None
        if source is None:
            defaults.add(name)
        values[name] = _DEFAULTS[name]() if source is None else source
    return Options(**values, defaults=frozenset(defaults))


def _parse(name: str, value: object, setting: str, parser: Callable[[object], Any] | None = None) -> Any:
    try:
        return (parser or _PARSERS[name])(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{setting}: {error}") from None


def _unknown_option_message(name: str) -> str:
    # The second test finds `max_memory` and `mem`, which are too far from `memory` for the first.
    word = name.lower()
    similar = difflib.get_close_matches(word, _PARSERS, n=1) or [key for key in _PARSERS if key in word or word in key]
    hint = f" Did you mean {similar[0]!r}?" if similar else ""
    return f"unknown option {name!r}.{hint} The options are {', '.join(_PARSERS)}."


def _parse_count(value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, str):
        try:
            value = float(value.strip().strip("\"'"))
        except ValueError:
            raise ValueError("expected a whole number.") from None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"expected a whole number, not {type(value).__name__}.")
    if not float(value).is_integer():
        raise ValueError("expected a whole number.")
    count = int(float(value))
    if count < least:
        raise ValueError(f"it must be at least {least}. Leave it out for the default.")
    if most is not None and count > most:
        raise ValueError(f"it must be at most {most}. Leave it out for the default.")
    return count


def _parse_positive(value: object) -> int:
    return _parse_count(value, 1)


def _parse_executor(value: object) -> object:
    if not isinstance(value, (ClusterSpec, getattr(sys.modules.get("distributed"), "Client", ClusterSpec))):
        raise TypeError(f"expected a distributed.Client, not {type(value).__name__}.")
    if getattr(value, "asynchronous", False):
        raise ValueError("a call waits for its result, so it needs a client that is not asynchronous.")
    return value


def _parse_flag(value: object) -> bool:
    if not isinstance(value, str | numbers.Integral | np.bool_):
        raise TypeError(f"expected True or False, not {type(value).__name__}.")
    word = str(value).strip().strip("\"'").lower()
    if word not in _FLAG_WORDS:
        raise ValueError("expected True or False (or 1, yes, on; 0, no, off).")
    return _FLAG_WORDS[word]


def _parse_modules(value: object) -> tuple[str, ...]:
    """The top-level packages. A package's modules lean on each other's helpers, so a part stands for the whole."""
    if isinstance(value, str):
        value = value.strip("\"'").replace(",", " ").split()
    packages = set()
    for module in value if isinstance(value, Iterable) else [value]:
        if not isinstance(module, str | ModuleType):
            raise TypeError(f"expected packages or their names, not {type(module).__name__}.")
        package = (module if isinstance(module, str) else module.__name__).partition(".")[0]
        if (
            isinstance(module, str)
            and package not in sys.modules
            and not (package and importlib.util.find_spec(package))
        ):
            raise ValueError(f"no package is named {package!r}. Give the name that it is imported by.")
        packages.add(package)
    return tuple(sorted(packages))


@functools.cache
def _available_bytes() -> int:
    return host.available_memory_bytes()


def _default_memory_bytes() -> int:
    # A power of two, so that the budget, and with it the plan, is the same from one run to the next.
    half_bytes = max(_available_bytes() // 2, _LEAST_DEFAULT_MEMORY_BYTES)
    return 1 << (half_bytes.bit_length() - 1)


@functools.cache
def _default_threads() -> int:
    return host.usable_cpus()


_PARSERS: dict[str, Callable[[object], object]] = {
    "memory": lambda value: parse_bytes(value, _available_bytes),
    "threads": lambda value: _parse_count(value, 1, MAX_THREADS),
    "min_work": lambda value: _parse_count(value, 0),
    "strict": _parse_flag,
    "modules": _parse_modules,
    "fastmath": _parse_flag,
    "progress": _parse_flag,
    "executor": _parse_executor,
}
_DEFAULTS: dict[str, Callable[[], object]] = {
    "memory": _default_memory_bytes,
    "threads": _default_threads,
    "min_work": lambda: DEFAULT_MIN_WORK,
    "strict": lambda: False,
    "modules": tuple,
    "fastmath": lambda: False,
    "progress": lambda: None,
    "executor": lambda: None,
}
_VARIABLES = tuple((name, f"TILEWISE_{name.upper()}") for name in _PARSERS)
_UNSET: dict[str, str | None] = dict.fromkeys(_PARSERS)
_ENCODED_VARIABLES = tuple(variable.encode() for _, variable in _VARIABLES)

_scoped: ContextVar[Mapping[str, object]] = ContextVar("tilewise.options", default=MappingProxyType({}))
