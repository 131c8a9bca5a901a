"""Code can be loaded whatever the address space looks like."""

import subprocess
import sys

import pytest

SCATTERED = """
import mmap
import numpy as np
import tilewise as tw

tw.jit(lambda x: x + 1, strict=True)(np.ones(9))
kept = []
for function in (np.exp, np.sin, np.log):
    # Fill the holes, and then leave one page free on the far side of 3 GB.
    before = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(3000)]
    kept += [before, mmap.mmap(-1, 3 << 30, prot=0), [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(3000)]]
    before[-5].close()
    assert np.allclose(tw.jit(lambda x: function(x), strict=True)(np.full(99, 2.0)), function(2.0))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="mmap has no `prot` there")
def test_code_finds_its_constants_with_gigabytes_of_arrays_in_between():
    subprocess.run([sys.executable, "-c", SCATTERED], check=True)
