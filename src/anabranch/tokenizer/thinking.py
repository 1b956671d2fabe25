"""A reply's thinking. A prompt and its response together hold at most one block of it, and that block is closed."""

import re
from collections.abc import Mapping

from anabranch.core.grammar import FormatError


def tag_pattern(tag_names: Mapping[str, str]) -> re.Pattern[str]:
    """Matches a tag that opens or closes thinking, under a usual name or the prompt's own."""
    return re.compile(rf"<(?P<closes>/?)(?P<name>think|thinking|thought|{tag_names.get('think', 'think')})>")


def left_open(text: str, tag_names: Mapping[str, str]) -> str:
    """The tag of the block that the text ends in, if any."""
    tags = list(tag_pattern(tag_names).finditer(text))
    return tags[-1][0] if tags and not tags[-1]["closes"] else ""


def ending(prompt: str, tag_names: Mapping[str, str]) -> str:
    """The opening or closing tag that a prompt ends with, if any."""
    return next((tag[0] for tag in tag_pattern(tag_names).finditer(prompt) if not prompt[tag.end() :].strip()), "")


def split(reply: str, tag_names: Mapping[str, str]) -> tuple[str, str]:
    """The block that a reply starts with, and the rest. An opening tag that was left in a prompt is put back."""
    tags = tag_pattern(tag_names).finditer(reply)
    tag = next(tags, None)
    if has_opening := tag and not tag["closes"] and not reply[: tag.start()].strip():
        tag = next(tags, None)
    if not (tag and tag["closes"]):
        return "", reply
    answer = reply[tag.end() :].lstrip()
    return ("" if has_opening else f"<{tag['name']}>\n") + reply.removesuffix(answer), answer


def continued(block: str, prefill: str, tag_names: Mapping[str, str]) -> str:
    """What is left to write of a block, which may be missing, once the prompt has opened one with `prefill`."""
    renamed = tag_pattern(tag_names).sub(rf"<\g<closes>{prefill[1:]}", block or "</think>\n\n")
    return without_opening(renamed, prefill)


def without_opening(response: str, prefill: str) -> str:
    start = response.lstrip()
    return start.removeprefix(prefill).lstrip() if prefill and start.startswith(prefill) else response


def check(text: str, tag_names: Mapping[str, str]) -> None:
    """Raises `FormatError` unless the text has no thinking, or one block that is closed."""
    closes = [bool(tag["closes"]) for tag in tag_pattern(tag_names).finditer(text)]
    if closes not in ([], [False, True]):
        raise FormatError("with more than one thinking block" if closes[-1] else "with thinking that is not closed")
