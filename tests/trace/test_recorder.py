"""The tracer's slot, its three hooks, and the compilation of what they record."""

import copy
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import assert_same, sample
from tilewise.trace import Tracer, current_tracer, op_scope, set_current_tracer


def run(name, *inputs, device="cpu", **attributes):
    """A front end that runs NumPy and records what it does."""
    output = getattr(np, name)(*inputs, **attributes)
    first = output[0] if isinstance(output, tuple) else output
    with op_scope(name, device, first.dtype, first.shape) as op:
        for key, value in attributes.items():
            op.set_attr(key, value)
        op.set_io(inputs, output)
    return output


def test_each_thread_has_its_own_slot():
    outer, inner = Tracer(), Tracer()
    assert current_tracer() is None
    set_current_tracer(outer)
    try:
        with pytest.raises(KeyError), inner:
            raise KeyError
        with inner as entered, ThreadPoolExecutor(1) as pool:
            assert current_tracer() is entered is inner
            assert pool.submit(current_tracer).result() is None
        assert current_tracer() is outer
    finally:
        set_current_tracer(None)
    run("exp", np.ones(2))
    assert outer.graph.ops == inner.graph.ops == ()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_tracer_cannot_be_duplicated(duplicate):
    with pytest.raises(TypeError):
        duplicate(Tracer())


def test_entering_appends_a_pending_node_with_a_fresh_output_at_the_users_line():
    t = Tracer()
    t.on_op_attr("axis", 0)
    t.on_op_io([np.ones(2)], np.ones(2))
    assert (t.graph.ops, t.external_feeds) == ((), {})
    t.on_op_enter("exp", "cpu", "float32", [2, 3])
    line = sys._getframe().f_lineno - 1
    t.on_op_enter("exp", "cpu", "float32", [2, 3])
    first, second = t.graph.ops
    assert (first.name, first.inputs, first.pending, first.file, first.line) == ("exp", (), True, __file__, line)
    assert first.outputs[0][1:] == ((2, 3), "float32", "cpu")
    assert first.outputs[0].id != second.outputs[0].id


def test_inputs_resolve_to_outputs_feeds_or_absence():
    x = np.ones(3)
    with Tracer() as t:
        quotient, remainder = run("divmod", x, x)
        run("clip", quotient, None, remainder)
    first, second = t.graph.ops
    ((feed, fed),) = t.external_feeds.items()
    assert fed is x
    assert first.inputs == (feed, feed)
    assert second.inputs == (first.outputs[0].id, -1, first.outputs[1].id)


def test_the_last_value_of_an_attribute_wins_and_the_graph_is_read_only():
    with Tracer() as t, op_scope("sum", "cpu", "float64", ()) as op:
        op.set_attr("axis", 0)
        op.set_attr("axis", [1])
    assert t.graph.ops[0].attrs == {"axis": [1]}
    with pytest.raises(TypeError):
        t.graph.ops[0].attrs["axis"] = 2


def test_feeds_are_kept_alive_and_outputs_are_not_confused_with_their_successors():
    with Tracer() as t:
        x = np.ones(3)
        feed, output = weakref.ref(x), weakref.ref(run("exp", x))
        del x
        assert feed() is not None
        assert output() is None
        for _ in range(50):
            run("exp", np.ones(3))
    assert len(t.external_feeds) == 51


def test_a_recording_compiles_to_a_function_of_its_feeds(programs):
    def model(x, w):
        hidden = run("tanh", run("matmul", x, run("transpose", w, axes=(1, 0))))
        return run("sum", hidden, axis=1), run("multiply", run("max", hidden), x)

    with Tracer() as t:
        outputs = model(sample((3, 4)), sample((2, 4), "f4"))
    w, x = sample((2, 4), "f4", seed=1), sample((3, 4), seed=2)
    assert_same(t.compile(outputs)(w, x), model(x, w))
    assert len(programs) == 1
    with pytest.raises(ValueError, match="not recorded"):
        t.compile(x)


@pytest.mark.parametrize(("device", "reason"), [("cpu", "'lost' was entered and never wired"), ("gpu", "'exp' is on")])
def test_a_recording_with_a_pending_or_foreign_node_runs_eagerly(programs, device, reason):
    with Tracer() as t:
        y = run("exp", np.ones(3), device=device)
        t.on_op_enter("lost", "cpu", "float64", ())
    executable = t.compile(y, min_work=0)
    assert_same(executable(np.zeros(3)), np.ones(3))
    assert reason in executable.explain().breaks[0].reason
    assert programs == []


def test_an_operation_without_a_meaning_is_named():
    y = np.ones(2)
    with Tracer() as t, op_scope("mystery", "cpu", y.dtype, y.shape) as op:
        op.set_io([np.ones(2)], y)
    with pytest.raises(tw.Error, match="'mystery' is not a NumPy function"):
        t.compile(y)


def test_lazy_arrays_record_on_the_current_tracer(reference):
    @tw.jit(strict=True)
    def recorded(x):
        total = np.exp(x).sum(0)
        t = current_tracer()
        first, second = t.graph.ops
        assert (first.name, first.inputs, first.file) == ("exp", tuple(t.external_feeds), __file__)
        assert (second.name, second.inputs, second.outputs[0].shape) == ("sum", (first.outputs[0].id,), (3,))
        return total

    recorded(np.ones((2, 3)))


def test_a_pending_node_makes_a_jitted_call_eager(programs):
    def interrupted(x):
        with op_scope("lost", "cpu", x.dtype, x.shape):
            return x * 2

    jitted = tw.jit(interrupted, min_work=0)
    assert_same(jitted(np.ones(2)), np.full(2, 2.0))
    assert programs == []
    assert "'lost'" in str(jitted.explain(np.ones(2)))
