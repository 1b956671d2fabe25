"""A run's model and traces are scored as the run scored them, unless the caller says otherwise."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anabranch.core.settings import Sampling
from anabranch.data import Data
from anabranch.errors import AnabranchError
from anabranch.storage.run_folder import BASE, run_around
from anabranch.tools.settings import BUILT_IN, TOOL_KEYS, ToolSettings

if TYPE_CHECKING:
    from anabranch.model.model import Model


def scoring_grader(recipe: Mapping[str, Any], nearest_first: Iterable[Mapping[str, Any]]) -> Any:
    """The grader of `[eval]`, or of the recipe, or else that of the nearest stage which grades."""
    grading = [stage for stage in nearest_first if stage.get("grader") or stage["kind"] != "sft"]
    tables = [dict(recipe.get("eval", {})), recipe, *grading[:1]]
    return next((table["grader"] for table in tables if table.get("grader")), None)


class RunSettings:
    """Those of the run that a model or a file belongs to. One from anywhere else has none."""

    def __init__(self, source: "Model | str | Path") -> None:
        self._name = name = source if isinstance(source, str | Path) else source.tokenizer.hf.name_or_path
        run = run_around(Path(name)) if name else None
        self.model_name = str(Path(name).expanduser().resolve().relative_to(run.path.parent) if run else name)
        self._recipe = run.recipe() if run else {}
        stages, own = self._recipe.get("stage", []), 0
        if run:
            names = [stage["name"] for stage in stages]
            # A stage's things are in KIND/STAGE or KIND/STAGE.STEP. The run's own model is its last trained stage's.
            place = "".join(Path(name).expanduser().resolve().relative_to(run.path).parts[1:2]).partition(".")[0]
            if place != BASE:
                own = names.index(place) if place in names else max(sum(map(run.is_trained, names)) - 1, 0)
        self._stages = stages[own:] + stages[:own][::-1]
        self._grader: str = scoring_grader(self._recipe, self._stages) or "math"
        self.has_users_grader = self._grader not in ("math", "exact", "environment")

    def grader(self) -> str:
        """A folder may come from anyone, so code that it names is never run unless the caller names it too."""
        if self.has_users_grader:
            raise AnabranchError(
                f"{self._name} is from a run that was scored by the grader {self._grader}. Name that with --grader "
                "(grader= in Python) to run it, or name 'math' for the built-in one."
            )
        return self._grader

    def tools(self, given: ToolSettings, sampling: Sampling) -> ToolSettings:
        """A model that was evaluated with built-in tools gets them again. Its user's own must be named."""
        tables = [self._recipe.get("eval", {}), *reversed(self._recipe.get("stage", [])), self._recipe]
        tools, environment = (next((each[key] for each in tables if key in each), None) for key in TOOL_KEYS)
        if given.tools is not None or given.environment or not sampling.max_calls:
            return given
        if own := [each for each in (*(tools or ()), environment) if each and each not in BUILT_IN]:
            raise AnabranchError(
                f"{self._name} is from a run that had {', '.join(own)}. Name its tools with --tool and --environment "
                "(tools= and environment= in Python), or set --max-calls 0 to do without."
            )
        return given.replace(tools=tools)

    def reading(self, data: Data) -> Data:
        """Rows must be told apart as the run told them, or a holdout would have problems that it trained on."""
        sources = [*(stage["data"] for stage in self._stages), *self._recipe.get("eval", {}).get("data", [])]
        same_if = next((each["same_if"] for each in sources if "same_if" in each), "prompt" if sources else None)
        return data.replace(same_if=data.same_if or same_if) if data.holdout else data
