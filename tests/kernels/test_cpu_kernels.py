"""The CPU's kernels against their plain twins."""

import copy
import gc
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
from anabranch.kernels import attention, check
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.cpu import build, ops, training_layers
from anabranch.kernels.cpu.attention import CpuAttention
from anabranch.kernels.interface import Heads
from anabranch.kernels.plain import PlainAttention
from anabranch.model import inference
from anabranch.training import packing

# Asking `ops.available()` here would skip these tests just when a kernel is wrong or does not compile.
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="there is no C compiler")


def test_the_kernels_pass_their_checks_and_so_do_not_fall_back():
    assert ops.available()
    assert cpu_attention.available(Heads(4, 2, 8, torch.float32, torch.device("cpu")))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 17), (6, 8, 16), (13, 289, 33), (200, 40, 1600), (97, 600, 5)])
@torch.no_grad()
def test_products_of_any_shape_and_layout(shape, threads):
    rows, inner, columns = shape
    torch.manual_seed(0)
    for left in (torch.randn(rows, inner), torch.randn(inner, rows).T, torch.randn(rows, inner, 2)[..., 0]):
        for right in (torch.randn(inner, columns + 3)[:, :columns], torch.randn(columns, inner).T):
            torch.testing.assert_close(ops.product(left, right), left @ right, atol=1e-3, rtol=0)
            added = ops.product(left, right, torch.ones(rows, columns), add=True)
            torch.testing.assert_close(added, left @ right + 1, atol=1e-3, rtol=0)
    gate, up, states = nn.Linear(inner, columns), nn.Linear(inner, columns, bias=False), torch.randn(rows, inner)
    torch.testing.assert_close(ops.PanelLinear(gate, up)(states), torch.cat([gate(states), up(states)], 1))
    torch.testing.assert_close(ops.PanelLinear(up, gate=gate)(states), F.silu(gate(states)) * up(states))


@torch.no_grad()
def test_the_gate_is_right_far_from_zero():
    gate, up = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    gate.weight.fill_(1), up.weight.fill_(1)
    states = torch.linspace(-200, 200, 4001)[:, None]
    torch.testing.assert_close(ops.PanelLinear(up, gate=gate)(states), F.silu(states) * states, atol=1e-25, rtol=2e-6)


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 8), (4, 4, 24), (9, 3, 64), (8, 2, 128), (7, 1, 104)])
def test_attention_in_place_equals_the_dense_mask(shape, decoding, threads):
    heads = Heads(*shape, torch.float32, torch.device("cpu"))
    torch.testing.assert_close(*check.pool_trial(ops.CpuPagedAttention, heads, decoding=decoding)[0])


@pytest.mark.parametrize(
    ("kind", "changes", "fuses"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, [True, True]),
        ("qwen2", {}, [True, True]),
        ("qwen3", {}, [True, True]),
        ("llama", {"hidden_act": "gelu"}, [False, False]),
        ("granite", {"residual_multiplier": 0.9}, [False, False]),
        ("smollm3", {"no_rope_layers": [1, 0]}, [True, False]),
        ("gemma", {}, [False, False]),
    ],
)
def test_only_layers_of_llamas_form_are_fused_and_every_kernel_draws_the_same(kind, changes, fuses, monkeypatch):
    monkeypatch.setattr(inference, "_SMALLEST_PACKED", 0)  # Or no layer of so small a model would be packed.
    model = tiny.model(kind, **changes)
    with torch.no_grad():
        for each in model.network.parameters():
            each.add_(0.3 * torch.randn_like(each) * (each.ndim == 1))
    layers = inference.prepare_for_inference(model.network, "compiled").transformer.model.layers
    assert ["forward" in vars(layer) for layer in layers] == fuses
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
    assert not cpu_attention.available(model.network.heads)


@pytest.fixture
def rebuilding(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for module, name in ((ops, "library"), (ops, "available"), (cpu_attention, "available")):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_sampling_warns_and_goes_on(compiler, rebuilding, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    model = tiny.model()
    engine = Engine(model, EngineSettings(kernel="compiled", pool_tokens=1000))
    assert engine.kernel == "plain" and len(list(engine.sample(tiny.requests(model, 1, 1)))) == 1
    assert "without the compiled CPU kernels" in capsys.readouterr().err


def test_a_damaged_library_is_built_again(rebuilding, tmp_path):
    path = tmp_path / "anabranch" / build.name()
    path.parent.mkdir()
    path.write_text("cut short")
    assert ops.available() and path.stat().st_size > 1000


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
    monkeypatch.setattr(training_layers, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(training_layers, "_outruns_blas", lambda: True)
    monkeypatch.setattr(ops, "product", Mock(wraps=ops.product))
    found, less = gradient(fast)
    assert ops.product.call_count > 20 and less < 0.75 * more
    for name, plain_gradient in expected.items():
        assert (found[name] - plain_gradient).norm() < 1e-5 * plain_gradient.norm(), name


@pytest.mark.parametrize("shape", [(2, 2, 8), (6, 2, 24), (7, 1, 64)])
@pytest.mark.parametrize("kernel", ["compiled", "tiles", "long tiles", "tiles without logsumexp"])
def test_training_attention_equals_the_dense_mask_on_random_graphs(kernel, shape, threads, monkeypatch):
    monkeypatch.setattr(attention, "_returns_logsumexp", lambda query: kernel != "tiles without logsumexp")
    monkeypatch.setattr(attention, "_SMALL_PLAN_PAIRS", 0 if kernel == "long tiles" else 10**9)
    heads = Heads(*shape, torch.float32, torch.device("cpu"))
    slices, keys = tiny.random_batch(shape[0], heads.device)
    states = check.random_states(heads, sum(stop - start for _, start, stop in slices))
    states = [(3 * each).requires_grad_() for each in states]
    results = []
    for kind in (CpuAttention if kernel == "compiled" else attention.TiledAttention, PlainAttention):
        output = kind(slices, keys, heads.device)(0, *states, 0.1)
        results.append([output, *torch.autograd.grad(output, states, states[0].cos())])
    assert all((found - expected).norm() < 1e-5 * expected.norm() for found, expected in zip(*results, strict=True))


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
