"""The parser of ids, and the record that it makes: the roles of the tokens, the segments and the blocks."""

from collections import defaultdict

import pytest

import tiny
from anabranch.core.grammar import FormatError, Grammar
from anabranch.core.parser import parse_ids
from anabranch.core.structure import BlockSpan, Structure
from anabranch.engine.stream import ReadingOrder

PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END, PLAN, NEXT, PLAN_END = TAGS = tuple(range(10, 19))
END, NEWLINE, WORD = 9, 8, 1
GRAMMAR = Grammar(TAGS, (END,), (NEWLINE,))

RESPONSE = [
    ([WORD, PARALLEL], ("main", 0, 0)),
    ([PLAN, WORD, WORD, NEXT], ("plan", 1, 1)),
    ([PLAN_END], ("plan", 1, 2)),
    ([PATH], ("path", 1, 1)),
    ([WORD, WORD, NEWLINE], (None, 1, 1)),
    ([WORD, PATH_END], ("path", 1, 1)),
    ([PATH], ("path", 1, 2)),
    ([NEWLINE], (None, 1, 2)),
    ([NEWLINE, PATH_END], ("path", 1, 2)),
    ([PARALLEL_END, NEWLINE], (None, 1, 0)),
    ([SUMMARY, WORD, SUMMARY_END], ("summary", 1, 0)),
    ([PARALLEL], ("main", 1, 0)),
    ([PATH, WORD, PATH_END], ("path", 2, 1)),
    ([PARALLEL_END, NEWLINE], (None, 2, 0)),
    ([SUMMARY, SUMMARY_END], ("summary", 2, 0)),
    ([WORD, END], ("main", 2, 0)),
]
IDS = [token for tokens, _ in RESPONSE for token in tokens]
ROLES = [role for tokens, role in RESPONSE for _ in tokens]


def test_each_token_has_the_role_of_its_part_and_each_block_a_span():
    structure = Structure.of(record for _, record in parse_ids(GRAMMAR, IDS, has_item_copies=True))
    assert [record.role for record in structure.records] == ROLES
    assert structure.spans == (BlockSpan(1, (range(7, 13), range(13, 17)), 3), BlockSpan(22, (range(23, 26),), 5))
    assert [segment.parents for segment in structure.segments] == [(), (0,), (0,), (1, 2), (3,), (4,)]
    assert [segment.branch for segment in structure.segments] == [0, 1, 2, 0, 1, 0]


def test_text_without_the_copies_of_its_items_gives_the_same_record():
    written = [token for token, (part, _, path) in zip(IDS, ROLES, strict=True) if part or not path]
    parsed = list(parse_ids(GRAMMAR, written, has_item_copies=False))
    assert parsed == list(parse_ids(GRAMMAR, IDS, has_item_copies=True))
    forced = [token for token, record in parsed if record.source == "runtime"]
    join = [PARALLEL_END, NEWLINE, SUMMARY]
    assert forced == [PLAN, PATH, WORD, WORD, NEWLINE, PATH, NEWLINE, *join, PATH, *join]


def test_a_tag_out_of_place_is_refused():
    with pytest.raises(FormatError, match="</Path> in the main chain"):
        list(parse_ids(GRAMMAR, [WORD, PATH_END], has_item_copies=True))


@pytest.mark.parametrize(
    "sampling",
    [{"join": "reencode", "paths": 3, "min_tokens": 90}, {"plan": True, "fork": "always", "min_tokens": 150}],
)
def test_a_traces_roles_are_those_of_its_streamed_pieces(sampling):
    model = tiny.model(plan="plan" in sampling)
    responses = tiny.stream(model, tiny.requests(model, count=2, **sampling))
    assert max(len(trace.spans) for trace, _ in responses) > 1
    for trace, steps in responses:
        tokens = [token for step in steps for token in step]
        streamed = defaultdict(str)
        for piece in filter(None, (token.piece for token in tokens)):
            streamed[piece.part, piece.block, piece.path] += piece.text
        ids_by_role = defaultdict(list)
        for token, role in zip(trace.ids, trace.token_roles, strict=True):
            if role.part and token not in trace.grammar.ends:
                ids_by_role[role] += [] if token in trace.grammar.tags else [token]
        assert {role: model.tokenizer.decode(ids) for role, ids in ids_by_role.items()} == streamed
        in_order = ReadingOrder().add(tokens)
        assert [role.block for role in trace.token_roles] == [token.block for token in in_order]
        pairs = [(role, token.piece) for role, token in zip(trace.token_roles, in_order, strict=True) if token.piece]
        assert all(role == (piece.part, piece.block, piece.path) for role, piece in pairs)
