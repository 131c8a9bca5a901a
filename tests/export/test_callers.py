"""Programs in C, C++, Rust and Python, and tvm-ffi, call exported libraries, rightly and wrongly."""

import json
import platform
import sys

import numpy as np
import pytest

import tilewise as tw
from benchmarks.workloads import attention
from native_tools import build_c, import_bindings, run, run_rust, stubgen, tool
from support import normal
from tilewise.export.abi import Status

PARTICLE = np.dtype([("id", "i4"), ("position", "f8", 3), ("mass", "f8")], align=True)
HEADS, LENGTH, DEPTH, COUNT = 2, 192, 16, 700

# The callers make these mistakes in this order, and print the status and the message of each.
MISTAKES = [
    (Status.SHAPE, "`k` must be float32[2, 192, 16], but its shape has the extent -191 on axis 1."),
    (Status.SHAPE, "`k` must be float32[2, 192, 16], but the rank of its shape is 2."),
    (Status.DTYPE, "`k` must be float32[2, 192, 16], but its dtype is float64."),
    (
        Status.STRIDES,
        "`k` must be float32[2, 192, 16], with the stride 1 on axis 2, in elements, but that stride is 2.",
    ),
    (Status.DEVICE, "`k` must be float32[2, 192, 16], on the CPU, but its DLPack device type is 2."),
    (Status.NULL, "`k` must be float32[2, 192, 16], but its data is a null pointer."),
    (Status.NULL, "`k` must be float32[2, 192, 16], but its shape is a null pointer."),
    (Status.NULL, "`k` must be float32[2, 192, 16], but it is a null pointer."),
    (Status.COUNT, "it takes 4 tensors (`q`, `k`, `v`, `result`), but the count is 3."),
]
EXPECTED_LINES = [f"{status:d} attention: {message}" for status, message in MISTAKES]


def gravity(particles):
    offset = particles["position"][None, :, :] - particles["position"][:, None, :]
    r2 = np.sum(offset * offset, axis=-1) + 0.01
    return np.sum(offset * (particles["mass"] / (r2 * np.sqrt(r2)))[:, :, None], axis=1)


def make_particles():
    """The callers fill in the same numbers, field by field."""
    particles, n = np.zeros(COUNT, PARTICLE), np.arange(COUNT)
    particles["id"], particles["mass"] = n, 1 + n % 3
    particles["position"] = np.stack([n % 7, n % 11, n % 13], axis=1) / 4
    return particles


QKV = normal(3, HEADS, LENGTH, DEPTH, dtype="float32")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The directory, which also holds attention's inputs, and Python's results."""
    tool("cc")
    folder, results = tmp_path_factory.mktemp("exports"), {}
    for function, arguments in ((attention, QKV), (gravity, [make_particles()])):
        executable = tw.jit(function, memory="1MB", threads=2, strict=True).compile(*arguments)
        executable.export(folder)
        results[function.__name__] = executable(*arguments)
        np.testing.assert_allclose(results[function.__name__], function(*arguments), rtol=1e-4, atol=1e-5)
    QKV.tofile(folder / "qkv.bin")
    return folder, results


def assert_wrote_pythons_results(folder, results):
    for name, wanted in results.items():
        np.testing.assert_array_equal(np.fromfile(folder / f"{name}.bin", wanted.dtype), wanted.ravel())
        (folder / f"{name}.bin").unlink()


C_CALLER = r"""
#include <stdio.h>
#include <stdlib.h>
INCLUDES

static float qkv[3][TW_ATTENTION_Q_COUNT], mixed[TW_ATTENTION_RESULT_COUNT];
static tw_gravity_particles particles[TW_GRAVITY_PARTICLES_COUNT];
static double force[TW_GRAVITY_RESULT_COUNT];
static tw_context context;

static void save(const char *name, const void *data, size_t size) {
  FILE *file = fopen(name, "wb");
  if (!file || fwrite(data, 1, size, file) != size || fclose(file)) exit(2);
}

static void show(int32_t status) {
  if (status != context.status) exit(3);
  printf("%d %s\n", status, context.message);
}

int main(void) {
  FILE *file = fopen("qkv.bin", "rb");
  if (!file || fread(qkv, sizeof qkv, 1, file) != 1) return 4;
  for (int n = 0; n < TW_GRAVITY_PARTICLES_COUNT; n++) {
    tw_gravity_particles one = {n, {n % 7 / 4.0, n % 11 / 4.0, n % 13 / 4.0}, 1.0 + n % 3};
    particles[n] = one;
  }

  const int64_t shape[] = {2, 192, 16}, negative[] = {2, -191, 16}, spread[] = {6144, 32, 2};
  const tw_tensor q = {qkv[0], {1, 0}, 3, {2, 32, 1}, shape, NULL, 0};
  tw_tensor k = q, v = q, out = q;
  const tw_tensor *all[] = {&q, &k, &v, &out};
  v.byte_offset = 2 * sizeof qkv[0];
  out.data = mixed;
  for (int mistake = 0; mistake < 9; mistake++) {
    k = q;
    if (mistake == 0) k.shape = negative;
    if (mistake == 1) k.ndim = 2;
    if (mistake == 2) k.dtype.bits = 64;
    if (mistake == 3) k.strides = spread;
    if (mistake == 4) k.device.device_type = 2;
    if (mistake == 5) k.data = NULL;
    if (mistake == 6) k.shape = NULL;
    all[1] = mistake == 7 ? NULL : &k;
    show(tilewise_attention_call(all, mistake == 8 ? 3 : 4, &context));
  }
  show(tilewise_attention_call(NULL, 4, &context));
  show(tw_attention(qkv[0], qkv[1], qkv[2], qkv[2], &context));
  if (tw_gravity(NULL, force, NULL) != TW_ERROR_NULL) return 5;

  k.data = qkv[1];
  show(tilewise_attention_call(all, 4, &context));
  save("attention.bin", mixed, sizeof mixed);
  context.threads = 1;
  if (tw_gravity(particles, force, NULL)) return 6;
  save("gravity.bin", force, sizeof force);
  static float alone[TW_ATTENTION_RESULT_COUNT];
  if (tw_attention(qkv[0], qkv[1], qkv[2], alone, &context) || memcmp(alone, mixed, sizeof mixed)) return 7;

  char line[4096];
  FILE *maps = fopen("/proc/self/maps", "r");
  while (maps && fgets(line, sizeof line, maps))
    if (strstr(line, "libpython") || strstr(line, "llvmlite") || strstr(line, "numpy")) return 8;
}
"""


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_c_gets_pythons_results_and_a_message_for_each_mistake(exports, tmp_path, compiler):
    folder, results = exports
    if compiler == "cc":
        program = build_c(
            C_CALLER.replace("INCLUDES", '#include "bindings.h"'), stubgen("c", tmp_path, folder), "-pedantic"
        )
    else:
        headers = '#include "attention.h"\n#include "gravity.h"'
        program = build_c(C_CALLER.replace("INCLUDES", headers), folder, compiler=compiler)
    assert run(program, cwd=folder, env={}).splitlines() == [
        *EXPECTED_LINES,
        "2 attention: the list of tensors is a null pointer.",
        "7 attention: `result` must be float32[2, 192, 16], with memory of its own, but it overlaps tensor 2.",
        "0 ",
    ]
    assert_wrote_pythons_results(folder, results)


RUST_CALLER = r"""
use bindings::{attention, gravity, Device, Dtype, Error, GravityParticles, Status, Tensor};
use std::{fs, ptr};

fn show(error: Error) {
    println!("{} {error}", error.status.0);
}

#[forbid(unsafe_code)]
fn compute(qkv: &[f32]) -> Result<(), Box<dyn std::error::Error>> {
    let [q, k, v] = [0, 1, 2].map(|n| &qkv[n * attention::Q_COUNT..][..attention::Q_COUNT]);
    let mut mixed = vec![0.0; attention::RESULT_COUNT];
    attention(q, k, v, &mut mixed)?;
    fs::write("attention.bin", mixed.iter().flat_map(|x| x.to_ne_bytes()).collect::<Vec<_>>())?;

    let particles: Vec<_> = (0..gravity::PARTICLES_COUNT as i32)
        .map(|id| (id, [7, 11, 13].map(|m| (id % m) as f64 / 4.0), (1 + id % 3) as f64))
        .map(|(id, position, mass)| GravityParticles { id, position, mass })
        .collect();
    let mut force = vec![0.0; gravity::RESULT_COUNT];
    gravity::with_threads(1, &particles, &mut force)?;
    fs::write("gravity.bin", force.iter().flat_map(|x| x.to_ne_bytes()).collect::<Vec<_>>())?;

    let short = gravity(&particles[1..], &mut force).unwrap_err();
    assert_eq!(short.status, Status::SHAPE);
    show(short);
    Ok(())
}

fn main() {
    let bytes = fs::read("qkv.bin").unwrap();
    let qkv: Vec<f32> = bytes.chunks(4).map(|each| f32::from_ne_bytes(each.try_into().unwrap())).collect();
    let (shape, negative, spread) = ([2, 192, 16], [2, -191, 16], [6144, 32, 2]);
    let mut mixed = vec![0f32; attention::RESULT_COUNT];
    let (device, dtype) = (Device { device_type: 1, device_id: 0 }, Dtype { code: 2, bits: 32, lanes: 1 });
    let q = Tensor { data: qkv.as_ptr() as *mut _, device, ndim: 3, dtype, shape: shape.as_ptr(), ..Tensor::default() };
    let out = Tensor { data: mixed.as_mut_ptr().cast(), ..q };
    for k in [
        Tensor { shape: negative.as_ptr(), ..q },
        Tensor { ndim: 2, ..q },
        Tensor { dtype: Dtype { bits: 64, ..dtype }, ..q },
        Tensor { strides: spread.as_ptr(), ..q },
        Tensor { device: Device { device_type: 2, ..device }, ..q },
        Tensor { data: ptr::null_mut(), ..q },
        Tensor { shape: ptr::null(), ..q },
    ] {
        show(unsafe { attention::raw(&[&q, &k, &q, &out], 0) }.unwrap_err());
    }
    show(unsafe { attention::raw(&[&q, ptr::null(), &q, &out], 0) }.unwrap_err());
    show(unsafe { attention::raw(&[&q, &q, &out], 0) }.unwrap_err());
    compute(&qkv).unwrap();
}
"""


def test_rust_gets_pythons_results_in_safe_code_and_a_message_for_each_mistake(exports, tmp_path):
    folder, results = exports
    assert run_rust(RUST_CALLER, stubgen("rust", tmp_path / "crate", folder), cwd=folder).splitlines() == [
        *EXPECTED_LINES,
        "5 gravity: `particles` must be record[700], in a slice of 700 elements, but the slice has 699.",
    ]
    assert_wrote_pythons_results(folder, results)


def test_python_bindings_get_the_results_and_a_message_for_each_mistake(exports, tmp_path):
    folder, results = exports
    bindings = import_bindings(stubgen("python", tmp_path, folder))
    np.testing.assert_array_equal(bindings.attention(*QKV), results["attention"], strict=True)
    np.testing.assert_array_equal(bindings.gravity(make_particles()), results["gravity"], strict=True)
    assert bindings.GravityParticles._dtype_ == PARTICLE

    q, _, v = QKV
    good = [*map(bindings.tensor_of, (*QKV, np.empty_like(q)))]
    wrong = [bindings.tensor_of(k) for k in (q, q[0], q.astype(float), q.repeat(2, 2)[..., ::2], q, q, q)]
    wrong[0].shape[1], wrong[4].device.device_type, wrong[5].data, wrong[6].shape = -191, 2, None, None
    lines = []
    for tensors in [*([good[0], k, *good[2:]] for k in (*wrong, None)), good[:3]]:
        with pytest.raises(bindings.Error) as caught:
            bindings.attention.raw(*tensors)
        lines.append(f"{caught.value.status:d} {caught.value}")
    assert lines == EXPECTED_LINES

    class OnAGpu:
        def __dlpack_device__(self):
            return 2, 0

    for k, status in ((None, Status.NULL), (q[:1], Status.SHAPE), ("text", Status.DTYPE), (OnAGpu(), Status.DEVICE)):
        with pytest.raises(bindings.Error) as caught:
            bindings.attention(q, k, v)
        assert caught.value.status == status
    with pytest.raises(bindings.Error, match="must have the dtype"):
        bindings.gravity(np.zeros(COUNT, "5f8").view([("other", "5f8")])[:, 0])


def test_python_bindings_need_neither_tilewise_nor_tvm_ffi(exports, tmp_path):
    script = """import sys; sys.modules.update(tilewise=None, llvmlite=None, tvm_ffi=None)
import numpy as np, bindings
print(bindings.gravity(np.zeros(700, bindings.GravityParticles._dtype_)).shape)"""
    assert run(sys.executable, "-c", script, cwd=stubgen("python", tmp_path, exports[0])) == "(700, 3)\n"


def test_tvm_ffi_calls_the_same_library_on_numpy_arrays_and_torch_tensors(exports):
    import torch
    import tvm_ffi

    folder, results = exports
    function = tvm_ffi.load_module(str(next(folder.glob("libattention.*"))))["attention"]
    for convert in (np.asarray, torch.from_numpy, tvm_ffi.from_dlpack):
        out = np.zeros_like(QKV[0])
        assert function(*map(convert, (*QKV, out))) is None
        np.testing.assert_array_equal(out, results["attention"])

    force = np.zeros((COUNT, 3))
    records = make_particles().view(np.uint8).reshape(COUNT, PARTICLE.itemsize)
    tvm_ffi.load_module(str(next(folder.glob("libgravity.*"))))["gravity"](records, force)
    np.testing.assert_array_equal(force, results["gravity"])

    q, _, v = QKV
    for k, error, cause in [
        (q[:1], ValueError, "the extent 1 on axis 0"),
        (torch.zeros(q.shape, dtype=torch.bfloat16), TypeError, "its dtype is bfloat16"),
        (np.asfortranarray(q), ValueError, "that stride is 384"),
        (None, ValueError, "a null pointer"),
        (1.5, TypeError, "must be a tensor"),
    ]:
        with pytest.raises(error, match=f"attention: `k` .*{cause}"):
            function(q, k, v, out)
    with pytest.raises(TypeError, match="takes 4 tensors"):
        function(q, q, v)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it emulates Linux on x86-64")
def test_a_library_refuses_a_processor_that_lacks_its_instructions(tmp_path):
    executable = tw.jit(lambda x: np.exp(np.floor(x)).sum()).compile(tw.spec(100))
    source, levels = "#include <stdio.h>\n", {"old": "x86-64", "middle": "haswell", "new": "avx512"}
    for name, cpu in levels.items():
        executable.export(tmp_path, cpu=cpu, name=name)
        source += f'#include "{name}.h"\n'
    calls = "".join(f'*y = 0; tw_{name}(x, y, &c); printf("%d %g %s\\n", c.status, *y, c.message);' for name in levels)
    program = build_c(
        f"{source}int main(void) {{ double x[100] = {{0}}, y[1]; tw_context c = {{0}}; {calls} }}", tmp_path
    )

    def refusal(name, level, feature):
        advice = 'Export it again with a lower level, such as cpu="x86-64".'
        return f"8 0 {name}: it needs an x86-64-{level} processor, and this one lacks {feature}. {advice}"

    def on(cpu):
        return run(tool("qemu-x86_64"), "-cpu", cpu, program).splitlines()

    assert on("Nehalem") == ["0 100 ", refusal("middle", "v3", "FMA"), refusal("new", "v4", "FMA")]
    assert on("Haswell") == ["0 100 ", "0 100 ", refusal("new", "v4", "AVX512F")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on the address space")
def test_without_memory_a_call_fails_with_a_status_and_without_threads_it_runs_alone(exports, tmp_path):
    def reverse(x):
        x[:] = x[::-1]

    tw.jit(reverse, memory="100MB").compile(tw.spec(4_000_000)).export(tmp_path)
    source = r"""#define _DEFAULT_SOURCE
    #include <stdio.h>
    #include <sys/resource.h>
    #include <unistd.h>
    #include "bindings.h"
    static double x[TW_REVERSE_X_COUNT], force[TW_GRAVITY_RESULT_COUNT];
    static tw_gravity_particles particles[TW_GRAVITY_PARTICLES_COUNT] = {{0, {1, 0, 0}, 1}};
    int main(void) {
      unsigned long pages = 0;
      if (fscanf(fopen("/proc/self/statm", "r"), "%lu", &pages) != 1) return 2;
      rlim_t most = pages * getpagesize() + 1500000;
      struct rlimit limit = {most, most};
      tw_context context = {2, 0, ""};
      if (setrlimit(RLIMIT_AS, &limit)) return 3;
      int status = tw_reverse(x, &context);
      printf("%d %s\n", status, context.message);
      status = tw_gravity(particles, force, &context);
      printf("%d %.3f\n", status, force[TW_GRAVITY_RESULT_COUNT - 3]);
    }"""
    refusal, alone = run(build_c(source, stubgen("c", tmp_path / "c", tmp_path, exports[0]))).splitlines()
    assert refusal.startswith("9 reverse: cannot allocate ")
    assert alone == "0 0.985"


ODD_FIELDS = [
    "class",
    "fn",
    "self",
    'say "*/\\',
    "größe",
    "質量",
    "a b",
    "a_b",
    "I",
    "_fields_",
    "None",
    "1st",
    "int32_t",
]
ODD_FUNCTIONS = ["int", "größe", 'x"); */ \n\\', "m", "tensor"]


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    """Exports in which every name is awkward, and a record is packed, nested and has a field that no language has."""
    tool("cc")
    folder = tmp_path_factory.mktemp("odd ' \" größe")
    inner = np.dtype([("flag", "?"), ("z", "c8"), ("label", "S3")])
    plain = np.dtype([(name, "f8") for name in ODD_FIELDS] + [("struct", inner, (2, 2))])
    half = np.dtype([("type", "f8"), ("half", "f2"), ("match", "?"), ("np", "i2", 2)])

    def body(self, int, Δt, *, context):  # noqa: N803
        return {'"': self["größe"] + int["type"] * Δt, "*/": context["é\n"] + context["context"]}

    scalar = tw.spec(())
    executable = tw.jit(body).compile(
        tw.spec(1, plain), tw.spec(1, half), scalar, context={"é\n": scalar, "context": scalar}
    )
    for name in ODD_FUNCTIONS:
        executable.export(folder, name=name)
    return folder, plain, half


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_awkward_names_give_valid_c(odd_names, tmp_path, compiler):
    source = """#include <complex.h>
    #include <math.h>
    #include <stdio.h>
    #include "bindings.h"
    int main(void) {
      static tw_int_self a; static tw_grosse_int b; double dt = 3, one = 1, first, second;
      a.grosse = 5, a.class_ = a.I_ = a.a_b = a.a_b_2 = 9, a.struct_[1][1].z.im = 1;
      TYPE_set_type(&b, 2);
      int status = tw_m(&a, &b, &dt, &one, &dt, &first, &second, NULL);
      printf("%d %g %g %g", status, first, second, TYPE_get_type(&b));
    }""".replace("TYPE", "tw_grosse_int")
    assert run(build_c(source, stubgen("c", tmp_path, odd_names[0]), compiler=compiler)) == "0 11 4 2"


def test_awkward_names_give_valid_rust(odd_names, tmp_path):
    source = """use bindings::*;
    fn main() {
        let a = IntSelf { grosse: 5.0, fn_: 9.0, self_: 9.0, ..Default::default() };
        let (mut b, mut first, mut second) = (IntInt::default(), [0.0], [0.0]);
        b.set_type(2.0);
        b.set_match(true);
        int(&[a], &[b], &[3.0], &[1.0], &[3.0], &mut first, &mut second).unwrap();
        println!("{first:?} {second:?} {} {} {:?}", b.type_(), b.match_(), b.half());
        print!("{}", x(&[], &[b], &[3.0], &[1.0], &[3.0], &mut first, &mut second).unwrap_err());
    }"""
    printed = run_rust(source, stubgen("rust", tmp_path / "crate", odd_names[0]))
    assert printed.startswith(f"[11.0] [4.0] 2 true [0, 0]\n{ODD_FUNCTIONS[2]}: `self` must be")


def test_awkward_names_give_valid_python_and_keep_their_spelling_in_tvm_ffi_and_load(odd_names, tmp_path):
    import tvm_ffi

    folder, plain, half = odd_names
    bindings = import_bindings(stubgen("python", tmp_path, folder))
    a, b = np.zeros(1, plain), np.zeros(1, half)
    bindings.GrosseSelf.from_buffer(a).grosse, handle = 5, bindings.GrosseInt.from_buffer(b)
    handle.type, handle.np = 2, (7, 8)
    assert (a["größe"], b["type"], handle.np[1], b["np"].tolist()) == (5, 2, 8, [[7, 8]])
    for function in (bindings.int_, bindings.grosse, bindings.x, bindings.m_, bindings.tensor):
        assert function(a, b, 3.0, 1.0, 3.0) == (11, 4)

    numbers = [np.array(3.0), np.array(1.0), np.array(3.0)]
    for name in ODD_FUNCTIONS:
        context = {"context": numbers[2], "é\n": numbers[1]}
        assert tw.load(folder, name)(self=a, int=b, Δt=numbers[0], context=context) == {'"': 11, "*/": 4}
    results = np.zeros(1), np.zeros(())
    function = tvm_ffi.load_module(str(next(folder.glob("libgrosse.*"))))["größe"]
    function(a.view("u1")[None], b.view("u1")[None], *numbers, *results)
    assert results == (11, 4)


def test_the_report_covers_the_records_of_exports(odd_names, tmp_path):
    holey = np.dtype({"names": ["a", "b"], "formats": ["f8", "f8"], "offsets": [0, 16]})
    tw.jit(lambda p: p["a"] + p["b"]).compile(tw.spec(3, holey)).export(tmp_path, name="gap")
    stubgen("c", tmp_path / "c", tmp_path, odd_names[0], "--coverage-out", tmp_path / "report.json")
    entries = json.loads((tmp_path / "report.json").read_text())
    assert (entries["gap.p"]["reason"], entries["gap.p"]["uncovered"]) == ("uncovered-bytes", [[8, 16]])
    assert (entries["grosse.self"]["reason"], entries["grosse.int"]["reason"]) == (None, "unrenderable-field")
