"""Put the three files of an export in their directory."""

from pathlib import Path

from tilewise.export import files, manifest
from tilewise.export.bindings import c, model
from tilewise.export.manifest import Manifest


def publish(made: Manifest, library: Path, directory: Path) -> Path:
    """Returns the library's new path. The manifest comes last, so an export that was cut short is seen as damaged."""
    header = c.header(model.of([made]), made.identifier)
    files.write(directory, {library.name: library, f"{made.identifier}.h": header, made.file: manifest.dumps(made)})
    return directory / library.name
