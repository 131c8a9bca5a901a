"""Put the three files of an export in their directory."""

from pathlib import Path

from tilewise.errors import ExportError
from tilewise.export import files, manifest
from tilewise.export.bindings import c, model
from tilewise.export.manifest import Manifest


def publish(made: Manifest, library: Path, directory: Path) -> Path:
    """Returns the library's new path. The manifest comes last, so an export that was cut short is seen as damaged."""
    if (other := manifest.name_in(directory / made.file)) not in (None, made.interface.name):
        raise ExportError(f"the export {other!r} in {directory} has the same file names. Choose another with name=.")
    header = c.header(model.of([made]), made.identifier)
    files.write(directory, {library.name: library, f"{made.identifier}.h": header, made.file: manifest.dumps(made)})
    return directory / library.name
