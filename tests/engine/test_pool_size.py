import errno
from unittest import mock

import pytest
import torch

import tiny
from anabranch import AnabranchError, EngineSettings
from anabranch.engine import engine
from anabranch.kernels import kv_pool
from anabranch.model import inference
from anabranch.training.samplers import Samplers


def test_only_weights_that_the_runner_copies_are_taken_from_the_pools_memory(monkeypatch):
    """Gathered from shards, the layers are in bf16 already, and the head is in fp32."""
    monkeypatch.setattr(engine, "free_bytes", lambda device: 10**6)
    monkeypatch.setattr(inference, "has_room_to_pack", lambda network: False)
    model = tiny.model(precision=torch.bfloat16)
    for layer in model.network.layers:
        layer.bfloat16()
    head_bytes, token_bytes = 2 * model.network.output.weight.numel(), 2 * 2 * 2 * 8 * 2
    assert engine.pool_tokens(model) == (10**6 - head_bytes) // 2 // token_bytes


def test_a_pool_that_cannot_hold_one_response_is_refused_and_not_stored(monkeypatch):
    monkeypatch.setattr(engine, "free_bytes", lambda device: 1000)
    stored = []
    samplers = Samplers(EngineSettings(), remember=lambda choose: stored.append(choose()))
    with pytest.raises(AnabranchError, match="room for one response"), samplers.on(tiny.model()):
        pass
    assert not stored


def test_a_pool_that_the_system_refuses_names_its_setting(monkeypatch):
    model = tiny.model()
    monkeypatch.setattr(kv_pool, "mmap", mock.Mock(**{"mmap.side_effect": OSError(errno.ENOMEM, "Cannot allocate")}))
    with pytest.raises(AnabranchError, match="Lower pool_tokens"):
        tiny.sample(model, tiny.requests(model, 1, 1), kernel="plain")
