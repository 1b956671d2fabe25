"""Cuts attention over a graph into tiles, so that almost no masked-out pair is computed.

Neighbouring queries that see mostly the same keys form a tile, and tiles of about one size are padded into a stack,
which is one call of the attention kernel.

Shapes: N tiles, R rows and K keys in a tile, S segments that a tile's keys come from, T rows in the batch.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.kernels.interface import Keys

_MAX_ROWS = 128
_MAX_STACK_KEYS = 8192
_ALL = 2**30  # This is more than any segment's length.
# Costs are counted in query-key pairs.
_KEY_FETCH_COST = 8
_TILE_COST = 600
_CALL_COST = 20_000


@dataclass
class TileStack:
    """Tiles of one shape. Padding repeats a tile's last row, and adds keys that no row sees."""

    rows: Tensor  # [N, R]
    keys: Tensor  # [N, K]
    key_segment: Tensor  # [N, K]
    key_offset: Tensor  # [N, K], within that segment
    seen: Tensor  # [N, R, S], how many leading keys of each segment a row sees
    row_position: Tensor  # [N, R]
    key_position: Tensor  # [N, K]

    def mask(self, window: int | None) -> Tensor:
        """[N, R, K], true where a row sees a key."""
        segments = self.key_segment[:, None, :].expand(-1, self.rows.shape[1], -1)
        mask = self.key_offset[:, None, :] < self.seen.gather(2, segments)
        return mask & (self.key_position[:, None, :] > self.row_position[:, :, None] - window) if window else mask


@dataclass
class Tiling:
    stacks: list[TileStack]
    order: Tensor  # [T], where each row of the batch is among the stacks' flattened rows
    pairs: int
    """How many query-key pairs the kernel computes."""


@dataclass(slots=True)
class _QueryTile:
    first_row: int
    rows: int = 0
    keys: int = 0
    slices: list[SegmentSlice] = field(default_factory=list)
    lengths: dict[Segment, int] = field(default_factory=dict)
    """How many leading keys of each segment the tile needs."""

    @property
    def cost(self) -> int:
        return self.keys * (self.rows + _KEY_FETCH_COST)

    def try_add(self, piece: SegmentSlice) -> bool:
        """Add the slice, unless it does not fit or is cheaper in a new tile."""
        segment, start, stop = piece
        needs = {ancestor: len(ancestor.ids) for ancestor in segment.ancestors}
        needs[segment] = stop
        keys_alone = sum(needs.values())
        # Parents come first, so a slice never needs less of a segment than the tile already has.
        keys = self.keys + keys_alone - sum([self.lengths.get(needed, 0) for needed in needs])
        rows = self.rows + stop - start
        cost_apart = self.cost + keys_alone * (stop - start + _KEY_FETCH_COST) + _TILE_COST
        if self.rows and (rows > _MAX_ROWS or keys * (rows + _KEY_FETCH_COST) > cost_apart):
            return False
        self.rows, self.keys = rows, keys
        self.slices.append(piece)
        self.lengths.update(needs)
        return True


def make_tiling(slices: Sequence[SegmentSlice], keys: Keys, device: torch.device) -> Tiling:
    """The batch's rows are the slices' tokens, in order. Parents come before their children."""
    tiles = [_QueryTile(0)]
    for segment, start, stop in slices:
        for first in range(start, stop, _MAX_ROWS):
            piece = SegmentSlice(segment, first, min(first + _MAX_ROWS, stop))
            while not tiles[-1].try_add(piece):
                tiles.append(_QueryTile(tiles[-1].first_row + tiles[-1].rows))
    order = np.empty(tiles[-1].first_row + tiles[-1].rows, dtype=np.int64)
    stacks = []
    placed = 0
    for group in _similar_tiles(tiles):
        height = max(tile.rows for tile in group)
        for tile in group:
            order[tile.first_row : tile.first_row + tile.rows] = range(placed, placed + tile.rows)
            placed += height
        stacks.append(_stack(group, keys, device))
    pairs = sum(stack.rows.numel() * stack.keys.shape[1] for stack in stacks)
    return Tiling(stacks, torch.from_numpy(order).to(device), pairs)


def _similar_tiles(tiles: list[_QueryTile]) -> Iterator[list[_QueryTile]]:
    """Group tiles while padding costs less than another call would."""
    group: list[_QueryTile] = []
    rows = keys = cost = 0
    for tile in sorted(tiles, key=lambda tile: (tile.rows.bit_length(), tile.keys), reverse=True):
        rows = max(rows, tile.rows)
        keys = max(keys, tile.keys)
        cost += tile.cost
        fetched = (len(group) + 1) * keys
        if group and (fetched * (rows + _KEY_FETCH_COST) > 1.15 * cost + _CALL_COST or fetched > _MAX_STACK_KEYS):
            yield group
            group = []
            rows, keys, cost = tile.rows, tile.keys, tile.cost
        group.append(tile)
    yield group


def _stack(tiles: list[_QueryTile], keys: Keys, device: torch.device) -> TileStack:
    """Gather everything in flat lists first, since a call of NumPy for each tile would outweigh a small model."""
    flat_keys = array("q")
    segments: list[tuple[int, int, int]] = []  # number in its tile, length, first position
    slices: list[tuple[int, int, int, int]] = []  # its segment's number, start, length, first position
    # The slice descendants[i] sees the whole of the segment ancestors[i].
    descendants: list[int] = []
    ancestors: list[int] = []
    for tile in tiles:
        numbers = {segment: number for number, segment in enumerate(tile.lengths)}
        for segment, length in tile.lengths.items():
            segments.append((numbers[segment], length, segment.start))
            flat_keys += keys[segment][:length]
        for segment, start, stop in tile.slices:
            descendants += [len(slices)] * len(segment.ancestors)
            ancestors += [numbers[ancestor] for ancestor in segment.ancestors]
            slices.append((numbers[segment], start, stop - start, segment.start + start))

    number, length, segment_position = np.array(segments).T
    slice_segment, first, rows, slice_position = np.array(slices).T
    seen = np.zeros((len(slices), number.max() + 1), dtype=np.int32)
    seen[descendants, ancestors] = _ALL
    seen = seen.repeat(rows, axis=0)
    seen[np.arange(len(seen)), slice_segment.repeat(rows)] = first.repeat(rows) + _offsets(rows) + 1

    row_index, _ = _padded(np.array([tile.rows for tile in tiles]))
    key_index, real_key = _padded(np.array([tile.keys for tile in tiles]))
    arrays = (
        row_index - row_index[:, :1] + np.array([tile.first_row for tile in tiles])[:, None],
        np.frombuffer(flat_keys, dtype=np.int64)[key_index],
        number.repeat(length)[key_index],
        np.where(real_key, _offsets(length)[key_index], _ALL).astype(np.int32),
        seen[row_index],
        (slice_position.repeat(rows) + _offsets(rows))[row_index],
        (segment_position.repeat(length) + _offsets(length))[key_index],
    )
    return TileStack(*(torch.from_numpy(values).to(device) for values in arrays))


def _offsets(lengths: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """0, 1, 2, … up to each of the lengths in turn."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def _padded(lengths: npt.NDArray[np.int64]) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.bool_]]:
    """Indices that turn flat runs of these lengths into a rectangle, and which of them are not padding."""
    columns = np.arange(lengths.max())
    last = lengths[:, None] - 1
    return (lengths.cumsum() - lengths)[:, None] + np.minimum(columns, last), columns <= last
