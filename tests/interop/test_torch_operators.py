"""PyTorch's own samples of its operators (OpInfo), forward and backward, with nothing left to PyTorch.

A seeded few are run. With `TILEWISE_TEST_ALL_SAMPLES=1` they all are, which takes some minutes.
"""

import os
import random

import pytest

torch = pytest.importorskip("torch")

from torch.utils import _pytree as pytree  # noqa: E402

from tilewise.interop.torch.backend import compile_graph  # noqa: E402

LAYERS = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    batch_norm layer_norm rms_norm group_norm instance_norm normalize scaled_dot_product_attention
    relu relu6 gelu silu elu selu celu leaky_relu prelu hardtanh hardswish hardsigmoid mish softplus softsign
    logsigmoid glu threshold softmin cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits pad.constant
"""
OTHERS = """
    softmax log_softmax logsumexp sigmoid tanh exp log sqrt rsqrt erf sin cos abs neg reciprocal pow clamp
    add sub mul div.no_rounding_mode div.floor_rounding div.trunc_rounding remainder maximum minimum where masked_fill
    eq lt logical_and sum mean var std amax amin argmax max.reduction_with_dim any all cumsum
    matmul mm bmm addmm baddbmm einsum
    view reshape permute transpose t expand squeeze unsqueeze select narrow split chunk unbind flip diagonal repeat
    cat stack tril triu slice_scatter select_scatter diagonal_scatter contiguous
    index_select gather scatter scatter_add index_add index_put
"""
NAMES = [f"nn.functional.{name}" for name in LAYERS.split()] + OTHERS.split()
DTYPES = ["float32", "float64"]
SAMPLES_PER_GRAPH = 8

if ALL := bool(os.environ.get("TILEWISE_TEST_ALL_SAMPLES")):
    CASES = [(name, dtype) for name in NAMES for dtype in DTYPES]
else:
    # The operators that have the most code of their own, and every twelfth of the others.
    OWN = ("conv2d", "conv_transpose1d", "max_pool2d", "avg_pool2d", "batch_norm", "layer_norm", "embedding")
    OWN += ("scaled_dot_product_attention", "cross_entropy", "diagonal_scatter")
    CHOSEN = [name for at, name in enumerate(NAMES) if name.removeprefix("nn.functional.") in OWN or at % 12 == 0]
    CASES = [(name, DTYPES[at % 2]) for at, name in enumerate(CHOSEN)]


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


class Samples(torch.nn.Module):
    """Several samples as one function of all their tensors, since it is making a graph that takes the time."""

    def __init__(self, function, samples):
        super().__init__()
        self.function = function
        self.leaves, self.structure = pytree.tree_flatten([(s.input, s.args, dict(s.kwargs)) for s in samples])

    def tensors(self):
        """Copies, because batch norm writes to its statistics."""
        return [x.detach().clone().requires_grad_(x.requires_grad) for x in self.leaves if isinstance(x, torch.Tensor)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        calls = pytree.tree_unflatten(leaves, self.structure)
        return tuple(pytree.tree_leaves([self.function(x, *rest, **keywords) for x, rest, keywords in calls]))


def outcome(function, tensors):
    """The results, the gradients for some fixed cotangents, and what became of the arguments."""
    results = list(function(*tensors))
    ends, starts = ([x for x in each if x.requires_grad] for each in (results, tensors))
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in ends]
    gradients = torch.autograd.grad(ends, starts, cotangents, materialize_grads=True) if ends else ()
    return [*results, *gradients, *tensors]


def compiles(sample):
    """Not if it is random, has a sparse gradient, writes to its table, or has a shape that depends on a mask."""
    indices = sample.args[0] if sample.args and isinstance(sample.args[0], tuple) else ()
    masked = any(getattr(index, "dtype", None) is torch.bool for index in indices)
    return not (masked or any(sample.kwargs.get(name) for name in ("dropout_p", "sparse", "max_norm")))


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_an_operator_and_its_gradient_match_pytorch(operators, name, dtype):
    info, dtype = operators[name], getattr(torch, dtype)
    samples = list(filter(compiles, info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd)))
    if name == "narrow":  # A start that is a tensor has to be read before the graph can be made.
        samples = [sample for sample in samples if isinstance(sample.args[1], int)]
    assert samples
    if not ALL:
        samples = random.Random(name).sample(samples, min(len(samples), 2))
    function = torch.nn.functional.scaled_dot_product_attention if name.endswith("attention") else info.op
    for start in range(0, len(samples), SAMPLES_PER_GRAPH):
        batch = Samples(function, samples[start : start + SAMPLES_PER_GRAPH])
        compiled = compile_graph(batch, batch.tensors(), options={"strict": True})
        for actual, expected in zip(outcome(compiled, batch.tensors()), outcome(batch, batch.tensors()), strict=True):
            # Sums of terms of either sign are in another order, so the error goes with the largest element.
            finite = expected.detach()[expected.isfinite()].double().abs()
            # PyTorch's own gradient of hardsigmoid has a sixth that is rounded to float32.
            single = dtype is torch.float32 or name.endswith("hardsigmoid")
            tolerance = (3e-5 if single else 1e-11) * max(1, finite.max() if len(finite) else 0)
            torch.testing.assert_close(actual, expected, rtol=0, atol=float(tolerance), equal_nan=True)
