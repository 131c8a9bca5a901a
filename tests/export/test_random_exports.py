"""Random programs with views, writes and indexing do the same exported as they do compiled."""

import warnings

import numpy as np

import tilewise as tw
from native_tools import tool
from tests.fuzzing.programs import SCOPE, generate, make_arguments, run_in_numpy


def check(seed, folder):
    """Whether the program could be compared. It cannot if it has a break, or arguments that DLPack cannot carry."""
    program = generate(seed)
    draws = [(seed, attempt) for attempt in range(8)]
    draw = next((each for each in draws if run_in_numpy(program.statements, make_arguments(program, each)[0])), None)
    if draw is None or program.breaks or any(each.shares for each in program.arguments):
        return False
    scope = dict(SCOPE, __name__="fuzzed")
    exec(program.source, scope)
    (ours, our_buffers), (theirs, their_buffers) = (make_arguments(program, draw) for _ in range(2))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            executable = tw.jit(scope["program"], memory="10MB", threads=2).compile(*ours)
            executable.export(folder)
        except (tw.GraphBreakError, tw.ExportError) as error:
            if isinstance(error, tw.ExportError) and "cannot be exported with" not in str(error):
                raise
            return False
        got, wanted = [*tw.load(folder)(*ours), *ours], [*executable(*theirs), *theirs]
    for a, b in zip(got, wanted, strict=True):
        assert type(a) is type(b)
        np.testing.assert_allclose(
            a, b, rtol=2e-4 * (b.dtype.kind in "fc"), atol=2e-5, strict=True, err_msg=program.source
        )
    for argument in (*ours, *theirs):
        argument[...] = 0
    assert all(map(np.array_equal, our_buffers, their_buffers)), f"it wrote outside an argument:\n{program.source}"
    return True


def test_random_programs_do_the_same_exported(tmp_path):
    tool("cc")
    assert sum(check(seed, tmp_path) for seed in range(16)) >= 6
