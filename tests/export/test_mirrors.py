"""Mirrors of native types, against the C compiler and against tvm-ffi's own report."""

import ctypes
import json
import random
import sys

import pytest

from native_tools import build_c, import_bindings, run, run_rust, stubgen
from tilewise.cli import main
from tilewise.export import files
from tilewise.export.bindings import c, model, python, rust
from tilewise.export.bindings.types import Member, NativeType, Pointer, Repeated, Scalar

C_TYPES = {
    "int8_t": Scalar("int8"),
    "_Bool": Scalar("bool"),
    "uint16_t": Scalar("uint16"),
    "int32_t": Scalar("int32"),
    "float": Scalar("float32"),
    "double": Scalar("float64"),
    "void *": Pointer(),
}


@pytest.fixture(scope="module")
def random_structs(tmp_path_factory):
    """C's declarations, and facts that the compiler measured. From some, a member is left out."""
    rng = random.Random(8)
    declarations, probes, drawn = ["#include <stddef.h>\n#include <stdint.h>\n#include <stdio.h>"], [], []
    for n in range(200):
        parent = rng.randrange(n) if n and rng.random() < 0.3 else None
        members = [(f"m{m}", rng.choice([*C_TYPES]), rng.choice([0, 0, 0, 1, 3, 5])) for m in range(rng.randint(1, 6))]
        body = "".join(f"{kind} {name}{f'[{count}]' if count else ''}; " for name, kind, count in members)
        packed = "__attribute__((packed))" if rng.random() < 0.15 else ""
        declarations.append(f"struct {packed} s{n} {{ {'' if parent is None else f'struct s{parent} base; '}{body}}};")
        figures = [f"sizeof(struct s{n})"]
        for name, kind, _ in members:
            figures += [f"offsetof(struct s{n}, {name})", f"sizeof(((struct s{n} *)0)->{name})", f"_Alignof({kind})"]
        probes.append(f'printf("{"%zu " * len(figures)}\\n", {", ".join(figures)});')
        drawn.append(
            (parent, members, rng.randrange(len(members)) if len(members) > 1 and rng.random() < 0.4 else None)
        )
    source = "\n".join([*declarations, "int main(void) {", *probes, "}"])

    types, hidden = [], set()
    lines = run(build_c(source, tmp_path_factory.mktemp("probe"))).splitlines()
    for n, ((parent, members, left_out), line) in enumerate(zip(drawn, lines, strict=True)):
        size, *facts = map(int, line.split())
        fields = [
            Member(name, *facts[3 * m : 3 * m + 3], Repeated(C_TYPES[kind], count) if count else C_TYPES[kind])
            for m, (name, kind, count) in enumerate(members)
            if m != left_out
        ]
        types.append(NativeType(f"s{n}", None if parent is None else f"s{parent}", size, fields))
        hidden |= set() if left_out is None else {f"s{n}"}
    return "\n".join(declarations), model.of([], types), hidden


def complete_in(bound):
    return [mirror.type for mirror in bound.mirrors.values() if mirror.is_struct and not model.is_runtime(mirror)]


def test_a_random_struct_is_opaque_only_for_a_member_left_out_of_it_or_of_an_ancestor(random_structs):
    _, bound, hidden = random_structs
    opaque = {key: mirror.verdict for key, mirror in bound.mirrors.items() if not mirror.is_struct}
    assert all(hidden & {key, *verdict.ancestors} for key, verdict in opaque.items())
    # A member that lies where padding would is the one that cannot be seen, and it moves nothing.
    assert min(len(opaque), len(complete_in(bound))) > 50
    assert hidden - opaque.keys()
    assert any(mirror.packed for mirror in bound.mirrors.values())


def test_a_complete_mirror_in_c_has_the_size_and_offsets_of_the_original(random_structs, tmp_path):
    declarations, bound, _ = random_structs
    files.write(tmp_path, c.bindings(bound))
    pairs = [(f"sizeof(tw_{t.key})", f"sizeof(struct {t.key})") for t in complete_in(bound)]
    for t in complete_in(bound):
        pairs += [(f"offsetof(tw_{t.key}, {f.name})", f"offsetof(struct {t.key}, {f.name})") for f in t.fields]
    sums = "\n".join(f"equal += {ours} == {theirs};" for ours, theirs in pairs)
    source = f'#include "bindings.h"\n{declarations}\nint main(void) {{ int equal = 0;\n{sums}\nprintf("%d", equal); }}'
    assert int(run(build_c(source, tmp_path))) == len(pairs)


def test_a_complete_mirror_in_rust_or_python_has_the_size_and_offsets_that_c_gives(random_structs, tmp_path):
    _, bound, _ = random_structs
    wanted = [[t.total_size, *(field.offset for field in t.fields)] for t in complete_in(bound)]
    files.write(tmp_path / "crate", {**rust.bindings(bound), **python.bindings(bound)})

    module = import_bindings(tmp_path / "crate")
    structs = [(getattr(module, t.key.upper()), t.fields) for t in complete_in(bound)]
    assert [[ctypes.sizeof(s), *(getattr(s, f.name).offset for f in fields)] for s, fields in structs] == wanted

    rows = []
    for t in complete_in(bound):
        offsets = "".join(f", offset_of!({t.key.upper()}, {field.name})" for field in t.fields)
        rows.append(f"&[size_of::<{t.key.upper()}>(){offsets}]")
    source = "use bindings::*; use std::mem::{offset_of, size_of};\n"
    source += f'fn main() {{ let rows: &[&[usize]] = &[{", ".join(rows)}]; println!("{{rows:?}}"); }}'
    assert json.loads(run_rust(source, tmp_path / "crate")) == wanted


def test_the_report_on_the_tvm_ffi_registry_agrees_with_that_packages_own(tmp_path):
    ours, theirs = tmp_path / "ours.json", tmp_path / "theirs.json"
    # Their classifier cannot be imported, so it has no part in our report.
    script = "import sys; sys.modules['tvm_ffi.stub'] = None; from tilewise.cli import main; sys.exit(main())"
    without_torch = "import sys; sys.modules['torch'] = None; "  # It would be imported, which takes seconds.
    run(sys.executable, "-c", without_torch + script, "stubgen", "--registry", "tvm-ffi", "--coverage-out", ours)
    script = "from tvm_ffi.stub.cli import __main__; sys.exit(__main__())"
    run(sys.executable, "-c", without_torch + script, "--imports", "tvm_ffi.testing", "--coverage-out", theirs)
    ours, theirs = (json.loads(path.read_text()) for path in (ours, theirs))
    assert list(ours) == sorted(theirs)
    assert len(ours) == 63
    assert {key: entry | {"detail": ""} for key, entry in ours.items()} == {
        key: entry | {"detail": ""} for key, entry in theirs.items()
    }
    assert "[32, 40)" in ours["testing.TestCxxClassHiddenField"]["detail"]


def test_mirrors_and_handles_read_and_write_live_objects_of_tvm_ffi(tmp_path):
    from tvm_ffi import testing

    module = import_bindings(stubgen("python", tmp_path, "--registry", "tvm-ffi"))
    derived = testing._TestCxxClassDerived(v_i64=-5, v_i32=7, v_f64=2.5, v_f32=0.25)
    address = derived.__chandle__()
    mirror = module.TestingTestCxxClassDerived.from_address(address)
    assert (mirror.base.v_i64, mirror.base.v_i32, mirror.v_f64, mirror.v_f32) == (-5, 7, 2.5, 0.25)

    hidden = testing.create_object("testing.TestCxxClassHiddenField", v_i64=3, v_i32=4)
    handle = module.TestingTestCxxClassHiddenField.from_address(hidden.__chandle__())
    assert (handle.v_i64, handle.v_i32) == (3, 4)


def test_the_tvm_ffi_registry_gives_valid_c_and_rust(tmp_path):
    source = """#include <stdio.h>
    #include "bindings.h"
    int main(void) {
      int64_t object[6] = {0, 0, 0, 11, 0, 12};
      const tw_testing_TestCxxClassHiddenField *handle = (const tw_testing_TestCxxClassHiddenField *)object;
      printf("%d %zu", tw_testing_TestCxxClassHiddenField_get_v_i32(handle), sizeof(tw_testing_TestCxxClassDerived));
    }"""
    folder = stubgen("c", tmp_path / "c", "--registry", "tvm-ffi")
    assert run(build_c(source, folder)) == run(build_c(source, folder, compiler="c++")) == "12 56"
    source = """fn main() {
        let mut object = [0i64, 0, 0, 11, 0, 12];
        let handle = unsafe { bindings::TestingTestCxxClassHiddenField::from_raw(object.as_mut_ptr().cast()) };
        print!("{} {}", handle.v_i32(), std::mem::size_of::<bindings::TestingTestCxxClassDerived>());
    }"""
    assert run_rust(source, stubgen("rust", tmp_path / "crate", "--registry", "tvm-ffi")) == "12 56"


def test_the_report_needs_no_other_argument_and_proves_the_runtimes_own_structs(tmp_path):
    assert main(["stubgen", "--coverage-out", str(tmp_path / "report.json")]) == 0
    entries = json.loads((tmp_path / "report.json").read_text())
    assert {entry["verdict"] for entry in entries.values()} == {"complete"}
    assert entries["tilewise.Tensor"]["total_size"] == 48


def test_without_tvm_ffi_its_registry_is_a_clear_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    assert main(["stubgen", "--registry", "tvm-ffi", "--coverage-out", str(tmp_path / "report.json")]) == 1
    assert "pip install" in capsys.readouterr().err


def test_the_abi_is_that_of_the_headers_of_tvm_ffi_and_dlpack(tmp_path):
    from tvm_ffi import libinfo

    from tilewise.export import abi, tvm_entry

    claims = {
        "sizeof(TVMFFIAny)": tvm_entry.ANY_BYTES,
        "offsetof(TVMFFIAny, v_ptr)": tvm_entry.ANY_VALUE_OFFSET,
        "sizeof(TVMFFIObject)": tvm_entry.OBJECT_HEADER_BYTES,
        "kTVMFFINone": tvm_entry.NONE_INDEX,
        "kTVMFFIDLTensorPtr": tvm_entry.DLTENSOR_POINTER_INDEX,
        "kTVMFFITensor": tvm_entry.TENSOR_OBJECT_INDEX,
        "kDLCPU": abi.CPU_DEVICE,
        "sizeof(DLTensor)": ctypes.sizeof(abi.Tensor),
        **{f"offsetof(DLTensor, {name})": getattr(abi.Tensor, name).offset for name, _ in abi.Tensor._fields_},
    }
    prints = "".join(f'printf("%d ", (int){claim});' for claim in claims)
    source = f"#include <stdio.h>\n#include <tvm/ffi/c_api.h>\nint main(void) {{ {prints} }}"
    includes = [f"-isystem{path}" for path in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())]
    assert [*map(int, run(build_c(source, tmp_path, *includes)).split())] == [*claims.values()]
