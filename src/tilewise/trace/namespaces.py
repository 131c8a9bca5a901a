"""Look into modules, code and closures, without running any of their code."""

from importlib.machinery import EXTENSION_SUFFIXES
from types import CellType, CodeType, ModuleType
from typing import Any

Namespace = dict[str, Any]


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def globals_of(module: ModuleType) -> Namespace:
    """Without waking a module that loads itself on first use."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def is_compiled(module: ModuleType | None) -> bool:
    return module is not None and str(globals_of(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))


def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code names, or the code within it does."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
