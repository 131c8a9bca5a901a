"""Build and run programs in other languages, for the tests of exports. A test that lacks its tool is skipped."""

import importlib.util
import os
import shutil
import subprocess

import pytest

from tilewise.cli import main

STRICT = ["-Wall", "-Wextra", "-Werror"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **keywords):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600, check=False, **keywords)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def stubgen(language, out, *arguments):
    assert main(["stubgen", *map(str, arguments), "--lang", language, "--out", str(out)]) == 0
    return out


def build_c(source, folder, *flags, compiler="cc"):
    """A program, from the headers and with all the libraries in a folder."""
    path = folder / ("main.c" if compiler == "cc" else "main.cpp")
    path.write_text(source, encoding="utf-8")
    libraries = [f"-l{library.stem[3:]}" for library in folder.glob("lib*.*")]
    standard = "-std=c11" if compiler == "cc" else "-std=c++11"
    search = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    run(tool(compiler), standard, *STRICT, path, "-o", folder / "main", *search, *libraries, *flags)
    return folder / "main"


def run_rust(source, crate, cwd=None):
    """Run a crate of its own that depends on the generated one. Any warning, in either, is an error."""
    user = crate.with_name(f"{crate.name}_user")
    (user / "src").mkdir(parents=True)
    package = '[package]\nname = "user"\nversion = "0.1.0"\nedition = "2021"\n[profile.dev]\ndebug = false\n'
    (user / "Cargo.toml").write_text(f'{package}[dependencies]\nbindings = {{ path = "../{crate.name}" }}\n')
    (user / "src/main.rs").write_text(source, encoding="utf-8")
    environment = os.environ | {"RUSTFLAGS": "-D warnings", "CARGO_TARGET_DIR": str(user / "target")}
    return run(
        tool("cargo"), "run", "-q", "--offline", "--manifest-path", user / "Cargo.toml", env=environment, cwd=cwd
    )


def import_bindings(folder):
    spec = importlib.util.spec_from_file_location("bindings", folder / "bindings.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
