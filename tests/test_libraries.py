"""Other people's code, as installed, compiles and gives its own answers. The benchmark has it at full size."""

import numpy as np
import pytest

import tilewise as tw
from benchmarks.libraries import CALLS
from examples import gpt2
from tilewise.trace import trees


@pytest.mark.parametrize("name", CALLS)
def test_a_library_gives_its_own_answer(name):
    fn, arguments, modules, branches = CALLS[name](0.12 if "update_amps" in name or "pyscf" in name else 0.05)
    jitted = tw.jit(fn, memory="1MB", modules=modules, min_work=0, strict=not branches)
    for ours, theirs in zip(trees.leaves(jitted(*arguments)), trees.leaves(fn(*arguments)), strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12 * np.abs(theirs).max())
    if branches:
        assert [met.reason for met in jitted.explain(*arguments).breaks] == ["bool() needs the value"]


def random_checkpoint(layers, width, vocabulary, positions):
    rng = np.random.default_rng(0)
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    shapes |= {"ln_f.weight": width, "ln_f.bias": width}
    for layer in range(layers):
        shapes[f"h.{layer}.attn.bias"] = (1, 1, positions, positions)
        for name, (rows, columns) in {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }.items():
            shapes |= {
                f"h.{layer}.{name}.weight": (rows * width, columns * width),
                f"h.{layer}.{name}.bias": columns * width,
            }
        shapes |= {f"h.{layer}.{name}.{part}": width for name in ("ln_1", "ln_2") for part in ("weight", "bias")}
    return {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_gpt2_gives_the_same_tokens_without_a_break():
    weights = gpt2.nest(random_checkpoint(layers=2, width=32, vocabulary=211, positions=300))
    prompt = np.random.default_rng(1).integers(0, 211, 280)
    jitted = tw.jit(gpt2.predict, strict=True, memory="1MB")
    assert gpt2.generate(jitted, prompt, 4, weights, 4) == gpt2.generate(gpt2.predict, prompt, 4, weights, 4)
    logits = tw.jit(gpt2.forward, strict=True)(prompt[:20], weights, 4)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, gpt2.forward(prompt[:20], weights, 4), atol=1e-4)
