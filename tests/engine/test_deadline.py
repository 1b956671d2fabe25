"""The deadline, stop strings and cut paths, as a user of `generate` and `evaluate` meets them."""

import json

import pytest
import torch

import anabranch
import tiny
from anabranch import AnabranchError, Sampling
from anabranch.cli import display
from anabranch.cli.main import main


@pytest.mark.parametrize("join", ["merge", "reencode"])
@pytest.mark.parametrize("plan", [False, True])
def test_traces_keep_to_the_deadline_and_score_as_they_were_sampled(join, plan):
    model = tiny.model(plan=plan)
    asked = tiny.requests(
        model, join=join, paths=4, fork="always", max_tokens=400, max_critical_tokens=90, min_tokens=400
    )
    traces = tiny.sample(model, asked)
    assert {trace.critical_tokens for trace in traces} == {90} and max(trace.total_tokens for trace in traces) > 90
    assert any(len(trace.spans) > 1 for trace in traces)
    for trace, logprobs in zip(traces, anabranch.score(model, traces), strict=True):
        torch.testing.assert_close(logprobs, tiny.sampled_logprobs(trace), atol=1e-4, rtol=0)


def main_chain(trace):
    return [part for part in trace.parts if isinstance(part, str)]


@pytest.mark.parametrize("stop", [["1"], ["12", "+ ", "3="]])
def test_a_stop_string_ends_the_response_where_the_main_chain_first_writes_it(stop):
    model = tiny.model()
    whole, stopped = (tiny.sample(model, tiny.requests(model, 8, 8, fork="always", stop=each)) for each in ([], stop))
    for trace, unstopped in zip(stopped, whole, strict=True):
        assert trace.ids == unstopped.ids[: len(trace.ids)] and trace.blocks
        found = sum(text.count(each) for text in main_chain(trace) for each in stop)
        assert found == any(each in text for text in main_chain(unstopped) for each in stop)
        assert (trace.text.endswith(tuple(stop)) and trace.finish == "stop") if found else trace.ids == unstopped.ids
    assert any(each in trace.blocks[0].paths[0] for trace in stopped for each in stop)
    assert any(trace.ids != unstopped.ids for trace, unstopped in zip(stopped, whole, strict=True))


def test_a_stop_string_waits_for_min_tokens():
    model = tiny.model()
    traces = tiny.sample(model, tiny.requests(model, fork="never", stop=list("0123456789"), min_tokens=20))
    assert all(20 <= trace.total_tokens < 40 for trace in traces)


def test_settings_without_a_deadline_or_stops_are_stored_as_before():
    assert not {"max_critical_tokens", "stop"} & Sampling().model_dump().keys()
    assert Sampling(stop="x").stop == ["x"]
    with pytest.raises(AnabranchError, match="stop"):
        Sampling.parse({"stop": [""]})


@pytest.mark.parametrize(("limit", "value"), [("max_tokens", 40), ("max_critical_tokens", 16)])
def test_cut_paths_are_counted_shown_and_explained(caplog, capsys, tmp_path, limit, value):
    sampling = Sampling(fork="always", paths=3, max_blocks=1, **{limit: value})
    done = anabranch.evaluate(tiny.model(), tiny.problems(4), sampling=sampling, out=tmp_path)
    cut = sum(trace.cut_paths for trace in done.traces)
    assert 0 < cut < 12 and done.average.cut_paths == cut / 4
    assert f"{cut} of 12 paths ran out of room and were cut. Raise {limit} from {value}" in caplog.text
    for trace in done.traces:
        display.show_trace(trace)
    assert capsys.readouterr().out.count("(cut)") == cut
    assert anabranch.write_report(tmp_path).read_text().count(f"cut by {limit}") == cut


@pytest.mark.parametrize(("limit", "value"), [("max_tokens", 120), ("max_critical_tokens", 12)])
def test_no_room_to_fork_names_the_setting_to_raise(caplog, limit, value):
    sampling = Sampling(paths=12 if limit == "max_tokens" else 2, **{limit: value})
    complaint = f"{limit} = {value} leaves no room to fork"
    (trace,) = anabranch.generate(tiny.model(), "1", sampling=sampling)
    assert not trace.blocks and complaint in caplog.text
    with pytest.raises(AnabranchError, match=complaint):
        anabranch.generate(tiny.model(), "1", sampling=sampling.replace(fork="always"))


def test_the_command_takes_a_deadline_and_stop_strings(tmp_path, capsys):
    tiny.model().save(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(f"generate 1 --model {tmp_path} --json --max-critical-tokens 30 --stop abc --stop def".split())
    row = json.loads(capsys.readouterr().out)
    assert (row["sampling"]["max_critical_tokens"], row["sampling"]["stop"]) == (30, ["abc", "def"])
    assert row["critical_tokens"] <= 30 and "cut_paths" in row
