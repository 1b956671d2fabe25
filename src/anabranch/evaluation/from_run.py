"""A run's model is scored as the run scored it, unless the caller says otherwise."""

from pathlib import Path

from anabranch.data import Data
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.model.model import Model
from anabranch.storage.run_folder import run_around


class RunSettings:
    """Those of the run that a model was loaded from. A model from anywhere else has none."""

    def __init__(self, model: Model | str | Path) -> None:
        name = model.tokenizer.hf.name_or_path if isinstance(model, Model) else model
        run = run_around(Path(name)) if name else None
        self._name = name
        self._recipe = run.recipe() if run else {}
        stages = self._recipe.get("stage", [])
        own = [stage for stage in stages if stage["name"] in Path(name).resolve().parts[-2:]]
        self._stages = own + stages[::-1]

    def grader(self) -> Function | None:
        """A folder may come from anyone, so code that it names is never run unless the caller names it too."""
        tables = [self._recipe.get("eval", {}), self._recipe, *self._stages]
        grader = next((table["grader"] for table in tables if "grader" in table), None)
        if grader not in (None, "math", "exact"):
            raise AnabranchError(
                f"{self._name} is from a run that was scored by the grader {grader}. Name that with --grader "
                "(grader= in Python) to run it, or name 'math' for the built-in one."
            )
        return grader

    def reading(self, data: Data) -> Data:
        """Rows must be told apart as the run told them, or a holdout would have problems that it trained on."""
        sources = [*(stage["data"] for stage in self._stages), *self._recipe.get("eval", {}).get("data", [])]
        same_if = next((each["same_if"] for each in sources if "same_if" in each), "prompt" if sources else None)
        return data.replace(same_if=data.same_if or same_if) if data.holdout else data
