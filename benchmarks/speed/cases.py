"""What is compared with what. A case is a list of sides, and the first is what the others are divided by."""

import os
from typing import NamedTuple

from work import Work

THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())

REFERENCE = Work(4, [128] * 8)
LONG = Work(2, list(range(64, 513, 64)), prompt_tokens=40)
LORA = Work(1, [64] * 8, prompt_tokens=40, size="360M", lora_rank=16)
WIDE = Work(32, [32] * 8, prompt_tokens=20, size="360M")
SINGLE = Work(1, [256])
BLOCK = Work(1, [4 * 128 + 32 + 5])  # `<Parallel>`, the join's three tokens and the end token make five.
ANSWER = Work(1, [512], precision="bf16", natural=True)
ROWS_64 = Work(8, [48] * 8, precision="bf16", natural=True)
BOTH = (False, True)

STEP_FLOP = 5.3e12
WIDE_FLOP = 2 * 362e6 * WIDE.tokens  # The prompts and attention are not counted.


class Side(NamedTuple):
    name: str
    function: str
    work: Work
    options: dict = {}  # noqa: RUF012
    keeping: bool = False
    """Whether glibc keeps freed memory, as Anabranch tells it to."""
    flop: float | None = None
    """The arithmetic in one round, where the side's share of the processor's peak is wanted."""


def in_bf16(work):
    return work._replace(precision="bf16")


def ours(function, work, name="Anabranch", flop=None, **options):
    return Side(name, f"ours.{function}", work, options, flop=flop)


def peak(work):
    return Side("the processor's peak", "peers.peak", work, keeping=True)


def trl(work, micro_batch=2, keeping=False):
    return Side(f"TRL, micro-batch {micro_batch}", "peers.trl", work, {"micro_batch": micro_batch}, keeping)


def generate(work, keeping=True):
    return Side("generate", "peers.generate", work, keeping=keeping)


def continuous(page_size):
    name = f"continuous batching, pages of {page_size}"
    return Side(name, "peers.continuous", REFERENCE, {"page_size": page_size}, keeping=True)


def llama_cpp(work, unified=True, flash=True, quantize=None):
    name = f"llama.cpp, {quantize or work.precision}" + ", unified KV" * unified + ", flash attention" * flash
    options = {"unified": unified, "flash": flash, "threads": THREADS, "quantize": quantize}
    return Side(name, "peers.llama_cpp", work, options)


def in_both_precisions(name, work, sides):
    return {name: sides(work), f"{name}-bf16": sides(in_bf16(work))}


def step_sides(work):
    return [ours("step", work, flop=STEP_FLOP), peak(work), trl(work)]


def sampling_sides(work):
    return [ours("sample", work, trained=True), llama_cpp(work), generate(work)]


def wide_sides(work):
    return [ours("sample", work, flop=WIDE_FLOP), peak(work), llama_cpp(work)]


def capable_cases(size):
    one, many = ANSWER._replace(size=size), ROWS_64._replace(size=size)
    four = one._replace(lengths=4 * one.lengths)  # These models cannot fork, and samples draft as paths do.
    return {
        "int8": [ours("answer", one, quantize="int8"), *(llama_cpp(one, quantize=each) for each in ("Q8_0", "Q4_0"))],
        "drafts": [ours("answer", one), ours("answer", one, "without drafts", speculate=False), llama_cpp(one)],
        "four": [ours("answer", four), ours("answer", four, "without drafts", speculate=False)],
        "64": [ours("answer", many), *(llama_cpp(many, quantize=each) for each in (None, "Q8_0", "Q4_0"))],
        "64-drafts": [ours("answer", many), ours("answer", many, "without drafts", speculate=False)],
    }


CASES = {
    **in_both_precisions("step", REFERENCE, step_sides),
    "long-step": [ours("step", LONG), trl(LONG)],
    "lora": [ours("step", LORA), trl(LORA)],
    "3b-lora": [ours("step", Work(1, [256] * 8, size="SmolLM3", precision="bf16", lora_rank=16))],
    **in_both_precisions("sampling", REFERENCE, sampling_sides),
    **in_both_precisions("360m", WIDE, wide_sides),
    "single": [
        ours("sample", SINGLE, "Anabranch, fp32 from bf16 weights"),
        ours("sample", SINGLE, "Anabranch, fp32", trained=True),
        ours("sample", in_bf16(SINGLE), "Anabranch, bf16"),
        llama_cpp(SINGLE),
        llama_cpp(in_bf16(SINGLE)),
    ],
    "branching": [
        ours("branch", BLOCK, "4 paths and a summary", paths=4, path_tokens=128, summary_tokens=32),
        ours("sample", BLOCK, "as many tokens in sequence"),
    ],
    "many-requests": [ours("sample", Work(n, [32] * 8), f"{8 * n} requests") for n in (4, 40)],
    "large-batch": [ours("step", Work(n, [32] * 8, 40), f"{8 * n} responses", micro_batch_tokens=600) for n in (2, 20)],
    **{f"{size.lower()}-{name}": sides for size in ("OLMo", "1.7B") for name, sides in capable_cases(size).items()},
}


def trl_trials(work):
    return [trl(work._replace(problems=1), size, keeping) for size in (1, 2, 4, 8) for keeping in BOTH]


def llama_cpp_trials(work, quantize=None):
    return [llama_cpp(work, unified, flash, quantize) for unified in BOTH for flash in BOTH]


TRIED = {
    **in_both_precisions("step", REFERENCE, trl_trials),
    **in_both_precisions("sampling", REFERENCE, llama_cpp_trials),
    **in_both_precisions("360m", WIDE, llama_cpp_trials),
    **in_both_precisions("single", SINGLE, lambda work: [llama_cpp(work, flash=flash) for flash in BOTH]),
    "olmo-64": llama_cpp_trials(ROWS_64._replace(size="OLMo"), "Q4_0"),
    "transformers": [*(generate(REFERENCE, keeping) for keeping in BOTH), *map(continuous, (32, 256))],
}
"""The settings that a peer might do better with."""
