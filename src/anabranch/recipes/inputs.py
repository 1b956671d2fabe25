"""What a recipe reads, and digests of it. Problems are loaded once; responses stream, since they may not fit."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from anabranch.core import progress
from anabranch.core.grammar import CALL_TAGS, tags_for
from anabranch.core.problem import Problem
from anabranch.data import Data, load_problems, stream_demonstrations
from anabranch.data.reader import Reader
from anabranch.data.sources import read_rows
from anabranch.evaluation.scorer import Scorer
from anabranch.functions.calling import TIMEOUT, UserFunction, digest_function, names_file
from anabranch.functions.user_files import import_file
from anabranch.grading.rewards import Reward, functions_of
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.identity import stored_identity
from anabranch.model.loading import load_tokenizer
from anabranch.recipes.recipe import FUNCTION_KEYS, Recipe
from anabranch.storage.identity import digest, digest_problems
from anabranch.storage.run_folder import BASE
from anabranch.tokenizer.templated import marked_stream
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.tools.environment import has_problems, posed
from anabranch.tools.settings import TOOL_KEYS, ToolSettings
from anabranch.tools.toolbox import Toolbox, equipped, load_toolbox
from anabranch.training.settings import FUNCTION_PARAMETERS, AnyStage, GrpoStage, OfflineStage, SftStage, Stage

Digests = dict[str, str]
"""A digest of the content behind each of some settings."""

_T = TypeVar("_T")
_EXAMPLES = 3
_LONGEST_EXAMPLE = 400


class Inputs:
    """Making one loads and checks the problems and the users' functions. The runs of a study share a `cache`."""

    def __init__(self, recipe: Recipe, cache: dict[str, Any] | None = None) -> None:
        self._recipe = recipe
        self._cache = {} if cache is None else cache
        self.graders = {stage.name: TraceGrader(recipe.grader_of(stage), _timeout(stage)) for stage in recipe.stage}
        rewards = {stage.name: Reward(stage.reward) for stage in recipe.stage if isinstance(stage, GrpoStage)}
        self._scorers = {_name(stage): Scorer(*recipe.scored_as(stage)) for stage in (None, *recipe.stage)}
        self.toolboxes = {stage.name: load_toolbox(recipe.tools_of(stage)) for stage in recipe.stage}
        self.evaluation_toolbox = toolbox = load_toolbox(recipe.evaluation_tools)
        # These are taken now, since a file may be edited, and a function's globals may change, while the run goes on.
        self._stage_functions = {stage.name: _stage_functions(recipe, stage) for stage in recipe.stage}
        self._eval_functions = {_name(stage): _eval_functions(recipe, stage) for stage in (None, *recipe.stage)}
        self.stages = {each.name: _with_functions_loaded(each, recipe.tools_of(each)) for each in recipe.stage}
        """The stages, with the functions themselves in place of their files' names, and the tools that they inherit."""

        self._eval_key = digest(recipe.evaluation.model_dump(exclude=set(FUNCTION_KEYS)), len(recipe.held_out))
        name = recipe.model.name
        self._tokenizer = self._once(partial(load_tokenizer, name), "tokenizer", name) if name else None
        benchmarks = self._once(
            partial(recipe.eval.load, False, recipe.held_out, toolbox), "benchmarks", *_key(toolbox)
        )
        self.benchmarks = {name: list(self._marked(problems.copy, name)) for name, problems in benchmarks.items()}
        self.evaluation_problems = [problem for problems in self.benchmarks.values() for problem in problems]
        self.problems: dict[str, list[Problem]] = {}
        """The problems of the stages that sample. The others train on their data's own responses."""
        for stage in recipe.stage:
            if not has_responses(recipe, stage):
                needs_verdict = stage.name not in rewards or rewards[stage.name].needs_verdict
                is_distilled = isinstance(stage, GrpoStage) and bool(stage.teacher)
                self.problems[stage.name] = self._load_problems(stage, needs_verdict and not is_distilled)

    def scorer(self, stage: Stage | None) -> Scorer:
        return self._scorers[_name(stage)]

    def tags(self, stage: Stage, tokenizer: Tokenizer) -> tuple[str, ...]:
        """Those that the model needs in a stage. It calls tools by tags unless its chat template has a way."""
        toolbox = self.toolboxes[stage.name]
        calls_by_tags = toolbox and toolbox.schemas and not tokenizer.template.has_tools
        return tags_for(self._recipe.sampling_of(stage)) + (CALL_TAGS if calls_by_tags else ())

    def rows(self, stage: Stage) -> Iterable[Problem]:
        if stage.name in self.problems:
            return self.problems[stage.name]
        data = self._recipe.training_data(stage)
        return self._marked(partial(stream_demonstrations, data, avoid=self.evaluation_problems), data.label, stage)

    def evaluates_raw_text(self) -> bool:
        """Whether some evaluation has a prompt that earlier releases templated twice, or sent without its BOS."""
        if (tokenizer := self._tokenizer) is None or not tokenizer.hf.chat_template:
            return False
        prompts = [self._recipe.evaluated_as(stage, tokenizer.grammar)[0] for stage in (None, *self._recipe.stage)]
        return any(
            tokenizer.lacks_bos(problem.text) if template == "raw" else problem.is_templated
            for template in {prompt.template for prompt in prompts}
            for problem in self.evaluation_problems
        )

    def examples(self) -> list[str]:
        """A few short evaluation problems, each of which can be asked by itself."""
        alone = (
            each.text for each in self.evaluation_problems if len(each.messages or ()) < 2 and not each.is_templated
        )
        return [text for text in dict.fromkeys(alone) if len(text) <= _LONGEST_EXAMPLE][:_EXAMPLES]

    def texts(self) -> Iterator[str]:
        """What a new tokenizer learns from."""
        scratch = self._recipe.model.scratch
        named = (
            [stream_demonstrations(data, avoid=self.evaluation_problems) for data in scratch.data] if scratch else []
        )
        for rows in named or map(self.rows, self._recipe.stage):
            for row in rows:
                yield from (row.text, row.response or "")

    def model_digests(self) -> Digests:
        """Of the model that the run starts from. The recipe's settings decide the rest of one from scratch."""
        model = self._recipe.model
        if model.name:
            return self._once(partial(stored_identity, model.name), "model", model.name)
        assert model.scratch is not None
        return {"scratch.data": digest(*map(self._digest_responses, model.scratch.data))}

    def stage_digests(self, stage: Stage) -> Digests:
        if stage.name in self.problems:
            data = digest_problems(self.problems[stage.name])
        else:
            data = self._digest_responses(self._recipe.training_data(stage))
        digests = {"data": data, **self._stage_functions[stage.name]}
        if toolbox := self.toolboxes[stage.name]:
            digests |= toolbox.digests
        if stage.name not in self.problems:
            digests.pop("grader", None)
        if isinstance(stage, GrpoStage) and stage.teacher:
            digests["teacher"] = digest(self._once(partial(stored_identity, stage.teacher), "model", stage.teacher))
        judge = stage.verify.judge if isinstance(stage, OfflineStage) and not stage.verify.endpoint else None
        if judge and Path(judge).is_dir():
            digests["judge"] = digest(self._once(partial(stored_identity, judge), "model", judge))
        if stage.keep == "best":
            digests["evaluation"] = digest(self.evaluation_digests(stage))
        return digests

    def digest_responses_now(self, stages: Iterable[Stage]) -> None:
        """Their rows are read when the run starts, so a later edit of a file must not reach its digest."""
        for stage in stages:
            if stage.name not in self.problems:
                self._digest_responses(self._recipe.training_data(stage))

    def evaluation_digests(self, stage: Stage | None) -> Digests:
        """`prompts` is the part of `data` that decides what is sampled."""
        problems = self.evaluation_problems
        tools = self.evaluation_toolbox.digests if self.evaluation_toolbox else {}
        data = self._once(partial(digest_problems, problems), "benchmarks' digest", tools)
        prompts = self._once(
            lambda: digest([(each.benchmark, each.text, each.messages) for each in problems]), "asked", tools
        )
        return {"data": data, "prompts": prompts, **self._eval_functions[_name(stage)], **tools}

    def _load_problems(self, stage: Stage, needs_verdict: bool) -> list[Problem]:
        data, grader = self._recipe.training_data(stage), self.graders[stage.name]
        need_answer = needs_verdict and grader.is_maths
        toolbox = self.toolboxes[stage.name]
        # An environment's problems may all read alike.
        avoid = () if toolbox and toolbox.environment and not data.decontaminate else self.evaluation_problems

        def load() -> list[Problem]:
            problems = load_problems(
                posed(data, toolbox, "train"), purpose="train", need_answer=need_answer, avoid=avoid
            )
            return list(equipped(problems, toolbox))

        problems = self._once(load, "problems", data.model_dump(), need_answer, *_key(toolbox))
        if needs_verdict:
            grader.check_golds(problems)
        return list(self._marked(problems.copy, data.label, stage))

    def _marked(
        self, read: Callable[[], Iterable[Problem]], name: str, stage: Stage | None = None
    ) -> Iterable[Problem]:
        """A model from scratch has no chat format."""
        return marked_stream(read, self._tokenizer, self._recipe.prompt_of(stage), name) if self._tokenizer else read()

    def _digest_responses(self, data: Data) -> str:
        def read() -> str:
            with progress.quiet():  # Training reads the rows again, and then says what it leaves out.
                return digest_problems(
                    stream_demonstrations(data, avoid=self.evaluation_problems if data.decontaminate else ())
                )

        return self._once(read, "responses' digest", data.model_dump())

    def _once(self, make: Callable[[], _T], *names: Any) -> _T:
        key = digest(self._eval_key, *names)
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]


def _name(stage: Stage | None) -> str:
    return stage.name if stage else BASE


def _key(toolbox: Toolbox | None) -> tuple[Any, ...]:
    return (toolbox.digests, toolbox.timeout) if toolbox else ()


def _timeout(stage: Stage) -> float:
    return stage.reward_timeout if isinstance(stage, GrpoStage) else TIMEOUT


def _stage_functions(recipe: Recipe, stage: Stage) -> Digests:
    """It also checks a user's advantage and objective. A built-in one is known by its setting alone."""
    settings = {"reward": getattr(stage, "reward", None), "grader": recipe.grader_of(stage)}
    for key, parameters in FUNCTION_PARAMETERS.items():
        setting = getattr(stage, key, "")
        if callable(setting) or names_file(setting):
            UserFunction(setting, key, parameters)
            settings[key] = setting
    return _digest_functions(settings)


def _with_functions_loaded(stage: AnyStage, tools: ToolSettings) -> AnyStage:
    def loaded(setting: Any) -> Any:
        if isinstance(setting, list):
            return [phase.replace(reward=loaded(phase.reward)) for phase in setting]
        if not names_file(setting):
            return setting
        file, _, name = setting.rpartition(":")
        return getattr(import_file(Path(file).expanduser()), name)

    functions = {key: loaded(value) for key, value in stage if key in FUNCTION_KEYS and key not in TOOL_KEYS}
    return stage.model_copy(update=functions | dict(tools))


def _eval_functions(recipe: Recipe, stage: Stage | None) -> Digests:
    settings, inherited = recipe.scored_as(stage)
    return _digest_functions({"grader": settings.grader, "reward": settings.reward or inherited})


def _digest_functions(settings: dict[str, Any]) -> Digests:
    """For each setting, the digests of its functions, with spaces between them."""
    named = {key: functions_of(setting) for key, setting in settings.items() if setting and setting != "math"}
    return {key: " ".join(map(digest_function, functions)) for key, functions in named.items()}


def has_responses(recipe: Recipe, stage: Stage) -> bool:
    """Reading a first row also shows a missing file now, and not after another stage's hours of tokenising."""
    if isinstance(stage, GrpoStage) or (isinstance(stage, SftStage) and stage.stitch):
        return False
    is_posed = isinstance(stage, OfflineStage) and recipe.tools_of(stage).environment
    if is_posed and not has_problems(stage.data, islice(read_rows(stage.data.source), 1)):
        return False
    reader = Reader(stage.data)
    if (first := next(iter(reader), None)) is None:
        raise reader.lacks("problem", "a problem")
    columns = {str(name).lower() for name in first.problem.extra}
    return not isinstance(stage, OfflineStage) or bool(first.trace or columns & {"reward", "verdict"})
