"""The cotangent of a product of an array with itself, such as `x @ x.T`.

Its two operands would each take a matrix product. One serves both, if the cotangent is first added to its mirror
image. The result is symmetric, so where the cotangent is computed from it, the image can read the very same elements.
"""

import math

from tilewise.autodiff.products import Factor, Product, apply
from tilewise.autodiff.program import UNIT
from tilewise.graph.scalar import OPS

_DEEPEST_FORMULA = 32


def symmetrised(cotangent: Product, left: Product, right: Product, result: Product) -> Product | None:
    """The cotangent that gives `left` the share of `right` too, if there is one and it is less work."""
    (first,), (second,), (product,) = left.factors, right.factors, result.factors
    pairs = {*zip(first.labels, second.labels, strict=False)} - {(UNIT, UNIT)}
    swap = dict(pairs) | {b: a for a, b in pairs}
    if first.value != second.value or any((swap[a], swap[b]) != (b, a) for a, b in pairs):
        return None
    moved = {label for label, image in swap.items() if label != image}
    if not moved or not moved <= product.varies or not any(moved <= factor.varies for factor in cotangent.factors):
        return None
    order = [axis if label == UNIT else product.labels.index(swap[label]) for axis, label in enumerate(product.labels)]
    b, images = cotangent.b, dict[Factor, Factor]()

    def image(factor: Factor, depth: int) -> Factor:
        """The same array, with each read of the product from one of its halves."""
        name, operands, _, shape, dtype = b.steps[factor.value]
        if factor.value == product.value:
            return min(factor, factor._replace(labels=tuple(factor.labels[axis] for axis in order)))
        wide = math.prod(shape) >= result.size(product)
        if not (depth and name in OPS and wide and b.depend_on(operands, product.value)):
            return factor
        if factor not in images:
            reads = (Product.of(b, x, factor.labels[len(shape) - len(b.shape(x)) :]) for x in operands)
            arguments = (Product(b, read.dtype, (image(read.factors[0], depth - 1),)) for read in reads)
            images[factor] = apply(name, *arguments, dtype=dtype).factors[0]._replace(inverse=factor.inverse)
        return images[factor]

    same, varying = cotangent.split(lambda factor: not factor.varies & moved)
    mirrored = tuple(image(factor, _DEEPEST_FORMULA) for factor in varying.renamed(swap).factors)
    return same * (varying + Product(b, cotangent.dtype, mirrored))
