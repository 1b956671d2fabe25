import json
import random

import pytest

from anabranch import AnabranchError, Sampling, Trace, files, read_traces, scoring
from anabranch.draft import Draft
from anabranch.grammar import ALLOW_END, ALLOW_FORK, ALLOW_NEXT, ALLOW_PLAN_END, FREE_STATES, Grammar
from anabranch.graph import Segment

PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END = TAGS = (10, 11, 12, 13, 14, 15)
END, NEWLINE, WORD = 9, 8, 1
GRAMMAR = Grammar(TAGS, (END,), (NEWLINE,))
PLAN, NEXT, PLAN_END = 16, 17, 18
PLANNING = Grammar((*TAGS, PLAN, NEXT, PLAN_END), (END,), (NEWLINE,))


def start(**settings):
    return Draft(Segment([2, 3]), 4, PLANNING if "plan" in settings else GRAMMAR, Sampling(**settings))


def trace_of(draft):
    return Trace(
        id="p",
        sample=0,
        problem="",
        answer=None,
        text="",
        sampling=draft.sampling,
        prompt_ids=[2, 3, 4],
        ids=draft.trunk.ids,
        logprobs=draft.trunk.logprobs,
        finish=draft.finish,
        grammar=draft.grammar,
    )


def one_block(join):
    draft = start(join=join, paths=3)
    draft.push(draft.trunk, PARALLEL, -1.0)
    for words, path in zip((1, 4, 2), list(draft.open), strict=True):
        for token in [WORD] * words + [PATH_END]:
            draft.push(path, token, -1.0)
    return draft


def test_after_a_merge_positions_go_on_from_the_longest_path():
    _, main, *paths, joined = one_block("merge").segments
    fork = main.start + len(main.ids) - 1
    assert [path.start for path in paths] == [fork + 1] * 3
    assert joined.start == fork + 6 + 1
    assert joined.ids == [PARALLEL_END, NEWLINE, SUMMARY]


def test_after_a_reencode_the_trunk_is_the_flat_text():
    draft = one_block("reencode")
    assert [token for segment in draft.segments for token in segment.ids] == [2, 3, 4, *draft.trunk.ids]
    assert draft.segments[-1].start == 3 + 1 + 3


def test_only_the_longest_path_is_critical():
    draft = one_block("merge")
    for token in (SUMMARY_END, END):
        draft.push(draft.trunk, token, -1.0)
    trace = trace_of(draft)
    assert (trace.total_tokens, trace.critical_tokens, trace.finish) == (19, 12, "stop")


def test_budgets_of_a_model_that_never_closes_anything():
    draft = start(max_tokens=101, paths=2, fork="always")
    while draft.open:
        draft.push(draft.open[0], WORD, -1.0)
    trace = trace_of(draft)
    # 100 are left; 25 are reserved, the join takes 3, and the summary gets half of the reserve.
    assert [len(path) for path in trace.spans[0].paths] == [36, 36]
    assert trace.ids.index(SUMMARY_END) - trace.ids.index(SUMMARY) == 12
    assert (len(trace.ids), trace.finish) == (101, "length")
    assert [logprob is None for logprob in trace.logprobs] == [token != WORD for token in trace.ids]


@pytest.mark.parametrize(
    ("settings", "may_fork"),
    [({"max_tokens": 26}, True), ({"max_tokens": 25}, False), ({"max_blocks": 0}, False), ({"fork": "never"}, False)],
)
def test_a_fork_needs_a_block_and_room_for_it(settings, may_fork):
    draft = start(**settings)
    assert draft.allowed(draft.trunk) == ALLOW_END | ALLOW_FORK * may_fork


def test_a_plan_opens_a_path_for_each_item_and_tells_it_its_own():
    draft = start(plan=True, paths=8, fork="always")
    for token in (1, NEXT, 2, 3, NEXT, PLAN_END):
        draft.push(draft.trunk, token, -1.0)
    assert draft.trunk.ids == [PARALLEL, PLAN, 1, NEXT, 2, 3, NEXT, PLAN_END]
    assert [path.ids for path in draft.open] == [[PATH, 1, NEWLINE], [PATH, 2, 3, NEWLINE], [PATH, NEWLINE]]
    assert {logprob for path in draft.open for logprob in path.logprobs} == {None}
    assert {path.segment.start for path in draft.open} == {3 + 8}


@pytest.mark.parametrize("limit", [{"paths": 2}, {"paths": 16, "max_tokens": 60}])
def test_a_plan_stops_at_the_most_paths_that_are_allowed_or_fit(limit):
    draft = start(plan=True, fork="always", **limit)
    assert draft.allowed(draft.trunk) == ALLOW_NEXT | ALLOW_PLAN_END
    draft.push(draft.trunk, NEXT, -1.0)
    assert draft.allowed(draft.trunk) == ALLOW_PLAN_END


def test_budgets_of_a_planner_that_never_closes_anything():
    draft = start(plan=True, max_tokens=101, paths=2, fork="always")
    while draft.open:
        draft.push(draft.open[0], WORD, -1.0)
    (span,) = trace_of(draft).spans
    # The plan takes 25 of the 100 left, and its copy 24. Of the other 51, 12 are reserved and the join takes 3.
    assert ([len(item) for item in span.plan], [len(path) for path in span.paths]) == ([23], [24 + 36])


@pytest.mark.parametrize("plan", [{}, {"plan": False}, {"plan": True}])
@pytest.mark.parametrize("seed", range(150))
def test_any_choices_give_a_well_formed_trace_whose_bans_replay(seed, plan):
    rng = random.Random(seed)
    draft = start(
        **plan,
        join=rng.choice(["merge", "reencode"]),
        paths=rng.randint(1, 16) if seed % 2 else rng.randint(1, 2),
        max_tokens=rng.randint(1, 400),
        min_tokens=rng.choice([0, 150]),
        max_blocks=rng.randint(0, 4),
    )
    while draft.open:
        branch = rng.choice(draft.open)
        bits = draft.allowed(branch)
        token = rng.choice(
            [WORD] * (seed % 5 * 8 + 1) + [token for token, bit in draft.grammar.needs.items() if bit & bits]
        )
        draft.push(branch, token, float(bits))
    trace = trace_of(draft)
    assert len(trace.ids) <= draft.sampling.max_tokens
    assert len(trace.spans) <= draft.sampling.max_blocks
    for span in trace.spans:
        assert len(span.paths) == (len(span.plan) or draft.sampling.paths) <= draft.sampling.paths
        assert bool(span.plan) == draft.sampling.plan
    states = draft.grammar.states(trace.ids)
    assert all(
        logprob is None for state, logprob in zip(states, trace.logprobs, strict=True) if state not in FREE_STATES
    )
    assert scoring.as_sampled(trace).allowed == [bits for bits in trace.logprobs if bits is not None]


def test_a_stored_trace_has_the_promised_fields_and_comes_back_whole(tmp_path):
    trace = trace_of(one_block("reencode"))
    path = tmp_path / "traces.jsonl"
    files.write_lines(path, [trace.to_row()])
    promised = "version id sample problem answer text join sampling prompt_ids ids logprobs finish total_tokens"
    assert {*promised.split(), "critical_tokens"} <= json.loads(path.read_text()).keys()
    with path.open("a") as file:
        file.write('{"torn')
    assert list(read_traces(path)) == [trace]
    with pytest.raises(AnabranchError, match="Upgrade"):
        Trace.from_row(trace.to_row() | {"version": 99})
