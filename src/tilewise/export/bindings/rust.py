"""Write bindings as a Rust crate that has no dependencies, and in which calling a function is safe."""

from collections.abc import Iterator

from tilewise.export import abi, files
from tilewise.export.bindings.model import Function, Mirror, Model
from tilewise.export.bindings.types import Content, Named, Pointer, Repeated, Scalar
from tilewise.export.names import Scope, camel_case, comment, identifier

_KEYWORDS = """
    abstract as async await become box break const continue crate do dyn else enum extern false final fn for gen if impl
    in let loop macro match mod move mut override priv pub ref return self Self static struct super trait true try type
    typeof unsafe unsized use virtual where while yield
"""
_PRIMITIVES = "bool char str f32 f64 i8 i16 i32 i64 isize u8 u16 u32 u64 usize"
_PRELUDE_NAMES = "Clone Copy Debug Default Err Error None Ok Option PartialEq Result Some Status String Vec"

_CARGO = f"""\
# {files.MARK}
[package]
name = "bindings"
version = "0.1.0"
edition = "2021"
rust-version = "1.77"
publish = false
"""

_BUILD = """\
// MARK
use std::{env, fs, path::PathBuf};

const LIBRARIES: &[(&str, &str)] = &[LIST];

fn main() {
    // `cargo run` and `cargo test` look for shared libraries only under the target directory.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-link-search=native={}", out.display());
    for (name, file) in LIBRARIES {
        let _ = fs::remove_file(out.join(file)); // A running program may have the old one mapped.
        fs::copy(file, out.join(file)).unwrap_or_else(|error| panic!("cannot copy {file}: {error}"));
        println!("cargo:rerun-if-changed={file}");
        println!("cargo:rustc-link-lib=dylib={name}");
    }
}
"""

_PRELUDE = """\
//! Bindings to functions that tilewise exported, and mirrors of native types.
#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub status: Status,
    pub message: String,
}

impl ::std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl ::std::error::Error for Error {}

#[allow(dead_code)]
mod support {
    use crate::{Context, Device, Dtype, Error, Status, Tensor};

    pub type Entry = unsafe extern "C" fn(*const *const Tensor, i32, *mut Context) -> i32;

    pub unsafe fn call(entry: Entry, tensors: &[*const Tensor], threads: u32) -> Result<(), Error> {
        let mut context = Context { threads: threads.min(i32::MAX as u32) as i32, ..Context::default() };
        match entry(tensors.as_ptr(), tensors.len().min(i32::MAX as usize) as i32, &mut context) {
            0 => Ok(()),
            status => {
                let text = context.message.split(|&byte| byte == 0).next().unwrap_or_default();
                Err(Error { status: Status(status), message: String::from_utf8_lossy(text).into_owned() })
            }
        }
    }

    pub fn check_length(subject: &str, length: usize, wanted: usize) -> Result<(), Error> {
        if length == wanted {
            return Ok(());
        }
        let message = format!("{subject}, in a slice of {wanted} elements, but the slice has {length}.");
        Err(Error { status: Status::SHAPE, message })
    }

    /// `axes` has the shape and then the strides.
    pub fn tensor<T>(data: *const T, byte_offset: u64, code: u8, bits: u8, axes: &'static [i64]) -> Tensor {
        let (shape, strides) = axes.split_at(axes.len() / 2);
        Tensor {
            data: data as *mut _,
            device: Device { device_type: 1, device_id: 0 },
            ndim: shape.len() as i32,
            dtype: Dtype { code, bits, lanes: 1 },
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset,
        }
    }
}

/// What a library returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub i32);"""


def bindings(model: Model) -> dict[str, str]:
    writer = _Writer(model)
    statuses = [f"    pub const {status.name}: Status = Status({status:d});" for status in abi.Status]
    blocks = [f"// {files.MARK}\n{_PRELUDE}", "\n".join(["impl Status {", *statuses, "}"])]
    blocks += ["\n".join(writer.struct(m) if m.is_struct else writer.handle(m)) for m in model.mirrors.values()]
    blocks += [
        f"pub type {writer.scope.take(camel_case(alias))} = {writer.types[key]};"
        for alias, key in model.aliases.items()
    ]
    blocks += ["\n".join(writer.function(function)) for function in model.functions]
    libraries = ", ".join(f'("{each.identifier}", "{each.library["file"]}")' for each, _ in model.functions)
    build = _BUILD.replace("MARK", files.MARK).replace("LIST", libraries)
    return {"Cargo.toml": _CARGO, "build.rs": build, "src/lib.rs": "\n\n".join(blocks) + "\n"}


class _Writer:
    def __init__(self, model: Model) -> None:
        self.scope = _scope(f"{_PRIMITIVES} {_PRELUDE_NAMES} support std core")
        self.types = {key: self.scope.take(camel_case(mirror.title)) for key, mirror in model.mirrors.items()}

    def spell(self, content: Content, path: str = "") -> str:
        match content:
            case Scalar(name):
                return {"bool": "bool", "char": "u8"}.get(name) or f"{name[0]}{8 * content.size}"
            case Pointer(target):
                return "*mut ::std::ffi::c_void" if target is None else f"*const {self.spell(target)}"
            case Named(key):
                return path + self.types[key]
            case Repeated(item, count):
                return f"[{self.spell(item, path)}; {count}]"

    def struct(self, mirror: Mirror) -> Iterator[str]:
        name, scope = self.types[mirror.type.key], _scope()
        fields = [(scope.take(identifier(slot.name)), slot) for slot in mirror.slots]
        yield f"/// {_documentation(mirror.summary)}"
        yield f"#[repr(C{', packed' * mirror.packed})]"
        body = [f"    pub {field}: {self.spell(slot.content)}," for field, slot in fields]
        yield from self.definition(mirror, name, body)
        yield f"const _: () = {{\n    assert!(::std::mem::size_of::<{name}>() == {mirror.type.total_size});"
        yield from (f"    assert!(::std::mem::offset_of!({name}, {field}) == {slot.offset});" for field, slot in fields)
        yield "};"

    def definition(self, mirror: Mirror, name: str, body: list[str]) -> Iterator[str]:
        """An object counts its references, so it can be neither copied nor made up."""
        if not mirror.type.is_object:
            yield "#[derive(Clone, Copy, Debug, PartialEq)]"
        yield from (f"pub struct {name} {{", *body, "}")
        if not mirror.type.is_object:
            yield f"impl Default for {name} {{\n    fn default() -> Self {{\n        // Zero is valid for every field."
            yield "        unsafe { ::std::mem::zeroed() }\n    }\n}"

    def handle(self, mirror: Mirror) -> Iterator[str]:
        name, scope = self.types[mirror.type.key], _scope("from_raw as_raw default clone")
        yield f"/// {_documentation(mirror.summary)}"
        yield "#[repr(transparent)]"
        if mirror.type.is_object:
            yield from self.definition(mirror, name, ["    object: *mut ::std::ffi::c_void,"])
            yield f"impl {name} {{"
            yield "    /// # Safety\n    /// The object must be of this type, and outlive the handle."
            yield "    pub unsafe fn from_raw(object: *mut ::std::ffi::c_void) -> Self {"
            yield "        Self { object }\n    }"
            yield "    pub fn as_raw(&self) -> *mut ::std::ffi::c_void {\n        self.object\n    }"
            source = destination = "self.object.cast::<u8>()"
        else:
            yield from self.definition(mirror, name, [f"    bytes: [u8; {mirror.type.total_size}],"])
            yield f"impl {name} {{"
            source, destination = "self.bytes.as_ptr()", "self.bytes.as_mut_ptr()"
        for slot in mirror.slots:
            # Fields of an opaque type may overlap, and safe code must not be able to make a bool that is neither value.
            is_bool = slot.content == Scalar("bool")
            held = self.spell(_without_bools(slot.content))
            field, shown = identifier(slot.name), "bool" if is_bool else held
            unsafe = isinstance(_innermost(slot.content), Named) and mirror.verdict.reason == "field-overlap"
            if unsafe:
                yield "    /// # Safety\n    /// It overlaps other fields, whose bytes must be valid for it."
            read = f"{source}.add({slot.offset}).cast::<{held}>().read_unaligned(){' != 0' * is_bool}"
            yield f"    pub {'unsafe ' * unsafe}fn {scope.take(field)}(&self) -> {shown} {{"
            yield f"        unsafe {{ {read} }}\n    }}"
            if slot.writable:
                write = f"{destination}.add({slot.offset}).cast::<{shown}>().write_unaligned(value)"
                yield f"    pub fn {scope.take(f'set_{field}')}(&mut self, value: {shown}) {{"
                yield f"        unsafe {{ {write} }}\n    }}"
        yield "}"

    def function(self, function: Function) -> Iterator[str]:
        manifest, parameters = function
        name, entry = self.scope.take(manifest.identifier), abi.symbol(manifest.identifier, "call")
        scope = _scope()
        threads, tensors = scope.take("threads"), scope.take("tensors")
        names = [scope.take(identifier(each.tensor.name).lower()) for each in parameters]
        slices = [
            f"{local}: &{'mut ' * (each.tensor.access != 'read')}[{self.spell(each.element, 'crate::')}]"
            for local, each in zip(names, parameters, strict=True)
        ]
        result = "Result<(), crate::Error>"

        yield f"/// {_documentation(manifest.interface.name)}:"
        yield from (f"/// - {comment(each.summary)}" for each in parameters)
        yield f"pub fn {name}({', '.join(slices)}) -> {result} {{"
        yield f"    {name}::with_threads({', '.join(['0', *names])})\n}}\n"
        yield f"/// The lengths of the slices of [`{name}()`], and other ways to call it.\npub mod {name} {{"
        for local, each in zip(names, parameters, strict=True):
            yield f"    pub const {local.upper()}_COUNT: usize = {each.length};"
        yield f'\n    extern "C" {{\n        #[link_name = "{entry}"]'
        yield "        fn entry(tensors: *const *const crate::Tensor, count: i32, context: *mut crate::Context) -> i32;"
        yield "    }\n\n    /// Use at most this many threads. 0 sets no limit."
        yield f"    pub fn with_threads({', '.join([f'{threads}: u32', *slices])}) -> {result} {{"
        for local, each in zip(names, parameters, strict=True):
            subject = _literal(f"{manifest.interface.name}: `{each.tensor.name}` must be {each.tensor}")
            yield f"        crate::support::check_length({subject}, {local}.len(), {local.upper()}_COUNT)?;"
        yield f"        let {tensors}: [crate::Tensor; {len(parameters)}] = ["
        for local, (tensor, _) in zip(names, parameters, strict=True):
            code, bits, shape, strides = tensor.form
            pointer = f"{local}.as_ptr()" if tensor.access == "read" else f"{local}.as_mut_ptr()"
            described = f"{pointer}, {-tensor.span[0]}, {code}, {bits}, &{[*shape, *strides]}"
            yield f"            crate::support::tensor({described}),"
        yield "        ];\n        // The slices are as long as the tensors say, and the library checks all else."
        yield f"        unsafe {{ self::raw(&{tensors}.each_ref().map(|each| each as *const _), {threads}) }}\n    }}\n"
        yield "    /// Take DLPack tensors, which the library checks.\n    ///\n    /// # Safety"
        yield "    /// Each pointer must be null or valid, and each tensor must describe memory that the call may use."
        yield f"    pub unsafe fn raw(tensors: &[*const crate::Tensor], threads: u32) -> {result} {{"
        yield "        crate::support::call(entry, tensors, threads)\n    }\n}"


def _scope(reserved: str = "") -> Scope:
    return Scope(f"{_KEYWORDS} {reserved}".split())


def _innermost(content: Content) -> Content:
    return _innermost(content.item) if isinstance(content, Repeated) else content


def _without_bools(content: Content) -> Content:
    if isinstance(content, Repeated):
        return Repeated(_without_bools(content.item), content.count)
    return Scalar("uint8") if content == Scalar("bool") else content


def _documentation(text: str) -> str:
    """As code, so that Markdown finds no links or tests in it."""
    return f"`{comment(text).replace('`', chr(39))}`"


def _literal(text: str) -> str:
    valid = text.encode(errors="backslashreplace").decode()
    return '"' + "".join(c if " " <= c <= "~" and c not in '"\\' else f"\\u{{{ord(c):x}}}" for c in valid) + '"'
