"""Decoding on a GPU through CUDA graphs: a pass is recorded once for each size, and replayed on refilled inputs."""

import math
import warnings
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from anabranch.core.graph import SegmentSlice
from anabranch.errors import AnabranchError
from anabranch.kernels import check
from anabranch.kernels.interface import Attend, Heads, Keys, Variant
from anabranch.kernels.kv_pool import SPARE_SLOTS, KVPool, as_tensor, gathering
from anabranch.model.network import Batch, Network, tokens_of

MOST_ROWS = 512
"""A larger pass keeps the GPU busy anyway, and is not recorded."""
_FEWEST_ROWS = 4  # Fewer would be no faster, and a single row would need layers compiled for it alone.
_RUNS_PER_ROW = 32
_CHECKED_PASSES = 3
_LONG_ROWS = 128

Work = Callable[[], Tensor]


@cache
def available(heads: Heads) -> bool:
    def trial() -> check.Pairs:
        from anabranch.kernels.cuda.triton_decode import paged_attention

        return [*check.pool_trial(paged_attention, heads), *check.pool_trial(paged_attention, heads, decoding=True)]

    return check.passes("the Triton decoding kernel", trial, heads.dtype)


def unrecorded(slices: Sequence[SegmentSlice], keys: Keys, pool: KVPool) -> Attend:
    """The attention of a pass that is too large to record. Long slices go in tiles, whose rows share their reads."""
    from anabranch.kernels.cuda.triton_decode import paged_attention

    # Parents come first, so each part finds in the pool what it needs of those before it.
    attends, rows = [], []
    for long, group in groupby(slices, lambda each: each.stop - each.start >= _LONG_ROWS):
        part = list(group)
        attends.append(gathering(part, keys, pool) if long else paged_attention(part, keys, pool))
        rows.append(sum(stop - start for _, start, stop in part))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        shares = zip(attends, query.split(rows), key.split(rows), value.split(rows), strict=True)
        return torch.cat([own(layer, queries, keys, values, variant) for own, queries, keys, values in shares])

    return attend


class CudaRecorder:
    """Records a function as a CUDA graph. All recordings share their memory, since they never run at once."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._side = torch.cuda.Stream()
        self._is_first = True

    def __call__(self, work: Work) -> Work:
        side = self._side
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()  # Compiling, and allocating the pool, must not be recorded.
            if self._is_first:
                self._is_first = False
                _run_without_waiting(work)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._memory, side, capture_error_mode="thread_local"):
                output = work()
        except RuntimeError as error:  # A capture that failed leaves the stream unusable, so nothing can take over.
            raise AnabranchError(f"Recording a CUDA graph failed ({error}). Set engine.kernel = 'plain'.") from error

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _run_without_waiting(work: Work) -> None:
    """Raise if the host waits for a result, as it does for experts in fp32. Such work would break a recording."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Replayer:
    """Pads each pass to one of a few sizes, with rows that write and see only the pool's last slot."""

    def __init__(self, network: Network, pool: KVPool, record: Callable[[Work], Work]) -> None:
        self._network = network
        self._pool = pool
        self._record: Callable[[Work], Work] | None = record
        self._recorded: dict[int, Work] = {}
        self._unchecked = _CHECKED_PASSES
        # The inputs are the ids, the positions and the fields of `AttentionMetadata`. The last lists a shared slot once
        # for each prompt that owns it, and leaves gaps, so it may be longer than the pool.
        runs = _RUNS_PER_ROW * MOST_ROWS
        sizes = (MOST_ROWS, MOST_ROWS, MOST_ROWS, MOST_ROWS + 1, 3 * runs, 2 * pool.slots + SPARE_SLOTS * runs)
        self._inputs = [torch.zeros(size, dtype=torch.int64, device=network.device) for size in sizes]

    def hidden(self, slices: Sequence[SegmentSlice], slots: Keys) -> Tensor | None:
        """Every row's hidden state, which is valid until the next pass, or None if the pass does not fit the inputs."""
        rows = sum(stop - start for _, start, stop in slices)
        if rows > MOST_ROWS:
            return None
        power_of_two = 1 << (rows - 1).bit_length()
        size = max(_FEWEST_ROWS, min(power_of_two, 32 * math.ceil(rows / 32)))
        metadata = self._pool.metadata(slices, slots).padded(size - rows, self._pool.slots - 1)
        filling = [*(each + array("q", [0] * (size - rows)) for each in tokens_of(slices)), *metadata]
        if any(len(values) > len(tensor) for values, tensor in zip(filling, self._inputs, strict=True)):
            return None
        for values, tensor in zip(filling, self._inputs, strict=True):
            tensor[: len(values)].copy_(as_tensor(values))
        if self._record and (self._unchecked or size not in self._recorded):
            self._unchecked = max(self._unchecked - 1, 0)
            if not check.passes("CUDA graphs", lambda: self._trial(size), self._network.precision):
                self._record, self._recorded = None, {}
        return (self._recorded.get(size) or self._work(size))()[:rows]

    def _trial(self, size: int) -> check.Pairs:
        """Running a pass again is harmless: it writes the same keys to the same slots."""
        assert self._record is not None
        if size not in self._recorded:
            self._recorded[size] = self._record(self._work(size))
        return [(self._recorded[size](), self._work(size)())]

    def _work(self, size: int) -> Work:
        from anabranch.kernels.cuda.triton_decode import TritonPagedAttention

        ids, positions, written, *metadata = self._inputs
        batch = Batch(ids[:size], positions[:size], TritonPagedAttention([written[:size], *metadata], self._pool))
        return lambda: self._network.hidden(batch, None)
