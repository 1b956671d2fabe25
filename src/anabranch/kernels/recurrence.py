"""Recurrent layers over a graph. Each piece of a pass starts from the state that the token before it left.

So a fork copies a state, and what is shared is computed once. Two states cannot be merged into one.

Shapes: T rows in the pass, B pieces of L rows each, W model width.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.core.settings import Sampling
from anabranch.errors import AnabranchError
from anabranch.kernels.interface import Keys
from anabranch.kernels.layers import Override

_CANNOT_MERGE = (
    "This model has recurrent layers, whose states cannot be merged as keys and values can. Use join = 'reencode'."
)

State = dict[tuple[str, int], Tensor]
"""All that one layer remembers of the tokens so far."""


def refuse_merge(sampling: Sampling) -> None:
    """Refuse settings that a recurrent model cannot follow, before a block is joined."""
    if sampling.join == "merge" and sampling.fork != "never" and sampling.max_blocks:
        raise AnabranchError(_CANNOT_MERGE)


class StatePool(defaultdict[int, dict[int, State]]):
    """Each layer's states between passes, under the keys of the tokens that left them."""

    def __init__(self) -> None:
        super().__init__(dict)

    def keep_only_ends(self, keys: Keys) -> None:
        """Forget the states from which no segment can go on."""
        ends = {each[-1] for each in keys.values() if each}
        for states in self.values():
            for key in states.keys() - ends:
                del states[key]


class _Piece(NamedTuple):
    """Consecutive rows, of which only the last leaves a state that others need."""

    rows: range
    key_before: int | None
    last_key: int


class Recurrence:
    """Runs the recurrent layers of one pass. Without a `pool`, the pass must hold the whole graph."""

    def __init__(self, slices: Sequence[SegmentSlice], keys: Keys, pool: StatePool | None = None) -> None:
        self._slices = slices
        self._keys = keys
        self._pool = pool

    def __call__(self, module: Any, inputs: Tensor) -> Tensor:
        """[T, W] -> [T, W]."""
        states = {} if self._pool is None else self._pool[module.layer_idx]
        outputs = []
        batches, rows = self._plan
        rows = rows.to(inputs.device)
        sizes = [len(pieces) * len(pieces[0].rows) for pieces in batches]
        for pieces, batch in zip(batches, inputs[rows].split(sizes), strict=True):
            before = [states[piece.key_before] for piece in pieces if piece.key_before is not None] or [{}]
            cache = _Cache({name: torch.stack([each[name] for each in before]) for name in before[0]})
            # Given one token, a layer may overwrite the state that its backward pass needs.
            overwrites = len(pieces[0].rows) == 1 and torch.is_grad_enabled()
            with saved_tensors_hooks(_copy, _copy) if overwrites else nullcontext():
                outputs.append(type(module).forward(module, batch.unflatten(0, (len(pieces), -1)), cache).flatten(0, 1))
            after = {name: [each.clone() for each in state] for name, state in cache.state.items()}
            for number, piece in enumerate(pieces):
                states[piece.last_key] = {name: each[number] for name, each in after.items()}
        return torch.cat(outputs)[rows.argsort()]

    @cached_property
    def _plan(self) -> tuple[list[list[_Piece]], Tensor]:
        """Batches of equally long pieces, each after those that it starts from, and their rows in that order."""
        depths: dict[int | None, int] = {None: -1}
        batches = defaultdict(list)
        for piece in self._pieces():
            depth = depths[piece.last_key] = depths.get(piece.key_before, 0) + 1
            batches[depth, len(piece.rows)].append(piece)
        ordered = [batches[kind] for kind in sorted(batches)]
        return ordered, torch.tensor([row for pieces in ordered for piece in pieces for row in piece.rows])

    def _pieces(self) -> Iterator[_Piece]:
        starts_from = [self._key_before(segment, start) for segment, start, _ in self._slices]
        needed = set(starts_from)
        first = row = 0
        for (segment, start, stop), key_before in zip(self._slices, starts_from, strict=True):
            for offset, key in enumerate(self._keys[segment][start:stop], start):
                row += 1
                if key in needed or offset == stop - 1:
                    yield _Piece(range(first, row), key_before, key)
                    first, key_before = row, key

    def _key_before(self, segment: Segment, start: int) -> int | None:
        if start:
            return self._keys[segment][start - 1]
        if segment.start != sum(len(ancestor.ids) for ancestor in segment.ancestors):
            raise AnabranchError(_CANNOT_MERGE)
        return next((self._keys[ancestor][-1] for ancestor in reversed(segment.ancestors) if ancestor.ids), None)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _Cache:
    """Stands in for transformers' cache, which writes in place and so passes no gradient from piece to piece."""

    def __init__(self, state: State) -> None:
        self.state = state

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("conv", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """[B, channels, L] -> those inputs, after the last ones before them."""
        before = self.get_conv_state(layer_idx, state_idx)
        whole = F.pad(inputs, (conv_kernel_size, 0)) if before is None else torch.cat([before, inputs], 2)
        self.state["conv", state_idx] = whole[..., -conv_kernel_size:]
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state["recurrent", state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # This keeps a convolution from writing in place.

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


def install(transformer: nn.Module) -> None:
    """Make the recurrent layers take a `Recurrence`. They are known by their short convolution over time."""
    for module in transformer.modules():
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children()):
            vars(module)["forward"] = Override(module, _forward)


def _forward(module: Any, hidden_states: Tensor, *more: Any, recurrence: Any = None, **options: Any) -> Any:
    if recurrence is None:
        return type(module).forward(module, hidden_states, *more, **options)
    return recurrence(module, hidden_states[0])[None]
