from array import array
from dataclasses import replace
from unittest import mock

import pytest

import tiny
from anabranch.core.graph import Segment, SegmentSlice
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.plain import PlainAttention
from anabranch.model.network import Batch


@pytest.mark.parametrize(
    ("asked", "used"), [(TiledAttention, cpu_attention.CpuAttention), (PlainAttention, PlainAttention)]
)
def test_the_devices_kernel_replaces_only_tiled_attention(asked, used):
    network = tiny.model(head_dim=16).network
    if not cpu_attention.available(network.heads[0]):
        pytest.skip("the CPU kernels are not compiled")
    segment = Segment([1, 2, 3])
    slices = [SegmentSlice(segment, 0, 3)]
    keys = {segment: array("q", range(3))}
    batch = Batch.of(slices, keys, asked(slices, keys, network.device), network.device)
    wrap = mock.Mock(side_effect=lambda attend: attend)
    network.hidden(replace(batch, wrap=wrap), None)
    assert type(wrap.call_args.args[0]) is used
