"""Native libraries, and bindings to them. `docs/export.md` states the formats, which later releases must keep.

    plans ──pipeline──▶ images ──checks, launch, entries──▶ objects ──link──▶ library, header and manifest

`library.py` is that line as code. `abi.py` and `manifest.py` are all that a caller of the library needs to know.
"""
