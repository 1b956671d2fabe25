import json
import random

import pytest

from anabranch import AnabranchError, Sampling, Trace, files, read_traces, scoring
from anabranch.draft import Draft
from anabranch.grammar import ALLOW_END, ALLOW_FORK, FREE_STATES, Grammar
from anabranch.graph import Segment

PARALLEL, PARALLEL_END, PATH, PATH_END, SUMMARY, SUMMARY_END = TAGS = (10, 11, 12, 13, 14, 15)
END, NEWLINE, WORD = 9, 8, 1
GRAMMAR = Grammar(TAGS, (END,), (NEWLINE,))


def start(**settings):
    return Draft(Segment([2, 3]), 4, GRAMMAR, Sampling(**settings))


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
        grammar=GRAMMAR,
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


@pytest.mark.parametrize("seed", range(200))
def test_any_choices_give_a_well_formed_trace_whose_bans_replay(seed):
    rng = random.Random(seed)
    draft = start(
        join=rng.choice(["merge", "reencode"]),
        paths=rng.randint(1, 16) if seed % 2 else rng.randint(1, 2),
        max_tokens=rng.randint(1, 400),
        min_tokens=rng.choice([0, 150]),
        max_blocks=rng.randint(0, 4),
    )
    while draft.open:
        branch = rng.choice(draft.open)
        bits = draft.allowed(branch)
        token = rng.choice([WORD] * 15 + [token for token, bit in GRAMMAR.needs.items() if bit & bits])
        draft.push(branch, token, float(bits))
    trace = trace_of(draft)
    assert len(trace.ids) <= draft.sampling.max_tokens
    assert len(trace.spans) <= draft.sampling.max_blocks
    assert all(len(span.paths) == draft.sampling.paths for span in trace.spans)
    states = GRAMMAR.states(trace.ids)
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
