"""The `tilewise` command shows the main job, and its exit status can be trusted."""

import os
import re
import subprocess
import sys

import pytest

import tilewise as tw
from tilewise import demo
from tilewise.cli import main
from tilewise.resident import PeakMeter


def tilewise(*arguments, **variables):
    command = [sys.executable, "-m", "tilewise", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_the_demo_runs_within_its_budget_what_numpy_has_no_room_for():
    run = tilewise("demo", "--points", "10,007", PYTHONIOENCODING="ascii")
    assert (run.returncode, run.stderr) == (0, "")
    assert "NumPy needs at least 1.6 GB. The budget is 64 MB." in run.stdout
    assert re.search(r"^compile .*\nrun .*\npeak .*(within the budget|not measured)", run.stdout, re.MULTILINE)
    assert "matches NumPy" in run.stdout


def test_the_demo_runs_on_one_point():
    assert main(["demo", "--points", "1"]) == 0


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_answer_fails_the_demo(factor, monkeypatch, capsys):
    jit = demo.jit
    monkeypatch.setattr(demo, "jit", lambda fn, **options: jit(lambda *arrays: fn(*arrays) * factor, **options))
    assert main(["demo", "--points", "100"]) == 1
    assert "differs from NumPy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rise_bytes", "status", "verdict"), [(65_000_000, 1, "over the budget"), (None, 0, "not measured")]
)
def test_only_a_measured_excess_of_memory_fails_the_demo(rise_bytes, status, verdict, monkeypatch, capsys):
    monkeypatch.setattr(PeakMeter, "rise_bytes", lambda _: rise_bytes)
    assert main(["demo", "--points", "100"]) == status
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize("points", ["0", "-5", "many", "2.5", "20.000"])
def test_a_bad_number_of_points_is_refused_by_name(points, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--points", points])
    assert "--points: expected a positive whole number" in capsys.readouterr().err


def test_a_bad_environment_variable_gets_a_message_and_no_traceback():
    run = tilewise("demo", TILEWISE_THREADS="0")
    assert run.returncode == 2
    assert run.stderr.startswith("tilewise: TILEWISE_THREADS='0' in the environment")


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tilewise {tw.__version__}\n"


def test_no_command_prints_the_help(capsys):
    assert main([]) == 0
    assert "demo" in capsys.readouterr().out
