"""One response's dealings with its tools and its environment. Only the branch that made a call waits for it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from anabranch.core.calls import Call, CallError, Fault
from anabranch.core.grammar import ALLOW_CALL, ALLOW_CALL_END, ALLOW_END, CALL, CALL_END
from anabranch.core.problem import Problem
from anabranch.core.response import Branch, ResponseBuilder, Steps
from anabranch.core.settings import suggest
from anabranch.core.structure import TokenRole
from anabranch.functions.calling import FunctionError, as_python, failure_of, is_number
from anabranch.functions.isolation import copied
from anabranch.functions.time_limits import Job, Overdue
from anabranch.tokenizer import thinking
from anabranch.tokenizer.call_syntax import Asked
from anabranch.tokenizer.chat_template import MARK
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.tools.environment import new_instance
from anabranch.tools.results import cut, insert, room_for
from anabranch.tools.toolbox import Toolbox

_NO_CALLS_LEFT = "Error: No more calls are allowed. Go on without them."
_LONGEST_ERROR = 300
_ROOM_FOR_A_CALL = 8


class Episode:
    """The `Outside` of a response. What it inserts never depends on which call happened to return first."""

    def __init__(self, problem: Problem, tokenizer: Tokenizer, chat_arguments: Mapping[str, Any]) -> None:
        self.reward: float | None = None
        self.handed_back: list[Asked] = []
        """The calls that the response ended with, for a server's client to answer."""
        self._toolbox: Toolbox = problem.toolbox
        self._where = f"on problem {problem.id}"
        self._tokenizer = tokenizer
        self._syntax = tokenizer.call_syntax if self._toolbox.schemas else None
        self._chat_arguments = chat_arguments
        self._instance: Any = None
        self._calls: list[tuple[tuple[int, bool, int], Call]] = []

    @property
    def calls(self) -> list[Call]:
        """In reading order."""
        return [call for _, call in sorted(self._calls, key=lambda placed: placed[0])]

    def turn(
        self, response: ResponseBuilder, branch: Branch, role: TokenRole, allowed: int, limit: int, end: int
    ) -> Steps:
        grammar, start = response.grammar, len(branch.ids)
        has_tools = self._syntax and (role.part == "main" or self._toolbox.functions or self._toolbox.methods)
        if has_tools and branch.calls_left and start < end - _ROOM_FOR_A_CALL:
            if grammar.calls:
                allowed |= ALLOW_CALL
            elif role.part != "main":  # A template's calls end with the end token.
                allowed |= ALLOW_END
            limit = min(limit, end - _ROOM_FOR_A_CALL)
        yield from branch.sample(role, allowed, limit)
        if grammar.tag_of.get(branch.ids[-1]) == CALL:
            yield from branch.sample(role, ALLOW_CALL_END, end - 1)
            if grammar.tag_of.get(branch.ids[-1]) != CALL_END:
                branch.insert([grammar.id_of(CALL_END)], role)
                return "length"
        elif branch.ids[-1] not in grammar.ends:
            return None
        text = self._tokenizer.decode(_this_turn(branch))
        if self._syntax and (asked := self._syntax.read(text, self._toolbox.schemas)):
            return (yield from self._answer(response, branch, asked, end))
        if role.part == "main":
            return (yield from self._reply(branch, end))
        return "stop"

    def close(self, trunk: Branch) -> Steps:
        if self._toolbox.has_reward:
            instance = yield from self._started(trunk)
            reward = as_python((yield from self._required(trunk, instance.get_reward, "get_reward")))
            if not is_number(reward):
                raise FunctionError(
                    f"The environment's get_reward returned {reward!r:.80} {self._where}, not a number."
                )
            self.reward = float(reward)

    def _answer(self, response: ResponseBuilder, branch: Branch, asked: list[Asked], end: int) -> Steps:
        """Make a round of calls, and insert their results."""
        assert self._syntax is not None
        role = branch.upcoming.role
        theirs = [call for call in asked if call.name in self._toolbox.handed_back and not call.error]
        if theirs and role.part == "main":
            self.handed_back = theirs
            return "stop"
        frame = partial(self._syntax.frame, asked, chat_arguments=self._chat_arguments)
        if (room := room_for(frame, len(asked), end - len(branch.ids))) is None:
            return "length"
        made = asked[: branch.calls_left]
        branch.calls_left -= len(made)
        branch.call_rounds += bool(made)
        jobs = yield from self._run(response, branch, made)
        outcomes = [self._outcome(job) for job in jobs]
        texts = [text for text, _ in outcomes] + [_NO_CALLS_LEFT] * (len(asked) - len(made))
        results = insert(branch, frame, texts, room, self._tokenizer)
        for call, job, (text, fault), result in zip(made, jobs, outcomes, results, strict=False):
            recorded = Call(
                name=call.name,
                arguments=call.arguments,
                result=result,
                seconds=job.seconds,
                block=role.block,
                path=role.path,
                round=branch.call_rounds,
                fault=fault,
                error=fault and cut(text, _LONGEST_ERROR),
            )
            self._calls.append(((role.block, role.part != "path", role.path), recorded))
        return None

    def _run(self, response: ResponseBuilder, branch: Branch, asked: Sequence[Asked]) -> Steps:
        """Plain tools all start at once. The environment's run one at a time, in an order that no clock decides."""

        def is_first() -> bool:
            return all(
                (len(branch.ids), branch.path) <= (len(each.ids), each.path) for each in response.unfinished_paths
            )

        methods, functions = self._toolbox.methods, self._toolbox.functions
        jobs = [None if call.name in methods else self._job(functions.get(call.name), call) for call in asked]
        for index, call in enumerate(asked):
            if call.name in methods:
                yield from branch.wait(is_first)
                jobs[index] = job = self._job(getattr((yield from self._started(branch)), call.name), call)
                yield from branch.wait(job.is_over)
        for each in filter(None, jobs):
            yield from branch.wait(each.is_over)
        return jobs

    def _job(self, function: Callable[..., Any] | None, call: Asked) -> Job:
        def work() -> Any:
            if call.error or function is None:
                raise CallError(call.error or self._unknown(call.name))
            try:
                inspect.signature(function).bind(**call.arguments)
            except TypeError as error:
                raise CallError(f"The arguments do not fit {call.name}: {error}.") from None
            return function(**copied(call.arguments))

        return Job(work, self._toolbox.timeout, then=str)

    def _unknown(self, name: str) -> str:
        if name in self._toolbox.handed_back:
            return f"{name} can be called only outside a block."
        return f"There is no tool '{name[:60]}'. {suggest(name[:60], self._toolbox.names)}"

    def _outcome(self, job: Job) -> tuple[str, Fault | None]:
        try:
            return job.result(), None
        except CallError as error:
            return f"Error: {error}", "malformed"
        except Overdue:
            return f"Error: The call took more than {self._toolbox.timeout:g} seconds.", "timeout"
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}", "raised"

    def _reply(self, trunk: Branch, end: int) -> Steps:
        """In a dialogue, the environment answers what the model has said, without its thinking or its calls."""
        if not (self._toolbox.environment and hasattr((yield from self._started(trunk)), "get_reply")):
            return "stop"
        _, said = thinking.split(self._tokenizer.decode(trunk.ids[_after_last_result(trunk) :]), {})
        reply = yield from self._required(trunk, partial(self._instance.get_reply, said), "get_reply")
        if reply is None:
            return "stop"

        def frame(texts: Sequence[str]) -> list[int]:
            turns = [{"role": "user", "content": texts[0]}]
            return self._tokenizer.encode_after({"role": "assistant", "content": MARK}, turns, self._chat_arguments)

        if (room := room_for(frame, 1, end - len(trunk.ids))) is None:
            return "length"
        insert(trunk, frame, [str(reply)], room, self._tokenizer)
        return None

    def _started(self, branch: Branch) -> Steps:
        """Return the environment's instance, which is made when it is first needed."""
        if self._instance is None:
            self._instance = yield from self._required(branch, partial(new_instance, self._toolbox), "reset")
        return self._instance

    def _required(self, branch: Branch, work: Callable[[], Any], name: str) -> Steps:
        """Return the result of a method that is no tool. If it fails, so does the run."""
        job = Job(work, self._toolbox.timeout)
        yield from branch.wait(job.is_over)
        try:
            return job.result()
        except Overdue:
            limit = f"tool_timeout = {self._toolbox.timeout:g} s"
            raise FunctionError(f"The environment's {name} took more than {limit} {self._where}.") from None
        except FunctionError:
            raise
        except Exception as error:
            raise FunctionError(f"The environment's {name} {failure_of(error, self._where)}") from error


def _this_turn(branch: Branch) -> list[int]:
    """The tokens that the model has written in a row, in its present part."""
    records, start = branch.records, len(branch.ids)
    while start and records[start - 1].source == "model" and records[start - 1].role == records[-1].role:
        start -= 1
    return branch.ids[start:]


def _after_last_result(trunk: Branch) -> int:
    return max((index + 1 for index, record in enumerate(trunk.records) if record.source == "outside"), default=0)
