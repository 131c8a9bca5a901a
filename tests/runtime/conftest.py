"""Fixtures for the runtime's tests."""

import itertools
import os
import subprocess
import sys
import textwrap

import pytest

_PREAMBLE = "import os, sys, threading, time\nimport numpy as np\nimport tilewise as tw\n"


@pytest.fixture
def python(tmp_path):
    """Run a script in a fresh process and return what it prints. It must succeed, and write no error."""

    numbers = itertools.count()

    def run(script, *arguments, **variables):
        path = tmp_path / f"script{next(numbers)}.py"
        path.write_text(_PREAMBLE + textwrap.dedent(script))
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        command = [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", path, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, timeout=300, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
