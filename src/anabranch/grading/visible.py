"""Set aside the parts of a response that cannot hold its final answer: its blocks and its thinking."""

import re
from collections import Counter

# Carriage returns, null bytes, terminal colours and HTML emphasis.
_DEBRIS = re.compile(r"\r(?=\n)|\x00|\x1b\[[\d;]{0,12}m|</?(?:strong|em|br ?/?)>|</[bipu]>|<[bipu]>(?=\w)")
_TAG = re.compile(r"<(?P<closes>/?)(?:(?P<block>Parallel|Path|Summary)|(?i:think|thinking|thought))>")


def visible_text(response: str) -> str:
    """Return the text outside all tags. A tag that never closes hides the rest of the response."""
    response = _DEBRIS.sub("", response)
    kept: list[str] = []
    stack: list[str] = []
    # The counts repeat what the stack holds, since searching a long stack would take quadratic time.
    open_count: Counter[str] = Counter()
    position = 0
    has_thought = False
    for tag in _TAG.finditer(response):
        if not stack:
            kept.append(response[position : tag.start()])
        position = tag.end()
        name = tag["block"] or "think"
        if not tag["closes"]:
            if name != "think" or not open_count[name]:
                stack.append(name)
                open_count[name] += 1
        elif open_count[name]:
            while stack[-1] != name:
                open_count[stack.pop()] -= 1
            open_count[stack.pop()] -= 1
        elif name == "think" and not has_thought:
            # The chat template opened this tag, so everything so far was thinking.
            kept, stack, open_count = [], [], Counter()
        has_thought = has_thought or name == "think"
    if not stack:
        kept.append(response[position:])
    return "\n".join(kept)
