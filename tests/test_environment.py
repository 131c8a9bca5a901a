"""`TILEWISE_DUMP` and `TILEWISE_CPU`."""

import re

import numpy as np
import pytest

import tilewise as tw
from benchmarks.workloads import WORKLOADS


def test_every_stage_is_dumped_for_any_call_however_small_or_well_cached(monkeypatch, capsys):
    workload = WORKLOADS["attention"]
    function, inputs = tw.jit(workload.fn), workload.inputs(0.01)
    tw.jit(workload.fn, strict=True)(*inputs)
    monkeypatch.setenv("TILEWISE_DUMP", "graph,plan, loops,LLVM,asm")
    function(*inputs)
    _, graph, plan, loops, llvm, assembly = re.split(r"(?m)^== \w+ ==$", capsys.readouterr().err)
    assert "x0 = Input(shape=[8, 41, 64]" in graph
    assert "exp(v" in graph
    assert "Multiply(value=v0" in plan
    assert "Function(name='multiply" in loops
    assert "For(" in loops
    assert "define void @fused" in llvm
    assert "drive" in assembly


def test_only_the_named_stages_are_dumped(monkeypatch, capsys):
    monkeypatch.setenv("TILEWISE_DUMP", "plan")
    tw.jit(lambda x: x * 31 + 1)(np.ones(3))
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("==")] == ["== plan =="]


@pytest.mark.parametrize(("cpu", "lanes"), [("x86-64", 4), ("Haswell ", 8), ("skylake-avx512", 16), ("apple-m1", 4)])
def test_the_named_processor_sets_the_vector_width_on_any_host(cpu, lanes, monkeypatch, capsys):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    monkeypatch.setenv("TILEWISE_DUMP", "llvm")
    x = np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(tw.jit(lambda x: x * x)(x), x * x)
    assert f"fmul <{lanes} x float>" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("TILEWISE_CPU", "hasswell", "Did you mean 'haswell'"), ("TILEWISE_DUMP", "ir", "no stage is called 'ir'")],
)
def test_a_wrong_setting_is_an_error_that_names_it(name, value, message, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        tw.jit(np.exp, strict=True)(np.ones(3))
