"""Images, and the programs that are loaded from them."""

import contextlib
import threading

import numpy as np
import pytest

from support import integers, plan_of
from tilewise import pipeline
from tilewise.llvm import machine
from tilewise.runtime.code import CodeCache


def two_results(x):
    return (x @ x.T).sum(axis=0), x * 2


def test_a_standalone_image_is_one_unit_and_gives_the_same_results():
    x = integers(40, 30)
    plan = plan_of(two_results, x)
    pipeline.make_image(plan_of(lambda x: x + 1, x))
    (image,) = pipeline.make_standalone_images([plan], machine.compile_object)
    assert len(image.units) == 1
    for got, wanted in zip(pipeline.load(image)([x]), two_results(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_result_is_written_into_its_destination():
    x, destination = integers(40, 30), np.empty((40, 30))
    results = pipeline.make_program(plan_of(two_results, x))([x], {1: destination})
    assert results[1] is destination
    for got, wanted in zip(results, two_results(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "destination",
    [
        np.empty((40, 29)),
        np.empty((40, 30), "int64"),
        np.empty((30, 40)).T,
        np.broadcast_to(np.empty((40, 30)), (40, 30)),
    ],
)
def test_a_destination_of_another_layout_is_refused(destination):
    x = integers(40, 30)
    with pytest.raises(ValueError, match="layout"):
        pipeline.make_program(plan_of(two_results, x))([x], {1: destination})


def test_a_threaded_program_is_compiled_in_several_units_side_by_side(monkeypatch):
    emitted, both = machine._emitted, threading.Barrier(2)

    def meet(*arguments):
        if threading.current_thread() is not threading.main_thread() and not both.broken:
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(timeout=30)
                met.append(both.abort())
        return emitted(*arguments)

    met = []
    monkeypatch.setattr(machine, "_emitted", meet)
    monkeypatch.setattr(pipeline, "_compiled", CodeCache(0))
    x = integers(400, 300)
    image = pipeline.make_image(plan_of(two_results, x, threads=2))
    assert met
    assert len(image.units) > 1
    for got, wanted in zip(pipeline.load(image)([x]), two_results(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_llvmlite_still_has_the_entry_that_needs_no_lock():
    assert machine.llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn.argtypes
