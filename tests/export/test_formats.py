"""What docs/export.md promises to users who keep their exports, and its examples in other languages.

The export of version 1 here is written out from that page, without the exporter. It must never be edited to suit a
change in tilewise.
"""

import hashlib
import json
import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from native_tools import build_c, run, run_rust, stubgen, tool

LIBRARY_1 = r"""
#include <stdint.h>
#include <string.h>
typedef struct { char *data; int32_t device[2], ndim; uint8_t dtype[4]; int64_t *shape, *strides, offset; } tensor;
typedef struct { int32_t threads, status; char message[504]; } context;
const char tilewise_weigh_build[] = "first";

int32_t tilewise_weigh_cancellable(tensor **t, int32_t count, context *c, int64_t *control) {
  int expected = count == 2 && !control[0] && t[0]->device[0] == 1 && t[0]->ndim == 2 && t[0]->shape[1] == 16 &&
                 t[0]->dtype[0] == 1 && t[0]->dtype[1] == 8 && t[1]->ndim == 0 && t[1]->dtype[0] == 2;
  double *first = (double *)(t[0]->data + t[0]->offset), sum = first[0] + first[2];
  memcpy(t[1]->data + t[1]->offset, &sum, 8);
  strcpy(c->message, sum < 0 ? "weigh: negative" : "");
  return c->status = !expected ? 1 : sum < 0 ? 10 : 0;
}
"""

MANIFEST_1 = """{
  "format": "tilewise-export", "version": 1, "name": "weigh", "identifier": "weigh",
  "library": {"build": "first", "cpu": "x86-64", "control_bytes": 8},
  "tensors": [
    {"name": "parts[0]", "access": "read", "shape": [2], "strides_bytes": [16], "dtype": {"itemsize": 16,
     "aligned": true, "fields": [{"name": "mass", "offset": 0, "dtype": "float64", "shape": []},
                                 {"name": "id", "offset": 8, "dtype": "int16", "shape": [2]}]}},
    {"name": "result['total']", "access": "write", "dtype": "float64", "shape": [], "strides_bytes": []}
  ],
  "parameters": [
    {"name": "parts", "kind": "positional_or_keyword", "optional": false,
     "value": {"container": "list", "class": "list", "items": [[{"type": "int", "text": "0"}, {"tensor": 0}]]}},
    {"name": "scale", "kind": "keyword_only", "optional": true, "value": {"type": "float", "text": "1.0"}},
    {"name": "others", "kind": "var_keyword", "optional": false, "value": null}
  ],
  "result": {"container": "dict", "class": "dict", "items": [
    [{"type": "str", "text": "total"}, {"tensor": 1, "scalar": true}],
    [{"type": "str", "text": "exact"}, {"type": "bool", "text": "False"}]]},
  "plan": {"memory_bytes": 1000, "threads": 1, "peak_bytes": 64, "numpy_bytes": 0, "result_bytes": 8, "flops": 1,
           "recompute": 1.0, "seconds": 0.0, "text": "<plan>"}
}"""


def test_an_export_of_version_1_loads(tmp_path):
    library = tmp_path / f"libweigh.{'dylib' if sys.platform == 'darwin' else 'so'}"
    run(tool("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", library, input=LIBRARY_1)
    data = json.loads(MANIFEST_1)
    data["library"] |= {"file": library.name, "sha256": hashlib.sha256(library.read_bytes()).hexdigest()}
    data["library"] |= {"system": platform.system(), "machine": platform.machine()}
    data["checksum"] = hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    (tmp_path / "weigh.manifest.json").write_text(json.dumps(data))

    weigh, parts = tw.load(tmp_path), np.zeros(2, np.dtype([("mass", "f8"), ("id", "i2", 2)], align=True))
    parts["mass"] = 3, 4
    assert weigh([parts], scale=1.0) == {"total": 7, "exact": False}
    assert (weigh.explain().peak_bytes, weigh.explain()._repr_html_()) == (64, "<pre>&lt;plan&gt;</pre>")
    parts["mass"] = -1
    with pytest.raises(IndexError, match="weigh: negative"):
        weigh([parts], scale=1.0)


def test_the_manuals_examples_in_c_and_rust_run(tmp_path):
    tool("cc")
    blocks = dict(
        re.findall(
            r"```(c|rust)\n(.*?)```", Path(__file__).parents[2].joinpath("docs/export.md").read_text("utf-8"), re.DOTALL
        )
    )

    def gravity(particles):
        return (particles["position"] * particles["mass"][:, None])[::-1] / 4

    particle = np.dtype([("position", "f8", 3), ("mass", "f8"), ("id", "i4")], align=True)
    tw.jit(gravity).compile(tw.spec(2, particle)).export(tmp_path)
    assert run(build_c(blocks["c"], tmp_path)) == "0.250\n"
    assert run_rust(blocks["rust"], stubgen("rust", tmp_path / "crate", tmp_path)) == "0.250\n"
