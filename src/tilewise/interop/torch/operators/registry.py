"""The table of operators. They are known by name, so that one which a version of PyTorch lacks does no harm."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

Promotion = Literal["result", "common"] | None


class Operator(NamedTuple):
    record: Callable[..., Any]
    """Takes values in place of tensors. Its results are cast to the dtypes that PyTorch gives them."""
    promotion: Promotion
    """Whether operands are first cast to the dtype of the result, or to the one that they promote to."""
    obstacle: Callable[..., str | None] | None
    """Takes the arguments, with tensors that have no contents, and says why these do not compile."""


OPERATORS: dict[str, Operator] = {}


def operator(
    names: str, promotion: Promotion = None, obstacle: Callable[..., str | None] | None = None
) -> Callable[[F], F]:
    """Register a function for overloads such as `add.Tensor`. `aten.` and `.default` go without saying."""

    def register(function: F) -> F:
        for name in names.split():
            namespace, _, name = name.rpartition("::")
            full_name = f"{namespace or 'aten'}.{name if '.' in name else f'{name}.default'}"
            OPERATORS[full_name] = Operator(function, promotion, obstacle)
        return function

    return register
