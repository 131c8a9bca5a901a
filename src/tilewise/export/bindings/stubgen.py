"""`tilewise stubgen`: write the bindings to some exports, and the report on which types are proven."""

import json
from collections.abc import Sequence
from pathlib import Path

from tilewise import layout
from tilewise.errors import ExportError
from tilewise.export import files, manifest
from tilewise.export.bindings import c, model, python, rust, tvm_registry

_WRITERS = {"c": c.bindings, "python": python.bindings, "rust": rust.bindings}


def stubgen(
    directories: Sequence[Path], language: str | None, out: Path | None, registry: str, coverage_out: Path | None
) -> list[Path]:
    """Returns what it wrote. The libraries are copied beside the bindings, which then need nothing else."""
    unique = dict.fromkeys(path.resolve() for directory in directories for path in manifest.find(directory))
    exports = [*map(manifest.read, unique)]
    foreign = tvm_registry.registered_types() if registry == "tvm-ffi" else []
    bound = model.of([export.manifest for export in exports], foreign)

    written = []
    if language is not None and out is not None:
        libraries = {each.library.name: each.library for each in exports if each.directory != out.resolve()}
        contents: dict[str, str | Path] = {**libraries, **_WRITERS[language](bound)}
        files.write(out, contents)
        written += [out / name for name in contents]
    if coverage_out is not None:
        listed = [mirror for mirror in bound.mirrors.values() if registry == "tilewise" or not model.is_runtime(mirror)]
        report = json.dumps(layout.report({mirror.type.key: mirror.verdict for mirror in listed}), indent=2)
        try:
            coverage_out.parent.mkdir(parents=True, exist_ok=True)
            coverage_out.write_text(report + "\n", encoding="ascii")
        except OSError as error:
            raise ExportError(f"cannot write {coverage_out}: {error.strerror}.") from error
        written.append(coverage_out)
    return written
