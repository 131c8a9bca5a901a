"""The benchmark programs compile whole, match NumPy, and have plans that keep their promises at full size."""

import pytest

import tilewise as tw
from benchmarks.workloads import WORKLOADS, triples
from support import assert_as_accurate, specs


def report(name, share=1.0):
    workload = WORKLOADS[name]
    function = tw.jit(workload.fn, memory=int(workload.budget * share), threads=2, strict=True)
    return function.explain(*specs(*workload.shapes(lambda n: n), dtype=workload.dtype))


@pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")
@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_program_is_as_accurate_as_numpy_in_many_tiles(name):
    workload = WORKLOADS[name]
    scale = {"pairs": 0.04, "network": 0.07, "forest": 0.09, "stream": 0.11}[workload.group]
    scale = {"triples": 0.35, "df_ladder": 0.2, "damped_wave": 0.02}.get(name, scale)
    assert_as_accurate(workload.fn, *workload.inputs(scale), memory=workload.budget // 200, times=8)


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_program_fits_its_budget_and_a_quarter_of_it_at_full_size(name):
    budget = WORKLOADS[name].budget
    full = report(name)
    assert full.peak_bytes <= budget
    assert not full.breaks
    assert full.recompute <= (2.1 if name == "sinkhorn_step" else 1.1) or WORKLOADS[name].group == "stream"
    assert report(name, 0.25).peak_bytes <= budget / 4


def test_a_33_terabyte_intermediate_is_planned_in_16_gigabytes_without_recomputing():
    o, v = 40, 400
    shapes = specs((o, o, v, v), (o, v, v, v), (o, o, o, v), (o,), (v,), dtype="float64")
    explained = tw.jit(triples, memory="16GB", threads=2, strict=True).explain(*shapes)
    assert explained.peak_bytes <= 16e9
    assert explained.recompute < 1.1
