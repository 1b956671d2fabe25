"""The CPU's kernels against their plain twins."""

import copy
import gc
import itertools
import platform
import shutil
import sys
import weakref
from functools import cache
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiny
from anabranch import EngineSettings
from anabranch.core import scoring
from anabranch.engine.engine import Engine
from anabranch.engine.sampler import _narrow
from anabranch.kernels import attention, check, frozen, products
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.cpu import build, native, ops, paged_attention, training_layers
from anabranch.kernels.cpu.attention import CpuAttention
from anabranch.kernels.cpu.decoder import FusedDecoder
from anabranch.kernels.cpu.paged_attention import CpuPagedAttention
from anabranch.kernels.interface import Heads, Variant
from anabranch.kernels.kv_pool import KVPool
from anabranch.kernels.plain import PlainAttention
from anabranch.model import inference
from anabranch.training import packing

# Asking `ops.available()` here would skip these tests just when a kernel is wrong or does not compile.
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="there is no C compiler")


def test_the_kernels_pass_their_checks_and_so_do_not_fall_back():
    assert ops.available()
    assert cpu_attention.available(Heads(4, 2, 8, torch.float32, torch.device("cpu")))


@cache
def library_without(flag):
    return build.kernels(flag).load()


@pytest.fixture(params=["all", "-mno-avx512bf16", "-mno-avx512f"])
def instructions(request, monkeypatch):
    """The kernels as this processor runs them, and as those with fewer instructions would."""
    if request.param != "all":
        if platform.machine() != "x86_64":
            pytest.skip("these are the variants for x86-64")
        monkeypatch.setattr(native, "library", lambda: library_without(request.param))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


FP32, BF16 = torch.float32, torch.bfloat16
SHAPES = [(1, 1, 1), (5, 7, 17), (12, 16, 32), (13, 577, 33), (300, 41, 1300), (97, 1801, 5), (25, 1730, 1250)]


def rounded(tensor, precision):
    return tensor.to(precision).float()


@pytest.mark.parametrize("precision", [FP32, BF16])
@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_products_of_any_shape_layout_and_storage(shape, precision, threads, instructions):
    rows, inner, columns = shape
    torch.manual_seed(0)
    lefts = torch.randn(rows, inner), torch.randn(inner, rows).T, torch.randn(rows, inner, 2)[..., 0]
    rights = torch.randn(inner, columns + 3)[:, :columns], torch.randn(columns, inner).T
    pairs = [*itertools.product(lefts, rights), (lefts[0].bfloat16(), rights[0].bfloat16())]
    for left, right in [*pairs, (lefts[1].bfloat16(), rights[1].bfloat16())]:
        expected = rounded(left, precision) @ rounded(right, precision)
        assert (ops.product(left, right, precision) - expected).abs().max() < 1e-3
        assert (
            ops.product(left, right, precision, torch.ones(rows, columns), add=True) - 1 - expected
        ).abs().max() < 1e-3
    expected = rounded(lefts[0], precision) @ rounded(rights[1], precision)
    assert (ops.Panels(rights[1].T, precision).multiply(lefts[0], precision) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("precision", [FP32, BF16])
@pytest.mark.parametrize("shape", SHAPES)
def test_weights_in_int8_are_rounded_multiplied_and_unpacked_as_in_pytorch(shape, precision, threads, instructions):
    rows, inner, columns = shape
    torch.manual_seed(0)
    states, weight = torch.randn(rows, inner), torch.randn(columns, inner).to(precision)
    weight[0] = 0
    values, scales = ops.quantize(weight)
    assert all(map(torch.equal, (values, scales), frozen.quantize(weight)))
    exact = values * scales[:, None]
    assert (exact - weight).abs().le(scales[:, None] / 2).all()
    assert all(map(torch.equal, (values, scales), ops.quantize(exact)))
    panels = ops.Panels(values, precision, scales)
    assert (panels.multiply(states, precision) - rounded(states, precision) @ exact.T).abs().max() < 1e-3
    assert torch.equal(panels.multiply(states[-1:], precision), panels.multiply(states, precision)[-1:])
    some = torch.randint(columns, (50,))
    assert torch.equal(panels.unpack(some, precision), exact[some].to(precision))
    assert torch.equal(ops.Panels(weight, precision).unpack(some, precision), weight[some])
    with pytest.raises(IndexError):
        panels.unpack(torch.tensor([columns]), precision)


@pytest.mark.parametrize("shape", SHAPES[1:5])
@torch.no_grad()
def test_weights_that_fit_bf16_are_packed_in_it_and_give_the_same_bits_for_any_batch(shape, instructions):
    rows, inner, columns = shape
    layer, states = nn.Linear(inner, columns, bias=False), torch.randn(rows, inner)
    wide = ops.Panels(layer.weight, FP32)
    layer.weight.copy_(rounded(layer.weight, BF16))
    narrow = ops.Panels(layer.weight, FP32)
    assert inner < 32 or narrow.words.nbytes < 0.7 * wide.words.nbytes
    assert torch.equal(narrow.multiply(states, FP32), ops.product(states, layer.weight.T, FP32))
    assert torch.equal(narrow.multiply(states[-1:], FP32), narrow.multiply(states, FP32)[-1:])


def test_rounding_to_bf16_is_pytorchs(instructions):
    halfway = 1 + torch.arange(8.0) * 2**-8
    nan_with_every_bit = torch.tensor([-1], dtype=torch.int32).view(FP32)
    values = torch.cat([halfway, -halfway, torch.tensor([0, torch.inf, 3.4e38]), nan_with_every_bit])[:, None]
    one = torch.ones(1, 1)
    for found in (ops.product(values, one, BF16), ops.product(one, values.T, BF16).T):
        torch.testing.assert_close(found, rounded(values, BF16), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("add", [False, True])
def test_a_processor_with_matrix_units_gives_large_bf16_products_to_onednn(add, monkeypatch):
    monkeypatch.setattr(products, "_processor", lambda: {"amx_bf16"})
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 0)
    left, right = torch.randn(9, 33), torch.randn(33, 7)
    found = products.product(left, right, BF16, torch.ones(9, 7), add)
    assert torch.equal(found, (left.bfloat16() @ right.bfloat16()).float() + add)


@pytest.mark.parametrize("shape", [(1, 1), (7, 17), (37, 1001)])
def test_the_norm_and_the_gate_and_their_gradients_on_odd_shapes(shape, threads, instructions):
    torch.manual_seed(0)
    gate, up = (torch.randn(shape, requires_grad=True) for _ in range(2))
    weight = torch.randn(3, shape[1], requires_grad=True)
    norms = training_layers._RmsNormFunction.apply(up, weight[0], 0.1), F.rms_norm(up, shape[1:], weight[0], 0.1)
    gated = training_layers._SwigluFunction.apply(gate, up, 1.0, weight), (F.silu(gate) * up) @ weight.T
    for outputs, inputs in ((norms, [up, weight]), (gated, [gate, up, weight])):
        results = [[each, *torch.autograd.grad(each, inputs, outputs[1].detach().cos())] for each in outputs]
        assert all((found - expected).norm() < 1e-5 * expected.norm() for found, expected in zip(*results, strict=True))


def test_the_gate_is_right_far_from_zero():
    states = torch.linspace(-200, 200, 4001)[:, None]
    found = training_layers._SwigluFunction.apply(states, states, 1.0, torch.ones(1, 1))
    torch.testing.assert_close(found, F.silu(states) * states, atol=1e-25, rtol=2e-6)


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 8), (4, 4, 24), (9, 3, 64), (8, 2, 128), (7, 1, 104)])
@pytest.mark.parametrize("features", tiny.FEATURES)
def test_attention_in_place_equals_the_dense_mask(features, shape, decoding, threads, instructions):
    heads = Heads(*shape, FP32, torch.device("cpu"), features)
    torch.testing.assert_close(*check.pool_trial(CpuPagedAttention, heads, decoding=decoding)[0])


@pytest.mark.parametrize("shape", [(1, 1, 8), (4, 4, 24), (9, 3, 64)])
def test_a_bf16_pool_changes_only_the_rounding_of_keys_and_values(shape, instructions):
    heads = Heads(*shape, FP32, torch.device("cpu"))
    slices, keys = tiny.random_batch(shape[0], heads.device)
    size = sum(stop - start for _, start, stop in slices)
    (query, key, value), variant = check.random_states(heads, size), check.trial_variant(heads)
    found = CpuPagedAttention(slices, keys, KVPool(size, {0: heads._replace(dtype=BF16)}))(
        0, query, key, value, variant
    )
    expected = PlainAttention(slices, keys, heads.device)(0, query, rounded(key, BF16), rounded(value, BF16), variant)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("kind", "changes", "fuses"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("mistral", {}, True),
        ("mistral", {"sliding_window": 9}, True),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("granite", {"residual_multiplier": 0.9}, False),
        ("smollm3", {"no_rope_layers": [1, 0]}, True),
        ("gemma", {}, True),
        ("gemma2", {"sliding_window": 9}, True),
        ("gemma3_text", {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}, True),
        ("olmo2", {}, True),
        ("olmo3", {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}, True),
    ],
)
def test_only_decoders_of_known_forms_are_fused_and_every_kernel_draws_the_same(kind, changes, fuses, monkeypatch):
    monkeypatch.setattr(inference, "_SMALLEST_PACKED", 0)  # Or no layer of so small a model would be packed.
    model = tiny.model(kind, **changes)
    with torch.no_grad():
        for each in model.network.parameters():
            each.add_(0.3 * torch.randn_like(each) * (each.ndim == 1))
    assert (
        isinstance(inference.prepare_for_inference(model.network, "compiled").transformer.model, FusedDecoder) == fuses
    )
    assert inference.prepare_for_inference(model.network, "packed").output._packed is not None
    asked = tiny.requests(model, 2, 2, fork="always", paths=3, max_tokens=60)
    plain = tiny.sample(model, asked, kernel="plain")
    for kernel in ("packed", "compiled"):
        assert inference.usable(model.network, kernel) == kernel
        for found, expected in zip(tiny.sample(model, asked, kernel=kernel), plain, strict=True):
            assert found.ids == expected.ids
            torch.testing.assert_close(tiny.sampled_logprobs(found), tiny.sampled_logprobs(expected), atol=1e-4, rtol=0)


def test_heads_that_do_not_fill_whole_vectors_take_the_plain_kernel():
    model = tiny.model(head_dim=6)
    assert inference.usable(model.network, "compiled") == "plain"
    assert not cpu_attention.available(model.network.heads[0])


@pytest.fixture
def rebuilding(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for module, name in ((native, "library"), *((each, "available") for each in (ops, cpu_attention, paged_attention))):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_sampling_warns_and_goes_on(compiler, rebuilding, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    model = tiny.model()
    engine = Engine(model, EngineSettings(kernel="compiled", pool_tokens=1000))
    assert engine.kernel == "plain" and len(list(engine.sample(tiny.requests(model, 1, 1)))) == 1
    assert "without the compiled CPU kernels" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda whole: whole[:5000], lambda whole: whole[:5000].ljust(len(whole))]
)
def test_a_damaged_library_is_built_again(damage, rebuilding, tmp_path):
    source = tmp_path / "answer.c"
    source.write_text("int answer(void) { return 42; }")
    library = build.Library(["cc"], [source], [])
    library._open(tmp_path / "whole.so")
    whole = (tmp_path / "whole.so").read_bytes()
    path = tmp_path / "anabranch" / library.name()
    path.parent.mkdir()
    path.write_bytes(damage(whole))
    assert library.load().answer() == 42 and len(path.read_bytes()) == len(whole)


def test_a_kernel_that_is_wrong_is_not_trusted(capsys):
    assert not check.passes("it", lambda: [(torch.ones(3), torch.ones(3) + 1e-3)], torch.float32)
    assert not check.passes("it", lambda: [(torch.full((3,), torch.nan), torch.ones(3))], torch.bfloat16)
    assert capsys.readouterr().err.count("results differ") == 2


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_the_training_layers_give_the_plain_gradients_and_save_fewer_activations(kind, checkpoint, monkeypatch):
    plain = tiny.model(kind, intermediate_size=96)
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(plain, tiny.requests(plain, fork="always"))]
    monkeypatch.setattr(training_layers, "_MIN_HIDDEN_SIZE", 0)
    fast = copy.deepcopy(plain)
    training_layers.install(fast.network.transformer)
    fast = copy.deepcopy(fast)  # A copy must compute with its own weights.
    fast.network.checkpoint_activations(checkpoint)

    def gradient(model):
        kept = {}

        def keep(tensor):
            kept[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            scores = model.network(*packing.pack(examples, torch.device("cpu")), model.bans)
        scores.sum().backward()
        return {name: parameter.grad for name, parameter in model.network.named_parameters()}, sum(kept.values())

    expected, more = gradient(plain)
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(products, "_outruns_blas", lambda: True)
    monkeypatch.setattr(ops, "product", Mock(wraps=ops.product))
    found, less = gradient(fast)
    assert ops.product.call_count > 20 and less < 0.75 * more
    for name, plain_gradient in expected.items():
        assert (found[name] - plain_gradient).norm() < 1e-5 * plain_gradient.norm(), name


@pytest.mark.parametrize("shape", [(2, 2, 8), (6, 2, 24), (7, 1, 64)])
@pytest.mark.parametrize("kernel", ["compiled", "tiles", "long tiles", "tiles without logsumexp"])
def test_training_attention_equals_the_dense_mask_on_random_graphs(kernel, shape, threads, instructions, monkeypatch):
    monkeypatch.setattr(attention, "_returns_logsumexp", lambda query: kernel != "tiles without logsumexp")
    monkeypatch.setattr(attention, "_SMALL_PLAN_PAIRS", 0 if kernel == "long tiles" else 10**9)
    heads = Heads(*shape, torch.float32, torch.device("cpu"))
    slices, keys = tiny.random_batch(shape[0], heads.device)
    states = check.random_states(heads, sum(stop - start for _, start, stop in slices))
    states = [(3 * each).requires_grad_() for each in states]
    results = []
    for kind in (CpuAttention if kernel == "compiled" else attention.TiledAttention, PlainAttention):
        output = kind(slices, keys, heads.device)(0, *states, Variant(0.1))
        results.append([output, *torch.autograd.grad(output, states, states[0].cos())])
    assert all((found - expected).norm() < 1e-5 * expected.norm() for found, expected in zip(*results, strict=True))


@pytest.mark.parametrize("shape", [(2, 2, 8), (6, 2, 24)])
@pytest.mark.parametrize("features", [("window",), ("softcap",), ("sinks",), ("window", "softcap", "sinks")])
@pytest.mark.parametrize("kernel", [CpuAttention, attention.TiledAttention])
def test_training_attention_has_windows_caps_and_sinks(kernel, features, shape, instructions):
    for found, expected in check.training_trial(kernel, Heads(*shape, FP32, torch.device("cpu"), features)):
        assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("window", [1, 2, 16, 33, 129, 10**6])
def test_a_window_of_any_size_holds_on_random_graphs(window, threads, instructions):
    heads = Heads(6, 2, 24, FP32, torch.device("cpu"))
    slices, keys = tiny.random_batch(window, heads.device)
    size = sum(stop - start for _, start, stop in slices)
    inputs = 0, *check.random_states(heads, size), Variant(0.3, window)
    expected = PlainAttention(slices, keys, heads.device)(*inputs)
    for kernel in (CpuAttention, attention.TiledAttention):
        torch.testing.assert_close(kernel(slices, keys, heads.device)(*inputs), expected)
    torch.testing.assert_close(CpuPagedAttention(slices, keys, KVPool(size, {0: heads}))(*inputs), expected)


@pytest.mark.parametrize("top_p", [0.1, 0.9, 0.999])
def test_the_nucleus_is_that_of_a_full_sort(top_p):
    weights = (torch.randn(4, 5000, generator=tiny.seeded(0)) * torch.tensor([[0.1], [1], [3], [10]])).softmax(1)
    ordered, tokens = weights.sort(descending=True)
    expected = torch.zeros_like(weights).scatter_(1, tokens, ordered * (ordered.cumsum(1) - ordered < top_p))
    assert torch.equal(_narrow(weights, 0, top_p), expected)


@pytest.mark.parametrize("kernel", ["plain", "compiled"])
def test_a_released_copy_of_the_weights_does_not_wait_for_the_collector(kernel, monkeypatch):
    monkeypatch.setattr(training_layers, "_MIN_HIDDEN_SIZE", 0)
    model = tiny.model("qwen3")
    model.network.checkpoint_activations(True)
    engine = Engine(model, EngineSettings(kernel=kernel, pool_tokens=1000))
    assert engine.kernel == kernel
    gc.disable()
    try:
        list(engine.sample(tiny.requests(model, 1, 1)))
        copies = weakref.WeakSet(set(engine._start()[1].network.modules()) - set(model.network.modules()))
        copies |= {each for module in copies for each in getattr(module, "_kept", ()) if isinstance(each, ops.Panels)}
        assert len(copies) > 5
        engine.release()
        assert not list(copies)
    finally:
        gc.enable()


def test_weights_are_not_packed_where_memory_has_no_room_for_the_copy(monkeypatch):
    network = tiny.model().network
    assert inference.choose_kernel(network) == "compiled"
    monkeypatch.setattr(inference, "free_bytes", lambda device: 1000)
    assert inference.choose_kernel(network) == "plain"


@pytest.mark.parametrize(
    ("precision", "processor", "shape", "chosen"),
    [
        (torch.float32, "amx_bf16", {}, "compiled"),
        (torch.bfloat16, "avx512_bf16", {}, "compiled"),
        (torch.bfloat16, "amx_bf16", {}, "packed"),
        (torch.bfloat16, "amx_bf16", {"hidden_size": 32}, "compiled"),
        (torch.float32, "avx2", {"head_dim": 6}, "packed"),
    ],
)
def test_onednn_is_chosen_for_matrix_units_or_where_our_kernels_cannot_run(
    precision, processor, shape, chosen, monkeypatch
):
    network = tiny.model(precision=precision, **{"hidden_size": 256} | shape).network
    monkeypatch.setattr(products, "_processor", lambda: {processor})
    monkeypatch.setattr(inference, "_has_onednn", lambda precision: True)
    assert inference.choose_kernel(network) == chosen


def test_a_build_whose_onednn_fails_samples_with_the_plain_kernel(monkeypatch, capsys):
    monkeypatch.setattr(inference, "_has_onednn", inference._has_onednn.__wrapped__)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", None)
    assert Engine(tiny.model(), EngineSettings(kernel="packed")).kernel == "plain"
    assert "without oneDNN's packed weights" in capsys.readouterr().err
