"""Set aside what cannot hold a response's final answer: its blocks, calls and thinking, and any turn after its own."""

import re

from anabranch.core.grammar import CALL_END
from anabranch.core.markup import without_calls

# Carriage returns, null bytes, terminal colours and HTML emphasis.
_DEBRIS = re.compile(r"\r(?=\n)|\x00|\x1b\[[\d;]{0,12}m|</?(?:strong|em|br ?/?)>|</[bipu]>|<[bipu]>(?=\w)")
_TAG = re.compile(r"<(?P<closes>/?)(?:(?P<block>Parallel|Path|Summary)|think)>")
# Models spell the tag for thinking in many ways, such as <seed:think>, [THINK], ◁think▷ and <|begin_of_thought|>.
_THINKING_TAG = re.compile(
    r"[<◁][|｜]?/?(?:\w{1,20}[:_▁])?(?i:think|thinking|thoughts?|reasoning|scratchpad|analysis)(?:_\w{1,9})?[|｜]?[>▷]"
    r"|\[/?(?i:think|thinking|thought|reasoning)\]"
)
_CLOSES = re.compile(r"/|(?<![a-z])end(?![a-z])", re.IGNORECASE)
# Other models write to named channels, and thinking ends where the final channel starts.
_THINKING_CHANNEL = re.compile(r"<\|(?:channel\|?>(?:analysis|commentary|thought)|im_start\|>think)")
_FINAL_CHANNEL = re.compile(r"<\|channel\|>final|<channel\|>|<\|im_start\|>answer|assistantfinal|\[BEGIN FINAL \w+\]")
_NEXT_CHANNEL = re.compile(r"<\|end\|>\s{0,9}(?:<\|start\|>assistant|(?=<\|channel))")
_END_OF_TURN = re.compile(
    r"""<[|｜](?:im_end|end|endoftext|end.of.(?:text|turn|sentence)\w*|eot(?:_id)?|return|user)[|｜]>
    |<\|?\w{0,9}start\w{0,12}\|?>user|</s>|<eos>|<end_of_turn>|<turn\|>|\[INST\]|\[END[ ]FINAL[ ]\w+\]""",
    re.IGNORECASE | re.VERBOSE,
)
CONTROL_TOKEN = re.compile(r"<(?:[|｜][\w▁]{2,30}[|｜]|/?(?:response|output|solution))>")
# Most responses have none of this markup, and looking for these hints is several times faster than the patterns.
_TAG_HINT = re.compile(r"<(?!/?(?:Parallel|Path|Summary)>)[|｜/a-zA-Z]")
_OTHER_HINTS = ("\r", "\0", "\x1b", "◁", "assistantfinal")
_BRACKET_HINT = re.compile(r"\[[/A-Zrt]")


def visible_text(response: str) -> str:
    """Return the text outside all tags. A tag that never closes hides the rest of the response."""
    if CALL_END in response:
        response = without_calls(response)
    if _TAG_HINT.search(response) or _BRACKET_HINT.search(response) or any(map(response.__contains__, _OTHER_HINTS)):
        response = _own_turn(_DEBRIS.sub("", response))
    return _outside_tags(response) if _TAG.search(response) else response


def _outside_tags(response: str) -> str:
    kept: list[str] = []
    outermost, depth, position, has_thought = "", 0, 0, False
    for tag in _TAG.finditer(response):
        if not depth:
            kept.append(response[position : tag.start()])
        position = tag.end()
        name = tag["block"] or "think"
        if name == "think" and tag["closes"] and not has_thought:
            # The chat template opened this tag, so everything so far was thinking.
            kept, depth = [], 0
        elif not tag["closes"] and not depth:
            outermost, depth = name, 1
        elif depth and name == outermost and (tag["closes"] or tag["block"]):
            depth += -1 if tag["closes"] else 1
        has_thought = has_thought or name == "think"
    return "\n".join(kept if depth else [*kept, response[position:]])


def _own_turn(response: str) -> str:
    """Return the response up to its end token, with thinking marked by <think> tags."""
    response = _THINKING_TAG.sub(lambda tag: "</think>" if _CLOSES.search(tag[0]) else "<think>", response)
    response = _THINKING_CHANNEL.sub("<think>", _NEXT_CHANNEL.sub("", response))
    response = _FINAL_CHANNEL.sub("</think>", response)
    return _END_OF_TURN.split(response, maxsplit=1)[0]
