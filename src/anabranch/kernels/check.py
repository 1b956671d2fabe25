"""Compares a kernel with its plain twin before the kernel is used."""

import re
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anabranch.core.graph import Segment, SegmentSlice
from anabranch.core.progress import log
from anabranch.distributed.launch import launched_rank
from anabranch.errors import AnabranchError
from anabranch.kernels.interface import Heads, Keys, MakeAttention, Variant, end_to_end
from anabranch.kernels.kv_pool import KVPool, PoolAttention, gathering
from anabranch.kernels.plain import PlainAttention

Pairs = Sequence[tuple[Tensor, Tensor]]
"""Each pair is a kernel's result and its plain twin's."""

fallback_log = log.getChild("kernels")
"""A rank that is otherwise silent must still report these, since one slow rank holds up all the others."""


def random_states(heads: Heads, rows: int) -> list[Tensor]:
    """Queries, keys and values."""
    generator = torch.Generator().manual_seed(rows)
    counts = (heads.queries, heads.groups, heads.groups)
    return [torch.randn(rows, n, heads.width, generator=generator).to(heads.device, heads.dtype) for n in counts]


def trial_variant(heads: Heads) -> Variant:
    """The heads' features, with values that matter in a trial."""
    values = {"window": 70, "softcap": 2.0, "sinks": torch.linspace(-1, 4, heads.queries, device=heads.device)}
    return Variant(heads.width**-0.5)._replace(**{name: values[name] for name in heads.features})  # type: ignore[arg-type]


def passes(kernel: str, trial: Callable[[], Pairs], precision: torch.dtype) -> bool:
    """Run the trial. If it fails, warn that the named kernel will not be used."""
    tolerance = 1e-4 if precision == torch.float32 else 3e-2
    try:
        pairs = [(found.float(), expected.float()) for found, expected in trial()]
        if all((found - expected).norm() <= tolerance * expected.norm() for found, expected in pairs):
            return True
        reason = "its results differ from the plain routine's"
    except (torch.OutOfMemoryError, AnabranchError):
        raise
    except Exception as error:  # Compilers and drivers raise all kinds.
        reason = f"{type(error).__name__}: {first_line(error)[:200]}"
    where = f" on rank {launched_rank()}" if launched_rank() else ""
    fallback_log.warning(f"Going on more slowly{where} without {kernel} ({reason}).")
    return False


def first_line(error: BaseException) -> str:
    """A line that ends in a colon is joined to the next, which has the cause."""
    return re.sub(r":\n\s*", ": ", str(error).strip()).partition("\n")[0] or type(error).__name__


def outputs_agree(found: Tensor, expected: Tensor, precision: torch.dtype) -> bool:
    """Whether two ways to run a whole model gave the same states, [..., width].

    In half precision, rounding can flip one token's state entirely in a real model, so the typical token is judged.
    """
    found, expected = found.float(), expected.float()
    if precision == torch.float32:
        return bool((found - expected).norm() <= 1e-4 * expected.norm())
    return bool(((found - expected).norm(dim=-1) - 0.1 * expected.norm(dim=-1)).median() <= 0)


def _trial_graph(copies: int = 1) -> tuple[list[SegmentSlice], Keys]:
    """A prompt, paths and their join, with lengths on both sides of the kernels' block sizes."""
    prompt = Segment([0] * 140)
    paths = [Segment([0] * length, [prompt]) for length in (1, 150, 33) * copies]
    return end_to_end([prompt, *paths, Segment([0] * 9, paths)])


def pool_trial(kernel: PoolAttention, heads: Heads, *, decoding: bool = False) -> Pairs:
    """The output of a pass over the whole graph or, with `decoding`, over the last token of each later segment."""
    slices, rows_of = _trial_graph()
    size = sum(map(len, rows_of.values()))
    # The slots run backwards, so that a kernel cannot pass by taking a row's number for its slot.
    slots = {segment: array("q", (size - 1 - row for row in rows)) for segment, rows in rows_of.items()}
    pool, variant = KVPool(size, {0: heads}), trial_variant(heads)
    query, key, value = random_states(heads, size)
    expected = gathering(slices, slots, pool, PlainAttention)(0, query, key, value, variant)
    if not decoding:
        return [(kernel(slices, slots, KVPool(size, {0: heads}))(0, query, key, value, variant), expected)]
    tips = [SegmentSlice(segment, stop - 1, stop) for segment, _, stop in slices[1:]]
    last = [rows_of[tip.segment][-1] for tip in tips]
    for states in pool[0]:
        states[[slots[tip.segment][-1] for tip in tips]] = 0  # The kernel must write these itself.
    return [(kernel(tips, slots, pool)(0, query[last], key[last], value[last], variant), expected[last])]


@torch.inference_mode(False)
@torch.enable_grad()
def training_trial(kernel: MakeAttention, heads: Heads, copies: int = 1) -> Pairs:
    """The output, and the gradients of the queries, keys, values and any sinks."""
    slices, keys = _trial_graph(copies)
    states = [each.requires_grad_() for each in random_states(heads, sum(map(len, keys.values())))]
    variant = trial_variant(heads)
    if variant.sinks is not None:
        states.append(variant.sinks.requires_grad_())
    results = []
    for attention in (kernel, PlainAttention):
        with torch.autocast(heads.device.type, heads.dtype, enabled=heads.dtype != torch.float32):
            output = attention(slices, keys, heads.device)(0, states[0], states[1], states[2], variant)
        results.append([output.detach(), *torch.autograd.grad(output, states, states[0].detach().cos())])
    return list(zip(*results, strict=True))
