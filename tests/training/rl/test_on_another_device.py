"""A GRPO step on a stand-in accelerator, which refuses fp64 and operations that mix its tensors with the host's."""

import pytest
import torch
from trainers import grpo

import forked
import stand_in_device
import tiny
from anabranch.distributed.mesh import Mesh
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora

SAMPLING = {"fork": "always", "max_tokens": 36, "top_p": 0.9}


def step(folder, device, options):
    model = load_for_training(folder, Mesh(device), torch.float32, **options)
    assert model.device == device
    settings = {"batch": 2, "samples": 2, "kl": 0.1, "mini_batches": 2, "checkpoint_activations": True}
    return grpo(model, SAMPLING, reward=lambda trace, problem: trace.sample, **settings).step(1)


def equals_the_cpus(folder):
    cases = [{}, {"lora": Lora(rank=2)}, {"lora": Lora(rank=2), "quantize": "int8"}]
    on_the_cpu = [step(folder, torch.device("cpu"), options) for options in cases]
    with stand_in_device.device() as device:
        for options, expected in zip(cases, on_the_cpu, strict=True):
            found = step(folder, device, options)
            assert [each.ids for each in found.rollouts] == [each.ids for each in expected.rollouts]
            for name in ("loss", "kl", "grad_norm", "logprob_gap"):
                assert found.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-3, abs=1e-5)
        with pytest.raises(AssertionError, match="mixes devices"):
            torch.ones(2, device=device) + torch.ones(2)


def test_a_step_on_another_device_equals_the_cpus(tmp_path):
    tiny.model(num_hidden_layers=1).save(tmp_path)
    forked.call(equals_the_cpus, tmp_path)
