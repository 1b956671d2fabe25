"""Environments in TRL's form."""

import random
import time

import pytest

import anabranch
import callers
import forked
from anabranch import AnabranchError, EngineSettings
from callers import writing

pytestmark = pytest.mark.usefixtures("no_reports")
SMALL = EngineSettings(pool_tokens=4000)


class Tally:
    """Its results depend on the order of its calls, and its task on a draw that the prompt does not show."""

    def reset(self, **row):
        self.secret, self.seen = random.randrange(10**6), []
        return "q1"

    def look(self, n: int) -> int:
        time.sleep(random.SystemRandom().random() / 200)
        self.seen.append(n)
        return len(self.seen)

    def get_reward(self):
        return self.secret + len(self.seen) / 100


class Quiz:
    def reset(self, word, **row):
        self.word, self.said = word, []
        return f" Say {word}."

    async def get_reply(self, text):
        self.said.append(text)
        return None if text == self.word else "No.<|im_end|>"

    async def get_reward(self):
        return 1 / len(self.said)


def test_each_response_has_its_own_instance_and_a_group_shares_its_task(caller):
    traces = anabranch.generate(caller, data=[{}] * 3, environment=Tally, samples=4)
    secrets = [int(trace.environment_reward) for trace in traces]
    assert secrets == [secret for secret in secrets[::4] for _ in range(4)] and len(set(secrets)) == 3
    for trace in traces:
        results = sorted(int(call.result) for call in trace.calls if not call.fault)
        assert results == list(range(1, len(results) + 1)) and trace.problem == "q1"
    again = anabranch.generate(caller, data=[{}] * 3, environment=Tally, samples=4)
    assert [(each.ids, each.environment_reward) for each in again] == [
        (each.ids, each.environment_reward) for each in traces
    ]


def test_methods_run_by_position_and_then_by_path():
    call = "<Call>look(1)</Call>"
    with writing(model := callers.with_tags(), "<Parallel></Summary>", f"a b c{call}</Path>", *[f"{call}</Path>"] * 2):
        (trace,) = anabranch.generate(model, environment=Tally, paths=3, engine=SMALL)
    assert [(call.path, call.result) for call in trace.calls] == [(1, "3"), (2, "1"), (3, "2")]


def test_a_dialogue_goes_on_in_the_templates_own_turns():
    model = callers.with_tokenizer_of(callers.SMOLLM2)
    with writing(model, "dog<|im_end|>cat"):
        (trace,) = anabranch.generate(model, data=[{"prompt": "Hello.", "word": "cat"}], environment=Quiz, engine=SMALL)
    assert trace.problem == "Hello. Say cat." and trace.environment_reward == 0.5
    turns = "dog<|im_end|>\n<|im_start|>user\nNo.<|im_end|><|im_end|>\n<|im_start|>assistant\ncat<|im_end|>"
    assert model.tokenizer.decode_verbatim(trace.ids) == turns and trace.ids.count(model.tokenizer.grammar.ends[0]) == 3
    assert len(trace.sampled_logprobs) == 4


def test_a_stop_string_still_gets_the_reward():
    with writing(model := callers.with_tags(), "<Call>look(1)</Call>one two three"):
        (trace,) = anabranch.generate(model, environment=Tally, stop="two", engine=SMALL)
    assert trace.text.endswith("one two") and trace.environment_reward % 1 == pytest.approx(0.01)


def test_a_run_trains_on_its_reward_and_holds_out_other_draws(caller, tmp_path):
    stage = {"kind": "grpo", "data": [{}] * 20, "holdout": 0.3, "steps": 2, "batch": 4, "samples": 3, "lr": 1e-4}
    recipe = {
        "environment": f"{__file__}:Tally",
        "model": {"name": str(caller)},
        "stage": [stage | {"keep_rollouts": 4}],
    }
    done = anabranch.run(recipe, out=tmp_path)
    trained = [trace for file in tmp_path.glob("rollouts/grpo/*") for trace in anabranch.read_traces(file)]
    evaluated = list(anabranch.read_traces(tmp_path / "evals/grpo/traces.jsonl"))
    assert trained and all(trace.reward == trace.environment_reward for trace in trained + evaluated)
    assert not {int(trace.reward) for trace in trained} & {int(trace.reward) for trace in evaluated}
    assert done.results["grpo"][0].reward and max(row["logprob_gap"] for row in forked.metrics(tmp_path)) < 1e-4


def test_an_offline_stage_takes_its_verdicts_from_the_environment(caller, tmp_path):
    class Odd(Tally):
        def get_reward(self):
            return len(self.seen) % 2

    stage = {"kind": "offline", "data": [{}] * 4, "samples": 6, "steps": 2, "batch": 4, "lr": 1e-4}
    anabranch.run(
        {"environment": Odd, "grader": "environment", "model": {"name": str(caller)}, "stage": [stage]}, out=tmp_path
    )
    (kept,) = tmp_path.glob("offline/*/kept.jsonl")
    assert {(trace.environment_reward, trace.verdict) for trace in anabranch.read_traces(kept)} == {
        (1, "correct"),
        (0, "wrong"),
    }


def test_a_reward_that_is_named_is_added(caller):
    (trace,) = anabranch.evaluate(caller, [{}], environment=Tally, reward=lambda trace, problem: {"own": 2}).traces
    assert trace.reward_parts == {"own": 2, "environment": trace.environment_reward}
    assert trace.reward == 2 + trace.environment_reward


class Unrepeatable(Tally):
    def reset(self, **row):
        return str(random.SystemRandom().random())


class Silent(Tally):
    def reset(self, **row):
        pass


class Unrewarding(Tally):
    def get_reward(self):
        return 1 / 0


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (Unrepeatable, "must share a task"),
        (Silent, "reset returned none"),
        (Unrewarding, r"get_reward raised ZeroDivisionError(.|\n)*return 1 / 0"),
        (Quiz, "missing 1 required positional argument: 'word'"),
        (dict, "needs a method reset"),
    ],
)
def test_a_faulty_environment_is_named(caller, environment, message):
    with pytest.raises(AnabranchError, match=message):
        anabranch.generate(caller, environment=environment)
