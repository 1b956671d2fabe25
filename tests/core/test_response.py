import json
import random
from dataclasses import replace

import pytest

from anabranch import AnabranchError, Sampling, Trace, read_traces
from anabranch.core import scoring
from anabranch.core.grammar import ALLOW_END, ALLOW_FORK, ALLOW_NEXT, ALLOW_PLAN_END, Grammar
from anabranch.core.graph import Segment
from anabranch.core.response import ResponseBuilder
from anabranch.core.structure import Structure
from anabranch.storage import files

PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END = TAGS = (10, 11, 12, 13, 14, 15)
END, NEWLINE, WORD = 9, 8, 1
GRAMMAR = Grammar(TAGS, (END,), (NEWLINE,))
PLAN, NEXT, PLAN_END = 16, 17, 18
PLANNING = Grammar((*TAGS, PLAN, NEXT, PLAN_END), (END,), (NEWLINE,))


def start(**settings):
    return ResponseBuilder(Segment([2, 3]), 4, PLANNING if "plan" in settings else GRAMMAR, Sampling(**settings))


def trace_of(response):
    return Trace(
        id="p",
        sample=0,
        problem="",
        answer=None,
        text="",
        sampling=response.sampling,
        prompt_ids=[2, 3, 4],
        ids=response.trunk.ids,
        logprobs=response.trunk.logprobs,
        finish=response.finish,
        grammar=response.grammar,
        graph=Structure.of(response.trunk.records),
    )


def one_block(join):
    response = start(join=join, paths=3)
    response.push(response.trunk, PARALLEL, -1.0)
    for words, path in zip((1, 4, 2), list(response.open), strict=True):
        for token in [WORD] * words + [PATH_END]:
            response.push(path, token, -1.0)
    return response


def test_after_a_merge_positions_go_on_from_the_longest_path():
    _, main, *paths, joined = one_block("merge").segments
    fork = main.start + len(main.ids) - 1
    assert [path.start for path in paths] == [fork + 1] * 3
    assert joined.start == fork + 6 + 1
    assert joined.ids == [PARALLEL_END, NEWLINE, SUMMARY]


def test_after_a_reencode_the_trunk_is_the_flat_text():
    response = one_block("reencode")
    assert [token for segment in response.segments for token in segment.ids] == [2, 3, 4, *response.trunk.ids]
    assert response.segments[-1].start == 3 + 1 + 3


def test_only_the_longest_path_is_critical():
    response = one_block("merge")
    for token in (SUMMARY_END, END):
        response.push(response.trunk, token, -1.0)
    trace = trace_of(response)
    assert (trace.total_tokens, trace.critical_tokens, trace.finish) == (19, 12, "stop")


def test_budgets_of_a_model_that_never_closes_anything():
    response = start(max_tokens=101, paths=2, fork="always")
    while response.open:
        response.push(response.open[0], WORD, -1.0)
    trace = trace_of(response)
    # 100 are left; 25 are reserved, the join takes 3, and the summary gets half of the reserve.
    assert [len(path) for path in trace.spans[0].paths] == [36, 36]
    assert trace.ids.index(SUMMARY_END) - trace.ids.index(SUMMARY) == 12
    assert (len(trace.ids), trace.finish) == (101, "length")
    assert [logprob is None for logprob in trace.logprobs] == [token != WORD for token in trace.ids]


@pytest.mark.parametrize("join", ["merge", "reencode"])
@pytest.mark.parametrize(
    ("settings", "path_tokens", "limit"),
    [
        ({"paths": 2}, 72, "max_critical_tokens"),
        ({"paths": 8}, 72, "max_critical_tokens"),
        ({"paths": 8, "max_tokens": 401}, 37, "max_tokens"),
    ],
)
def test_each_path_gets_the_whole_deadline_less_room_to_join_and_answer(settings, path_tokens, limit, join):
    response = start(max_critical_tokens=101, max_blocks=1, fork="always", join=join, **settings)
    while response.open:
        response.push(response.open[0], WORD, -1.0)
    trace = trace_of(response)
    assert [len(path) for path in trace.spans[0].paths] == [path_tokens] * settings["paths"]
    assert (trace.critical_tokens, trace.finish, trace.cut_paths) == (101, "length", settings["paths"])
    assert set(trace.cuts.values()) == {limit}


def test_a_path_that_closes_itself_is_not_cut():
    assert trace_of(one_block("merge")).cut_paths == 0


@pytest.mark.parametrize(
    ("settings", "may_fork"),
    [
        ({"max_tokens": 26}, True),
        ({"max_tokens": 25}, False),
        ({"max_critical_tokens": 15, "paths": 16}, True),
        ({"max_critical_tokens": 14}, False),
        ({"max_blocks": 0}, False),
        ({"fork": "never"}, False),
    ],
)
def test_a_fork_needs_a_block_and_room_for_it(settings, may_fork):
    response = start(**settings)
    assert response.trunk.upcoming.allowed == ALLOW_END | ALLOW_FORK * may_fork


def test_a_plan_opens_a_path_for_each_item_and_starts_it_with_a_copy():
    response = start(plan=True, paths=8, fork="always")
    for token in (1, NEXT, 2, 3, NEXT, PLAN_END):
        response.push(response.trunk, token, -1.0)
    assert response.trunk.ids == [PARALLEL, PLAN, 1, NEXT, 2, 3, NEXT, PLAN_END]
    assert [path.ids for path in response.open] == [[PATH, 1, NEWLINE], [PATH, 2, 3, NEWLINE], [PATH, NEWLINE]]
    assert {logprob for path in response.open for logprob in path.logprobs} == {None}
    assert {path.segment.start for path in response.open} == {3 + 8}


@pytest.mark.parametrize("limit", [{"paths": 2}, {"paths": 16, "max_tokens": 60}])
def test_a_plan_stops_at_the_most_paths_that_are_allowed_or_fit(limit):
    response = start(plan=True, fork="always", **limit)
    assert response.trunk.upcoming.allowed == ALLOW_NEXT | ALLOW_PLAN_END
    response.push(response.trunk, NEXT, -1.0)
    assert response.trunk.upcoming.allowed == ALLOW_PLAN_END


def test_budgets_of_a_planner_that_never_closes_anything():
    response = start(plan=True, max_tokens=101, paths=2, fork="always")
    while response.open:
        response.push(response.open[0], WORD, -1.0)
    (span,) = trace_of(response).spans
    # The plan takes 25 of the 100 left, and its copy 24. Of the other 51, 12 are reserved and the join takes 3.
    assert (span.paths[0].start - span.start - 1, [len(path) for path in span.paths]) == (25, [24 + 36])


@pytest.mark.parametrize("plan", [{}, {"plan": False}, {"plan": True}])
@pytest.mark.parametrize("seed", range(150))
@pytest.mark.parametrize("has_deadline", [False, True])
def test_any_choices_give_a_well_formed_trace_within_its_limits_that_records_its_bans(seed, plan, has_deadline):
    rng = random.Random(seed)
    response = start(
        **plan,
        join=rng.choice(["merge", "reencode"]),
        paths=rng.randint(1, 16) if seed % 2 else rng.randint(1, 2),
        max_tokens=rng.randint(1, 400),
        min_tokens=rng.choice([0, 150]),
        max_blocks=rng.randint(0, 4),
        max_critical_tokens=rng.randint(1, 250) if has_deadline else None,
    )
    while response.open:
        branch = rng.choice(response.open)
        bits = branch.upcoming.allowed
        token = rng.choice(
            [WORD] * (seed % 5 * 8 + 1) + [token for token, bit in response.grammar.needs.items() if bit & bits]
        )
        response.push(branch, token, float(bits))
    trace = trace_of(response)
    assert len(trace.ids) <= response.sampling.max_tokens
    assert trace.critical_tokens == response.lengths.critical <= (response.sampling.max_critical_tokens or 400)
    assert trace.ids.count(PARALLEL) == trace.ids.count(SUMMARY_END) and trace.ids[-1] != SUMMARY_END
    assert len(trace.spans) <= response.sampling.max_blocks
    for block, span in enumerate(trace.spans, 1):
        items = {role.path for role in trace.token_roles if (role.part, role.block) == ("plan", block)}
        assert len(span.paths) == (len(items) or response.sampling.paths) <= response.sampling.paths
        assert bool(items) == response.sampling.plan
        assert trace.ids[span.start] == PARALLEL
    for role, logprob in zip(trace.token_roles, trace.logprobs, strict=True):
        assert role.part or logprob is None
    assert all(trace.logprobs[i] is None for i, token in enumerate(trace.ids) if token in (PLAN, PATH, SUMMARY))
    assert scoring.as_sampled(trace).allowed == [bits for bits in trace.logprobs if bits is not None]
    assert Trace.from_row(json.loads(json.dumps(trace.to_row()))) == trace
    migrated = Trace.from_row({key: value for key, value in trace.to_row().items() if key != "graph"} | {"version": 1})
    assert (migrated.token_roles, migrated.spans, migrated.cuts) == (trace.token_roles, trace.spans, trace.cuts)
    if not (response.sampling.plan and has_deadline):  # There, rounding let version 1 lift the ban on forks again.
        assert migrated == trace


def test_a_branch_that_waits_neither_ends_the_response_nor_joins_its_block():
    response = start(fork="always")
    waiting, other = response.open
    limit, waiting.limit = waiting.limit, 0
    response.push(other, PATH_END, -1.0)
    assert (response.open, response.finished, response.paths) == ([], False, [waiting, other])
    waiting.limit = limit
    response.push(waiting, PATH_END, -1.0)
    assert response.open == [response.trunk]


def test_scoring_reads_the_record_and_neither_the_tags_nor_the_budget():
    trace = trace_of(one_block("reencode"))
    blind = replace(trace, grammar=Grammar((), (), ()), sampling=Sampling(join="reencode", max_tokens=1, fork="never"))
    for make in (scoring.as_sampled, scoring.as_demonstration, scoring.as_offline):
        ours, theirs = make(trace), make(blind)
        assert (ours.predictors, ours.labels, ours.allowed) == (theirs.predictors, theirs.labels, theirs.allowed)
        assert [(each.ids, each.start) for each in ours.body] == [(each.ids, each.start) for each in theirs.body]


def test_a_trace_whose_ids_were_replaced_is_not_scored():
    trace = trace_of(one_block("merge"))
    with pytest.raises(AnabranchError, match="only with the ids that it was made with"):
        scoring.as_sampled(replace(trace, ids=trace.ids[:-1]))


def test_the_stored_graph_does_not_grow_with_the_text():
    response = start(max_tokens=5000, fork="always", max_blocks=1)
    while response.open:
        response.push(response.open[0], WORD, -1.0)
    assert len(json.dumps(trace_of(response).to_row()["graph"])) < 600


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
