"""Matrix products."""

from tilewise.interop.torch.operators.elementwise import scaled
from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import Number, Operand, Value, apply, einsum

_SUBSCRIPTS = {(1, 1): "k,k->", (2, 1): "ik,k->i", (2, 2): "ik,kj->ij", (3, 3): "bik,bkj->bij"}


@operator("dot mv mm bmm", "result")
def _product(left: Value, right: Value) -> Value:
    return einsum(_SUBSCRIPTS[left.ndim, right.ndim], left, right)


@operator("addmv addmm baddbmm", "result")
def _add_product(bias: Value, left: Value, right: Value, beta: Number = 1, alpha: Number = 1) -> Operand:
    product = scaled(_product(left, right), alpha)
    # With no weight, not even a NaN in the bias counts.
    return product if beta == 0 else apply("add", product, scaled(bias, beta))
