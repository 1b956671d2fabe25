"""The walk over a response's ids: the roles of its tokens, and where its blocks lie."""

from collections import defaultdict

import pytest

import tiny
from anabranch import EngineSettings
from anabranch.core.grammar import FormatError, Grammar
from anabranch.core.structure import BlockSpan, Walker, find_structure
from anabranch.engine.engine import Engine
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
    roles, spans = find_structure(GRAMMAR, IDS)
    assert [(role.part, role.block, role.path) for role in roles] == ROLES
    assert spans == [
        BlockSpan(1, (range(7, 13), range(13, 17)), (range(3, 5), range(6, 6))),
        BlockSpan(22, (range(23, 26),)),
    ]


def test_paths_can_be_read_side_by_side_before_the_trunk_reads_them():
    trunk = Walker(GRAMMAR)
    for token in IDS[:7]:
        trunk.read(token)
    first, second = trunk.for_path(1), trunk.for_path(2)
    for offset in range(4):
        assert second.read(IDS[13 + offset]) == ROLES[13 + offset]
        assert first.read(IDS[7 + offset]) == ROLES[7 + offset]
    assert [trunk.read(token) for token in IDS[7:]] == ROLES[7:]
    assert trunk.spans == find_structure(GRAMMAR, IDS).spans


def test_a_tag_out_of_place_is_refused():
    with pytest.raises(FormatError, match="</Path> in the main chain"):
        find_structure(GRAMMAR, [WORD, PATH_END])


@pytest.mark.parametrize(
    "sampling",
    [{"join": "reencode", "paths": 3, "min_tokens": 90}, {"plan": True, "fork": "always", "min_tokens": 150}],
)
def test_a_traces_roles_are_those_of_its_streamed_pieces(sampling):
    model = tiny.model(plan="plan" in sampling)
    steps = []
    engine = Engine(model, EngineSettings(pool_tokens=5000))
    engine.watch = steps.append
    traces = dict(engine.sample(tiny.requests(model, count=2, **sampling)))
    assert max(len(trace.spans) for trace in traces.values()) > 1
    for request, trace in traces.items():
        tokens = [token for step in steps for token in step.get(request, ())]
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
