"""The twelve varied benchmark programs compile whole and match NumPy, and are the same programs under the peers."""

import pytest

from benchmarks.accuracy import checked_error
from benchmarks.systems import under_tilewise, under_torch_eager
from benchmarks.varied import VARIED

SCALES = {"inverted_residual": 0.2, "message_passing": 0.2, "spectral_laplacian": 0.003, "q_criterion": 0.15}


@pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")
@pytest.mark.parametrize("name", VARIED)
def test_each_program_matches_numpy_in_many_tiles(name):
    workload = VARIED[name]
    inputs = workload.inputs(SCALES.get(name, 0.07))
    result = under_tilewise(workload.fn, inputs, workload.budget // 20)()()
    assert checked_error([result], [workload.fn(*inputs)]) < 1e-5


@pytest.mark.parametrize("name", VARIED)
def test_pytorch_under_numpys_names_computes_the_same(name):
    import torch

    workload = VARIED[name]
    inputs = workload.inputs(0.01)
    with torch.no_grad():
        result = under_torch_eager(workload.fn, inputs, None)()()
    assert checked_error([result.numpy()], [workload.fn(*inputs)]) < 1e-5
