"""`torch.compile(backend="tilewise")` and `tw.jit` on tensors, against eager PyTorch."""

import copy
import functools
import subprocess
import sys
import weakref

import pytest

import tilewise as tw
from tilewise import pipeline, programs
from tilewise.options import resolve

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from benchmarks.networks import ResNet18  # noqa: E402
from tilewise.interop.torch import pieces, training  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def plans(monkeypatch):
    """Each plan that is made."""
    made, make_plan = [], programs.make_plan
    monkeypatch.setattr(programs, "make_plan", lambda *arguments: made.append(make_plan(*arguments)) or made[-1])
    return made


def compiled(function, **options):
    return torch.compile(function, backend="tilewise", options={"strict": True, **options}, fullgraph=True)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_gradients(function, jitted, tensors, **tolerances):
    expected, actual = function(*tensors), jitted(*tensors)
    assert_close(actual, expected, **tolerances)
    cotangent = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, tensors, cotangent) for each in (actual, expected)), **tolerances)


def test_importing_tilewise_and_jitting_numpy_do_not_import_pytorch():
    code = "import sys, numpy, tilewise; tilewise.jit(numpy.exp)(numpy.ones(3)); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_residual_network_matches_and_sees_weights_that_change_in_place():
    model, images = ResNet18(width=2, classes=5).eval(), torch.randn(1, 3, 32, 32)
    model.layer3 = model.layer4 = model.fc = nn.Identity()
    with torch.no_grad():
        assert_close((ours := compiled(model))(images), model(images))
        model.conv1.weight.mul_(-2)
        assert_close(ours(images), model(images))


def test_batch_norm_in_training_updates_its_statistics():
    model, x = nn.BatchNorm1d(4), torch.randn(6, 4)
    compiled(twin := copy.deepcopy(model))(x).square().sum().backward()
    model(x).square().sum().backward()
    assert_close(twin.state_dict(), model.state_dict())
    assert_close(twin.weight.grad, model.weight.grad)


def test_generation_gives_eagers_tokens_with_no_new_code_for_each(monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 32, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": None}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.5)).eval()
    prompt = torch.randint(1, 50, (1, 20))

    def generate(count):
        return model.generate(prompt, attention_mask=prompt * 0 + 1, max_new_tokens=count, pad_token_id=0)

    expected = generate(12)
    model.forward = compiled(model.forward)
    generate(6)
    units, optimised = [], pipeline.machine._optimised
    monkeypatch.setattr(pipeline.machine, "_optimised", lambda *given: units.append(1) or optimised(*given))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(generate(12), expected)
    assert len(units) <= 1  # The loops over a longer axis may be unrolled further.


def test_new_shapes_need_no_new_graph_forward_or_backward():
    def function(x, w):
        return functional.layer_norm(x @ w, (12,)).mean(1) * x.shape[0]

    jitted = torch.compile(function, backend="tilewise", options={"strict": True}, dynamic=True)
    assert_same_gradients(function, jitted, leaves((3, 7, 16), (16, 12)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(function, jitted, leaves((5, 9, 16), (16, 12)))


def test_a_small_piece_of_changing_length_is_planned_only_once_that_length_recurs(plans):
    def function(x, w, past):
        return torch.cat([past, x @ w]).softmax(0).sum(0)

    jitted, x, w = torch.compile(function, backend="tilewise"), torch.randn(1, 8), torch.randn(8, 8)
    for length in (5, 6, 7, 8):
        plans.clear()
        past = torch.randn(length, 8)
        assert_close(jitted(x, w, past), function(x, w, past))
    assert not plans
    for _ in range(50):
        assert_close(jitted(x, w, past), function(x, w, past))
    assert len(plans) == 1


def test_what_is_saved_and_the_scratch_fit_the_budget_together(plans):
    def loss(x, w):
        return functional.cross_entropy(torch.tanh(x) @ w, target)

    budget, target, tensors = 1_000_000, torch.randint(2000, (500,)), leaves((500, 32), (32, 2000))
    with tw.options(memory=budget):
        result = tw.jit(loss, strict=True)(*tensors)
        options = resolve({})
    saved = training.saved_bytes(options)
    assert_close(torch.autograd.grad(result, tensors), torch.autograd.grad(loss(*tensors), tensors))
    assert saved > 0
    assert len(plans) == 2
    assert all(saved + plan.peak_bytes <= budget for plan in plans)
    assert training.saved_bytes(options) == 0


def test_forward_passes_that_wait_for_their_backward_share_the_budget():
    def function(x, w):
        return torch.sin(x @ w).sum()

    budget, tensors = 500_000, leaves((256, 256), (256, 256), dtype=torch.float64)
    tensors[0] = tensors[0][:128].detach().requires_grad_()
    jitted, options = compiled(function, memory=budget), resolve({"memory": budget})
    results = [jitted(*tensors) for _ in range(3)]
    assert 128 * 256 * 8 <= training.saved_bytes(options) < 2 * 128 * 256 * 8
    assert_close(torch.autograd.grad(sum(results), tensors), torch.autograd.grad(3 * function(*tensors), tensors))


def test_equal_layers_become_pieces_with_one_plan(monkeypatch, plans):
    def layers(x, w):
        for _ in range(12):
            x = x + torch.tanh(x @ w) * 0.25
        return x

    monkeypatch.setattr(pieces, "_LONGEST_WHOLE", 20)
    monkeypatch.setattr(pieces, "_SHORTEST_PIECE", 4)
    tensors = leaves((40, 16), (16, 16), dtype=torch.float64)
    report = tw.jit(layers).explain(*(each.detach() for each in tensors))
    assert len(report.plans) >= 10 > 4 >= len(plans)
    assert_same_gradients(layers, compiled(layers), tensors)


def with_a_break(x):
    y = torch.exp(x[:, None] - x)
    return (y * torch.lgamma(y.sum(1))).sum(0)


def test_an_operator_that_does_not_compile_is_a_break_with_its_line():
    (x,) = leaves(600, dtype=torch.float64)
    jitted = tw.jit(with_a_break, memory="1MB")
    report = jitted.explain(x)
    forward, backward = report.breaks
    assert (forward.file, forward.line) == (__file__, with_a_break.__code__.co_firstlineno + 2)
    assert "lgamma" in forward.reason
    assert "digamma" in backward.reason
    assert report.peak_bytes <= 10**6
    assert_same_gradients(with_a_break, jitted, [x])
    with pytest.raises(tw.GraphBreakError, match=r"test_torch_backend.py:\d+: aten.lgamma"):
        compiled(with_a_break)(x)


def test_a_break_that_needs_too_much_is_refused_with_a_budget_that_serves():
    def function(x):
        return torch.lgamma((x[:, None] - x).abs() + 1).sum()

    x = torch.randn(600)
    with pytest.raises(tw.MemoryBudgetError) as refusal:
        tw.jit(function, memory="1MB")(x)
    assert_close(tw.jit(function, memory=refusal.value.needed_bytes)(x), function(x))


def test_python_that_needs_a_value_goes_on_unless_strict():
    def function(x):
        return x.exp() if x.sum() > 0 else -x

    x = torch.ones(3)
    assert_close(tw.jit(function)(x), x.exp())
    assert "values" in tw.jit(function).explain(x).stopped
    with pytest.raises(tw.GraphBreakError, match=r"test_torch_backend.py:\d+: Dynamo"):
        tw.jit(function, strict=True)(x)


def test_dropout_has_its_rate_follows_the_seed_and_has_the_same_mask_in_the_backward_pass():
    (x,) = leaves((300, 400))
    dropout = compiled(lambda x: functional.dropout(x, 0.25))
    torch.manual_seed(1)
    first, second = dropout(x), dropout(x)
    kept = first != 0
    assert_close(first, x * kept / 0.75)
    assert_close(torch.autograd.grad(first.sum(), x)[0], kept / 0.75)
    pairs = [(kept, second != 0), (kept[1:], kept[:-1]), (kept[:, 1:], kept[:, :-1])]
    assert all(abs((a & b).float().mean() - 0.75**2) < 0.01 for a, b in pairs)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_computed_in_float32_and_rounded_as_pytorch_rounds(dtype):
    x = torch.cat([torch.randn(200), torch.tensor([float("nan"), float("inf"), 1e-40, -0.0, 3.4e38])]).to(dtype)
    ones = torch.ones(4096, dtype=dtype)

    def function(x, ones):
        return x * x + x, x > 0.1, ones.sum()

    assert_close(compiled(function)(x, ones), function(x, ones), rtol=0, atol=0, equal_nan=True)


def test_plans_follow_pytorchs_thread_count(plans):
    jitted, x, before = compiled(lambda x: x.sin()), torch.randn(2**20), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_close(jitted(x), x.sin())
            assert max(phase.threads for phase in plans[-1].phases) == count
    finally:
        torch.set_num_threads(before)


def test_views_writes_and_nested_functions_behave_as_in_pytorch():
    inner = tw.jit(lambda x: x * 2)

    def function(arguments):
        doubled = inner(arguments["x"])
        arguments["x"][0] += 1
        return arguments["x"].T, doubled[1:], doubled[:2]

    x, twin = torch.arange(12.0).reshape(4, 3).T, torch.arange(12.0).reshape(4, 3).T
    view, lower, upper = tw.jit(function, strict=True)({"x": x})
    assert_close((view, lower, upper, x), (*function({"x": twin}), twin))
    assert view.data_ptr() == x.data_ptr()
    assert lower[0].data_ptr() == upper[1].data_ptr()


def test_an_index_out_of_range_raises_as_in_pytorch():
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        compiled(lambda ids, table: 2 * functional.embedding(ids, table))(torch.tensor([1, 5]), torch.ones(5, 2))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="Did you mean 'memory'"):
        compiled(lambda x: x + 1, max_memory="1GB")(torch.ones(2))


PADDING, CAUSAL = torch.arange(7) >= torch.tensor([[7], [4]]), torch.ones(7, 7, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, (None, None)),
        ({"activation": "gelu", "norm_first": True}, (None, PADDING)),
        ({}, (CAUSAL, PADDING)),
    ],
)
def test_an_encoder_layer_compiles_in_inference_where_pytorch_takes_its_fused_path(settings, masks):
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings).eval(), torch.randn(2, 7, 8)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(std=0.5)
        assert_close(compiled(layer)(x, *masks), layer(x, *masks))


@pytest.mark.parametrize("keywords", [{"attn_mask": CAUSAL}, {"average_attn_weights": False}, {"need_weights": False}])
def test_multihead_attention_compiles_in_inference(keywords):
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 7, 8)
    with torch.no_grad():
        assert_close(compiled(attention)(x, x, x, **keywords), attention(x, x, x, **keywords))


def test_grad_refuses_tensors_and_says_what_to_use():
    with pytest.raises(TypeError, match=r"take NumPy arrays.*backward\(\)"):
        tw.grad(torch.sum)(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_a_range_with_fractional_limits_has_pytorchs_length(dtype):
    def counted(x):
        return torch.arange(0.5, 3, 1.5, dtype=dtype) + x.to(dtype)

    assert_close(compiled(counted)(torch.ones(1)), counted(torch.ones(1)))


def test_a_wrapper_of_a_jitted_function_is_not_taken_for_that_function():
    inner, x = tw.jit(lambda x: x + 1), torch.ones(2)
    inner(x)

    @functools.wraps(inner)
    def doubled(x):
        return 2 * inner(x)

    assert_close(tw.jit(doubled)(x), 2 * (x + 1))


def test_a_later_call_reads_weights_that_have_moved_and_keeps_no_input():
    layer = nn.Linear(8, 8).requires_grad_(False)
    model = torch.compile(layer, backend="tilewise", options={"strict": True})
    for _ in range(3):
        x = torch.randn(4, 8)
        assert_close(model(x), layer(x))
        layer.weight.data = torch.randn(8, 8)
    reference = weakref.ref(x)
    del x
    assert reference() is None
