"""The GPU's kernels. Without one, Triton's interpreter and FlexAttention's plain forward pass stand in for it."""

import gc
import os
import subprocess
import sys
import weakref
from functools import partial
from unittest import mock

import pytest
import torch

import tiny
from anabranch import EngineSettings
from anabranch.engine import cuda_graphs
from anabranch.engine.engine import Engine
from anabranch.kernels import check
from anabranch.kernels.cuda import compiled_layers, flex
from anabranch.kernels.interface import Heads
from anabranch.kernels.plain import PlainAttention
from anabranch.training import sampling_ranks

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


@pytest.mark.parametrize(
    ("seed", "window"), [*((seed, None) for seed in range(5)), (3, 1), (4, 100), (0, 256), (1, 300)]
)
def test_the_block_mask_is_the_graphs_rule_and_lists_exactly_the_blocks_in_use(seed, window):
    slices, keys = tiny.random_batch(seed, DEVICE)
    mask, visible = flex.block_mask(slices, keys, DEVICE, window), PlainAttention(slices, keys, DEVICE).visible(window)
    every = torch.arange(mask.shape[-1], device=DEVICE)
    dense = mask.mask_mod(None, None, every[:, None], every[None])
    assert [row.nonzero()[:, 0].tolist() for row in dense[: len(visible)]] == [sorted(row) for row in visible]
    assert dense.diagonal().all()

    def listed(counts, columns):
        return {(i, j) for i, row in enumerate(columns[0, 0].tolist()) for j in row[: counts[0, 0, i]]}

    pairs = dense.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).sum((1, 3))
    full = set(map(tuple, (pairs == 128**2).nonzero().tolist()))
    assert listed(mask.full_kv_num_blocks, mask.full_kv_indices) == full
    assert listed(mask.kv_num_blocks, mask.kv_indices) == set(map(tuple, pairs.nonzero().tolist())) - full


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("features", tiny.FEATURES)
@torch.no_grad()
def test_flex_attentions_forward_pass_equals_the_dense_mask(features, monkeypatch):
    from torch.nn.attention.flex_attention import flex_attention

    if not HAS_GPU and not os.environ.get("ANABRANCH_TEST_COMPILE"):  # Compiling for a CPU takes a minute.
        monkeypatch.setattr(flex, "_compiled", lambda: flex_attention)
    slices, keys = tiny.random_batch(0, DEVICE)
    rows = sum(stop - start for _, start, stop in slices)
    heads = Heads(4, 2, 16, torch.float32, DEVICE, features)
    inputs = *check.random_states(heads, rows), check.trial_variant(heads)
    found, expected = (kind(slices, keys, DEVICE)(0, *inputs) for kind in (flex.FlexAttention, PlainAttention))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("features", tiny.FEATURES)
@pytest.mark.parametrize(("shape", "programs"), [((4, 2, 24), 1), ((3, 1, 16), 12)])
def test_the_triton_kernel_equals_the_dense_mask(shape, programs, features, monkeypatch):
    pytest.importorskip("triton")
    from anabranch.kernels.cuda import triton_decode

    monkeypatch.setattr(triton_decode, "_PROGRAMS", programs)
    ((found, expected),) = check.pool_trial(
        triton_decode.paged_attention, Heads(*shape, torch.float32, DEVICE, features), decoding=True
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_large_pass_is_shared_between_tiles_and_the_triton_kernel(monkeypatch):
    pytest.importorskip("triton")
    from anabranch.kernels.cuda import triton_decode

    monkeypatch.setattr(triton_decode, "_PROGRAMS", 1)
    monkeypatch.setattr(cuda_graphs, "_LONG_ROWS", 30)
    ((found, expected),) = check.pool_trial(cuda_graphs.unrecorded, Heads(2, 1, 16, torch.float32, DEVICE))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_cap_that_takes_a_second_value_is_compiled_as_a_constant():
    inputs = []

    def backend(graph, examples):
        inputs.append(len(examples))
        return graph

    capped = compiled_layers.compile_function(lambda scores, cap: scores.div(cap).tanh(), backend=backend)
    for cap in (2.0, 50.0):
        assert capped(torch.ones(1), cap) == torch.tensor(1 / cap).tanh()
    assert inputs == [1, 1]


def test_compiled_layers_draw_the_same_and_a_sampling_ranks_pool_does_not_wait_for_the_collector(monkeypatch):
    """Compiling leaves cycles that refer to the pool, so the next step would find the card full."""
    model, settings = tiny.model(num_hidden_layers=1), EngineSettings(kernel="plain", pool_tokens=100)
    asked = tiny.requests(model, 1, 2, fork="never", max_tokens=3)
    expected = tiny.sample(model, asked, kernel="plain")
    compiled = mock.Mock(wraps=partial(compiled_layers.compile_function, backend="aot_eager", dynamic=True))
    monkeypatch.setattr(compiled_layers, "_compiled", compiled)
    monkeypatch.setattr(compiled_layers, "_MIN_HIDDEN_SIZE", 0)
    rank = sampling_ranks._Sampler(mock.Mock(), model.device)
    rank._model, rank._network, rank._is_adapted, rank._engine = model, model.network, False, Engine(model, settings)
    rank._engine._start()[1].network.compile_layers(True)
    gc.disable()
    try:
        found = rank.sample(asked, settings, interruptible=False)
        pool = [*map(weakref.ref, rank._engine._start()[1]._pool[0])]
        rank.take_weights()
        assert [tensor() is None for tensor in pool] == [True, True]
    finally:
        gc.enable()
    assert compiled.called and [each.ids for each in found] == [each.ids for each in expected]


def stale(work):
    output = work()
    return lambda: output


@pytest.mark.parametrize(("record", "warns"), [(lambda work: work, False), (stale, True)])
def test_padded_passes_on_fixed_inputs_draw_the_same_and_a_stale_replay_is_caught(record, warns, monkeypatch, capsys):
    pytest.importorskip("triton")
    from anabranch.kernels.cuda import triton_decode

    monkeypatch.setattr(triton_decode, "_PROGRAMS", 1)
    monkeypatch.setattr(cuda_graphs, "MOST_ROWS", 8)
    model = tiny.moved(tiny.model(num_hidden_layers=1, num_key_value_heads=1), DEVICE, torch.float32)
    asked = tiny.requests(model, 1, 3, fork="never", min_tokens=5, max_tokens=5)
    engine = Engine(model, EngineSettings(kernel="plain", pool_tokens=100))
    runner = engine._start()[1]
    runner._replayer = cuda_graphs.Replayer(runner.network, runner._pool, record)
    traces = dict(engine.sample(asked))
    for request, expected in zip(asked, tiny.sample(model, asked, kernel="plain"), strict=True):
        assert traces[request].ids == expected.ids
        assert traces[request].logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert ("without CUDA graphs" in capsys.readouterr().err) == warns
    assert list(runner._replayer._recorded) == ([] if warns else [4])


_COMPILE = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from anabranch.kernels.cuda.triton_decode import _LAUNCH, _attend, _tiles

types = ["*bf16"] * 3 + ["*i64"] * 3 + ["*fp32"] * 2 + ["fp32", "i32"] + ["constexpr"] * 10
aligned = {(index,): [["tt.divisibility", 16]] for index in range(8)}
for case in sys.argv[1:]:
    card, width, window, softcap = map(int, case.split())
    shape = 8, 4, width, 8 * width, width
    constants = dict(zip(_attend.arg_names[-10:], (*shape, *_tiles(4, width, torch.bfloat16), window, softcap)))
    source = triton.compiler.ASTSource(_attend, dict(zip(_attend.arg_names, types)), constants, aligned)
    print(triton.compile(source, GPUTarget("cuda", card, 32), _LAUNCH).metadata.shared)
"""


def test_the_triton_kernel_compiles_for_each_card_within_the_least_shared_memory(tmp_path):
    """Cards of compute capability 8.6 and 8.9 give a program 99 KB, and an H100 more."""
    pytest.importorskip("triton")
    cases = ["86 512 0 0", "89 256 0 0", "90 128 128 50"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", _COMPILE, *cases], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [0 < int(shared) <= 99 * 1024 for shared in done.stdout.split()] == [True] * len(cases)
