"""Fixtures for the tests and for the examples in docstrings."""

import os
import signal

import pytest

# The tests run in parallel, and BLAS threads that spin while they wait for a core slow NumPy down a hundredfold.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A test must compile what it tests. Those of the disk cache turn it on, in directories of their own.
os.environ["TILEWISE_CACHE_SIZE"] = "0"


def pytest_configure(config):
    # Many tests put one function through many shapes and dtypes on purpose.
    config.addinivalue_line("filterwarnings", "ignore::tilewise.errors.RecompileWarning")
    # A script's background job inherits an ignored SIGINT, and calls that tests end with Ctrl-C would run for hours.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # After an error in a full graph, Dynamo leaves its hook in the interpreter, which adds to every argument's count of
    # references. Editing in place then never happens, so its tests come first.
    items.sort(key=lambda item: item.path.parent.name != "ir")


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    import support

    doctest_namespace["simplified"] = support.simplified


@pytest.fixture(params=["x86-64", "haswell", "skylake-avx512"])
def each_width(request, monkeypatch):
    """Run a test with vectors of 128, 256 and 512 bits."""
    monkeypatch.setenv("TILEWISE_CPU", request.param)
