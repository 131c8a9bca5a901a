"""What the compiler's tests share: inputs, and ways to look at graphs and plans."""

import numpy as np

import tilewise as tw
from tilewise import ir
from tilewise.graph import listing, nodes
from tilewise.graph.einsum import Pairwise
from tilewise.graph.results import assign_results
from tilewise.graph.simplify import Simplify
from tilewise.loops.kernel import invocation
from tilewise.schedule.plan import Compute, Loop, Step
from tilewise.trace.graphs import traced_graph


def integers(*shape, dtype="float64", seed=0, bound=4):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-bound, bound + 1, shape).astype(dtype)


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def specs(*shapes, dtype="float32"):
    return [tw.spec(shape, dtype) for shape in shapes]


def simplified(function, *shapes):
    graph = assign_results(Simplify().apply(Pairwise().apply(traced_graph(function, *specs(*shapes)))))
    operations = nodes.operations(graph)
    print(*listing.bindings(operations, listing.names([*graph.inputs, *operations]), lines=False), sep="\n")


def plan_of(function, *args, **options):
    (plan,) = tw.jit(function, **{"strict": True, "threads": 2, **options}).explain(*args).plans
    return plan


def steps_of(plan, kind=Step):
    return [node for node in ir.walk(plan.phases) if isinstance(node, kind)]


def loops_of(plan):
    return steps_of(plan, Loop)


def kernels_of(function, *args):
    plan = plan_of(function, *args)
    return [invocation(step, plan.target).kernel for step in steps_of(plan, Compute)]


def assert_exact(function, *args, **options):
    """The compiled results have NumPy's values, dtypes and shapes."""
    got = tw.jit(function, strict=True, **options)(*args)
    with np.errstate(all="ignore"):
        wanted = function(*args)
    for a, b in zip(got, wanted, strict=True) if isinstance(wanted, tuple | list) else [(got, wanted)]:
        np.testing.assert_array_equal(a, b, strict=True)


def assert_as_accurate(function, *args, times=4, **options):
    """The error against extended precision is within a few times NumPy's own, or a few ULP of the largest value."""

    def parts(result):
        return result if isinstance(result, tuple | list) else [result]

    got = tw.jit(function, strict=True, **options)(*args)
    wider = np.float64 if all(arg.dtype == np.float32 for arg in args) else np.longdouble
    with np.errstate(all="ignore"):
        wanted, exact = function(*args), function(*(arg.astype(wider) for arg in args))
    for a, b, truth in zip(parts(got), parts(wanted), parts(exact), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind != "f":
            np.testing.assert_array_equal(a, b)
            continue
        finite = np.isfinite(b)
        np.testing.assert_array_equal(np.where(finite, 0, a), np.where(finite, 0, b))
        ours, theirs, scale = (np.max(np.abs(x), where=finite, initial=0) for x in (a - truth, b - truth, truth))
        assert ours <= times * max(theirs, np.finfo(b.dtype).eps * scale)
