"""A trace: one response, with all that is needed to score it again exactly as it was sampled."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

from anabranch.core import markup
from anabranch.core.calls import Call
from anabranch.core.decision import Decision
from anabranch.core.grammar import PLAN, FormatError, Grammar
from anabranch.core.migration import graph_of_version_1
from anabranch.core.problem import Problem
from anabranch.core.settings import Join, Sampling
from anabranch.core.structure import BlockSpan, Limit, Structure, TokenRole
from anabranch.errors import AnabranchError, check_version

VERSION = 2

_STORED_IF_SET = ("reward_parts", "advantage", "confidence", "decision", "usage", "environment_reward")

LogprobKind = Literal["tempered", "raw", "narrowed"]


@dataclass(frozen=True)
class Provenance:
    """The server that sampled a remote trace."""

    server: str
    """`vllm`, `sglang` or `llama.cpp`."""
    logprobs: LogprobKind
    """`tempered` as in a local trace, `raw` before bans and temperature, or `narrowed` after top-k and top-p too."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One response to one problem."""

    id: str
    """The problem's id."""
    sample: int
    problem: str
    answer: str | None
    text: str
    """The response in reading order, with its tags and without end or padding tokens.

    What came from the outside stands between `<Result>` and `</Result>`, in whatever form the model read it.
    """
    sampling: Sampling
    prompt_ids: list[int]
    ids: list[int]
    """The response in reading order, with its end token."""
    logprobs: list[float | None]
    """One for each id, after bans and temperature and before penalties, top-k and top-p. None if not sampled.

    For a remote trace, these come from the server, and `remote.logprobs` says where in sampling they were taken.
    """
    finish: Literal["stop", "length"]
    grammar: Grammar
    graph: Structure
    """The segments that `ids` lie in, and each token's role, source and bans. Scoring reads only this."""
    prefill: str = ""
    """A thinking tag that the chat template left open, and so belongs in front of `text`."""
    tag_names: dict[str, str] = field(default_factory=dict)
    """The names that the prompt gave to the `think` and `answer` tags, if it renamed them."""
    remote: Provenance | None = None
    """This is set if another server sampled the response, which is then neither exact nor repeatable."""
    benchmark: str | None = None
    extracted: str | None = None
    verdict: str | None = None
    """`correct`, `wrong`, `no_answer` or `timeout`, once graded."""
    reward: float | None = None
    reward_parts: dict[str, float] | None = None
    """The named numbers that the reward function returned, if it returned a dict."""
    advantage: float | list[float | None] | None = None
    """What GRPO trains on: one number, or one for each id, with None for those that were not sampled."""
    confidence: float | None = None
    """How sure the model was where it was least sure. Only the strategy `confidence` measures it."""
    decision: Decision | None = None
    """This is set if a strategy chose the response. The two counts of tokens then cover all of its candidates."""
    usage: dict[str, int] | None = None
    """An endpoint gives no ids, but may count `completion_tokens`, and ours `critical_tokens` and `cut_paths` too."""
    calls: list[Call] = field(default_factory=list)
    """The calls of tools, in reading order."""
    environment_reward: float | None = None
    """What the environment's `get_reward` returned."""

    @property
    def join(self) -> Join:
        return self.sampling.join

    @property
    def correct(self) -> bool:
        return self.verdict == "correct"

    @property
    def timed_out(self) -> bool:
        """Whether a tool took too long. That is not the model's fault, so such a response is not trained on."""
        return any(call.fault == "timeout" for call in self.calls)

    @property
    def call_rounds(self) -> int:
        """How many times the response must wait for tools, one wait after another."""
        return max((call.round for call in self.calls), default=0)

    @property
    def has_results(self) -> bool:
        return any(run.record.source == "outside" for run in self.graph.runs)

    @property
    def sampled_logprobs(self) -> list[float]:
        """Those of the tokens that the model wrote."""
        return [logprob for logprob in self.logprobs if logprob is not None]

    @property
    def sampled_advantages(self) -> list[float]:
        if isinstance(self.advantage, list):
            return [each for each in self.advantage if each is not None]
        return [self.advantage or 0.0] * len(self.sampled_logprobs)

    @property
    def spans(self) -> tuple[BlockSpan, ...]:
        """Where each block lies among `ids`."""
        return self.graph.spans

    @property
    def token_roles(self) -> list[TokenRole]:
        """For each of `ids`, the part, block and path that it belongs to."""
        return [record.role for record in self.graph.records]

    @property
    def parts(self) -> list[str | markup.Block]:
        """Main-chain text and blocks, in reading order."""
        if self.ids:
            return markup.parse(self.text, plans=self.grammar.can_plan) if self.spans else [self.text]
        try:
            return markup.parse(self.text, plans=PLAN in self.text)
        except FormatError:
            return [self.text]

    @property
    def blocks(self) -> list[markup.Block]:
        return [part for part in self.parts if isinstance(part, markup.Block)]

    @property
    def total_tokens(self) -> int:
        """This is 0 only where the number is unknown, as for a text from elsewhere. It is then stored as null."""
        if self.decision:
            return self.decision.total_tokens
        return self.usage["completion_tokens"] if self.usage else len(self.ids)

    @property
    def critical_tokens(self) -> int:
        """How many tokens must be written one after another. Of each block's paths, only the longest counts."""
        if self.decision:
            return self.decision.critical_tokens
        if self.usage:
            return self.usage.get("critical_tokens", self.total_tokens)
        return len(self.ids) - self.graph.off_critical_path(len(self.ids))

    @property
    def cut_paths(self) -> int:
        """How many paths the runtime closed for lack of room."""
        return self.usage.get("cut_paths", 0) if self.usage else len(self.cuts)

    @property
    def cuts(self) -> dict[tuple[int, int], Limit]:
        """The limit that closed each cut path, by the numbers of its block and of the path."""
        return {(each.role.block, each.role.path): each.cut for _, each in self.graph.runs if each.cut}

    def _repr_html_(self) -> str:
        """A notebook shows a trace as a report does."""
        from anabranch.report.responses import notebook_html

        return notebook_html(self)

    @classmethod
    def of_text(cls, text: str, problem: Problem) -> Self:
        """A response that was written elsewhere, such as a teacher's or a row's. It has no ids."""
        return cls(
            id=problem.id,
            sample=0,
            problem=problem.text,
            answer=problem.answer,
            text=text,
            sampling=Sampling(),
            prompt_ids=[],
            ids=[],
            logprobs=[],
            finish="stop",
            grammar=Grammar((), (), ()),
            graph=Structure(),
            benchmark=problem.benchmark,
        )

    def to_row(self, problem: Problem | None = None) -> dict[str, Any]:
        """The trace as a line of a traces file. With its `problem`, it keeps any earlier turns and other columns."""
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        stored = {name: value for name, value in stored.items() if value is not None or name not in _STORED_IF_SET}
        if calls := stored.pop("calls"):
            stored["calls"] = [call.to_row() for call in calls]
        if self.decision:
            stored["decision"] = self.decision.to_row()
        if problem and problem.extra:
            stored["extra"] = dict(problem.extra)
        if problem and len(problem.messages or ()) > 1:
            stored["messages"] = problem.messages
        sampling = self.sampling.model_dump(exclude_unset=not self.ids)  # An endpoint has defaults of its own.
        return {"version": VERSION, **stored} | {
            "sampling": sampling,
            "grammar": {name: ids for name, ids in asdict(self.grammar).items() if ids or name != "calls"},
            "graph": self.graph.to_rows(),
            "remote": self.remote and asdict(self.remote),
            "join": sampling.get("join"),
            "cut_paths": self.cut_paths,
            "total_tokens": self.total_tokens or None,
            "critical_tokens": self.critical_tokens or None,
        }

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        check_version(row.get("version"), VERSION, "A trace")
        try:
            stored = {each.name: row[each.name] for each in fields(cls) if each.name in row}
            stored["sampling"] = Sampling.parse(row["sampling"], "sampling")
            stored["grammar"] = Grammar(**{name: tuple(ids or ()) for name, ids in row["grammar"].items()})
            if row["version"] == 1:
                stored["graph"] = graph_of_version_1(stored["grammar"], stored["sampling"], row["ids"], row["logprobs"])
            else:
                stored["graph"] = Structure.from_rows(row["graph"])
            stored["calls"] = [Call.from_row(call) for call in row.get("calls") or ()]
            if remote := row.get("remote"):
                stored["remote"] = Provenance(remote["server"], remote["logprobs"])
            if row.get("decision"):
                stored["decision"] = Decision.from_row(row["decision"])
            return cls(**stored)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise AnabranchError(f"The trace of problem {row.get('id')} is incomplete or damaged: {error}") from None
