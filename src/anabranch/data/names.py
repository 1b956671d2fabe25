"""Built-in names of data sets, and the `ID[:config][@split]` that names one on the Hub."""

import re
from dataclasses import dataclass
from typing import NamedTuple

TASKS = ("arithmetic", "parts")
"""Generated, each by the module of its name."""


@dataclass(frozen=True)
class HubSet:
    id: str
    config: str | None = None
    splits: tuple[str, ...] = ()
    """Empty where only the Hub knows them."""
    large: bool = False
    """Streamed and never downloaded whole."""
    files: str | None = None
    """The part of a repository that has no config for it."""


NAMES = {
    "gsm8k": HubSet("openai/gsm8k", "main", ("train", "test")),
    "math500": HubSet("HuggingFaceH4/MATH-500", splits=("test",)),
    "aime24": HubSet("HuggingFaceH4/aime_2024", splits=("train",)),
    "aime25": HubSet("math-ai/aime25", splits=("test",)),
    "amc23": HubSet("math-ai/amc23", splits=("test",)),
    "dapo": HubSet("open-r1/DAPO-Math-17k-Processed", "all", ("train",)),
    "dapo-original": HubSet("BytedTsinghua-SIA/DAPO-Math-17k", splits=("train",)),
    "nemotron-math": HubSet("nvidia/Nemotron-Post-Training-Dataset-v1", splits=("math",), large=True),
    "am-distilled-math": HubSet(
        "a-m-team/AM-DeepSeek-R1-0528-Distilled", splits=("train",), large=True, files="math*.jsonl"
    ),
    "parallel-gsm8k": HubSet("TongZheng1999/Deepseek-Qwen-3-8B-GSM8k-Parallel-data-Filtered", splits=("train",)),
}
BUILT_IN = (*TASKS, *NAMES)

_REFERENCE = re.compile(r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<config>[^@]+))?(?:@(?P<split>[^@]+))?")


class Reference(NamedTuple):
    name: str
    config: str | None
    split: str | None


def parse_reference(source: str) -> Reference | None:
    match = _REFERENCE.fullmatch(source)
    return Reference(*match.groups()) if match else None


def is_built_in(source: str) -> bool:
    reference = parse_reference(source)
    return reference is not None and reference.name in BUILT_IN


def variable(*parts: str | None) -> str:
    """The environment variable that points a name at a local copy."""
    return re.sub(r"\W", "_", "_".join(filter(None, ("ANABRANCH_DATA", *parts)))).upper()
