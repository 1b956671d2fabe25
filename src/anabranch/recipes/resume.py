"""Whether a recipe may go on in a run's folder.

A finished result is never passed off as that of other settings or inputs. Settings are compared with the stored
recipe. The content behind them (data, users' functions, the base model) is compared by the digests in `run.json`. The
earliest folders have none, and take those of the inputs that they are next run with.
"""

import math
import re
from pathlib import Path

from anabranch.core.progress import log
from anabranch.core.settings import INCIDENTAL_KEYS, differences
from anabranch.data.sources import split_path
from anabranch.errors import AnabranchError
from anabranch.grading.verdicts import RULES_VERSION
from anabranch.recipes.inputs import Digests, Inputs
from anabranch.recipes.recipe import FUNCTION_KEYS, Recipe
from anabranch.recipes.toml import resolved
from anabranch.storage import checkpoints
from anabranch.storage.run_folder import BASE, VERSION, RunFolder, evaluation_name
from anabranch.tokenizer.prompts import WITHOUT_INSTRUCTION
from anabranch.training.learner import learning_rate
from anabranch.training.settings import Stage

_PROMPTS_VERSION = 2
_DIGEST = re.compile(r"[0-9a-f]{16}")
_DATA_DIGEST = re.compile(r"\+[0-9a-f]{16}")
_USERS_FUNCTION = re.compile(r"\.py:|<function ")


class Resume:
    """A folder as it is now, set against a recipe. Making one refuses settings that the folder cannot take."""

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        folder.check_own()
        self._folder = folder
        self._recipe = recipe
        self._stored = folder.recipe()
        self._state = folder.state() if self._stored else {}
        self._is_version_1 = self._state.get("version") == 1
        self._evaluated = folder.results().keys()
        self._begun = {each["name"]: each for each in folder.begun_recipe().get("stage", [])}
        """The stored settings of the stages that have left a model or a checkpoint."""
        edited = self._check_against_metrics() if self._is_version_1 else []
        self.lengthened = self._find_lengthened()
        """The last stage that has begun, if the recipe gives it another length that its checkpoint can reach."""
        self._has_work = bool(self._begun) or any(folder.path.glob("evals/*/*traces.jsonl*"))
        self._unfinished = next((stage.name for stage in recipe.stage if not self._is_finished(stage.name)), None)
        if self._stored and self._has_work:
            self._refuse(self._changed_settings() or edited)

    def check_inputs(self, inputs: Inputs) -> None:
        """Refuse inputs that differ from those of finished work. An unfinished stage may go on with changed ones."""
        stored_model = self._state.get("model")
        if stored_model and (self._begun or (self._has_work and self._recipe.model.name)):
            self._refuse([f"base model ({key})" for key in differences(stored_model, inputs.model_digests())])
        stored = self._stage_digests(inputs)
        # A file may hold a finished stage's function beside the one that crashed, and mending it changes both.
        crashed = stored.get(self._unfinished or "", {})
        mendable = set().union(*(_files_in(crashed.get(key, "")) for key in FUNCTION_KEYS))
        for stage in self._recipe.stage:
            if stage.name in stored and self.is_trained(stage.name):
                old, new = stored[stage.name], inputs.stage_digests(stage)
                for key in differences(old, new):
                    own_files = _files_in(old.get(key, "")) if key in FUNCTION_KEYS else set()
                    if not (own_files and own_files <= mendable) and not self._is_only_read_anew(stage, key):
                        self._refuse([f"stage.{stage.name}.{key} (its content has changed)"])
        prompts = inputs.evaluation_digests(None)["prompts"]
        for row in self._folder.step_results():
            digests = self._folder.noted("evaluations", evaluation_name(row["stage"], row["step"])) or {}
            if digests.get("prompts", prompts) != prompts and not self._has_outdated_prompts(inputs):
                self._refuse(["eval.data (its problems have changed, and the models of earlier steps are gone)"])

    def check_tokenizer(self, learnt: str) -> None:
        """A model from scratch learns its tokenizer anew until its first stage ends, and a checkpoint must fit that."""
        if self._begun and self._state.get("tokenizer", learnt) != learnt:
            self._refuse(["tokenizer (the data that it learns from has changed)"])

    def has_reached(self, last: str, inputs: Inputs) -> bool:
        """Whether nothing is left to do up to the evaluation of a stage, or of `base`."""
        has_model = last == BASE or (self._folder.model.exists() and self._folder.is_trained(last))
        if not self._stored or self.lengthened or not has_model:
            return False
        self.check_inputs(inputs)
        stages = [] if last == BASE else self._recipe.stage
        return not any(lacks_evaluation(self._folder, self._recipe, inputs, stage) for stage in (None, *stages))

    def record_inputs(self, inputs: Inputs) -> None:
        """Store the digests of all that has begun. Call it once `check_inputs` has passed and the run has begun."""
        folder = self._folder
        if self._has_outdated_prompts(inputs):
            log.warning("Some prompts were sent wrongly, so evaluations are made again. Those of steps are dropped.")
            folder.clear_results()
        folder.update_state(version=VERSION, model=inputs.model_digests(), stages=self._stage_digests(inputs))
        folder.update_state(prompts=_PROMPTS_VERSION)
        for stage in self._recipe.stage:
            if stage.name in self._begun:
                record_stage(folder, inputs, stage)
        for name, after in {BASE: None, **{stage.name: stage for stage in self._recipe.stage}}.items():
            if name in self._evaluated and "model" not in self._state:  # This is one of the earliest folders.
                folder.note("evaluations", name, inputs.evaluation_digests(after))

    def _check_against_metrics(self) -> list[str]:
        """Version 1 stored only `recipe.toml`, which a user may have edited.

        Take each finished stage's `steps` from its metrics, and return the learning rates that those contradict.
        """
        last_rows, edited = {row["stage"]: row for row in self._folder.metrics}, []
        for stage in self._recipe.stage:
            if (old := self._begun.get(stage.name)) and (row := last_rows.get(stage.name)):
                is_whole = self._folder.is_trained(stage.name) and not self._folder.noted("stopped", stage.name)
                if is_whole and "steps" in old:
                    old["steps"] = row["step"]
                if row.get("lr") and (is_whole or (stage.schedule == "constant" and not stage.warmup)):
                    is_same = math.isclose(row["lr"], learning_rate(stage, row["step"], row["step"]))
                    edited += [] if is_same else [f"stage.{stage.name}.lr or schedule (as its metrics show)"]
        return edited

    def _stage_digests(self, inputs: Inputs) -> dict[str, Digests]:
        """Version 1 did not digest a judge, or the data that a callable reaches. They count from now on."""
        stored = {name: dict(digests) for name, digests in self._state.get("stages", {}).items()}
        for stage in self._recipe.stage if self._is_version_1 else ():
            for key, new in inputs.stage_digests(stage).items() if stage.name in stored else ():
                if key == "judge" or _DATA_DIGEST.sub("", new) == stored[stage.name].get(key):
                    stored[stage.name][key] = new
        return stored

    def _is_only_read_anew(self, stage: Stage, key: str) -> bool:
        """Version 1 read some rows otherwise, so its digest of them differs even if no file has changed since."""
        sources = {"data": [stage.data], "evaluation": self._recipe.evaluation.data}.get(key)
        if not (self._is_version_1 and sources):
            return False
        found = (split_path(data.source, Path()) for data in sources if isinstance(data.source, str))
        paths = [path for path, _ in filter(None, found)]
        files = [file for path in paths for file in (path, *path.rglob("*"))]
        return all(file.stat().st_mtime <= self._folder.last_written() for file in files)

    def _has_outdated_prompts(self, inputs: Inputs) -> bool:
        """Version 1 put an instruction around a dialogue's last turn, and sent nothing else."""
        if self._evaluated and "prompts" not in self._state and inputs.evaluates_raw_text():
            return True
        has_dialogues = any(len(each.messages or ()) > 1 for each in inputs.evaluation_problems)
        return self._is_version_1 and has_dialogues and self._recipe.model.prompt.template not in WITHOUT_INSTRUCTION

    def is_trained(self, stage: str) -> bool:
        return self._folder.is_trained(stage) and not (self.lengthened and self.lengthened.name == stage)

    def _is_finished(self, stage: str) -> bool:
        return self.is_trained(stage) and (stage in self._evaluated or not self._recipe.evaluation.data)

    def _find_lengthened(self) -> Stage | None:
        last = next(reversed(self._begun), None)
        stage = next((each for each in self._recipe.stage if each.name == last), None)
        saved = checkpoints.steps_in(self._folder.checkpoints(stage.name)) if stage else []
        if stage is None or not saved:
            return None
        old = self._begun[stage.name]
        if not stage.steps:
            return stage if "steps" not in old and (stage.epochs or 1) > old.get("epochs", 1) else None
        fewest = saved[-1]
        if self._folder.is_trained(stage.name):
            fewest = self._folder.steps_logged().get(stage.name, 0) + 1
        return stage if stage.steps != old.get("steps") and stage.steps >= fewest else None

    def _changed_settings(self) -> list[str]:
        old = self._stored | {"stage": self._begun}

        def differing(defaults: bool) -> list[str]:
            new = resolved(self._recipe, defaults=defaults)
            stages = {stage["name"]: stage for stage in new["stage"][: len(self._begun)]}
            return differences(old, new | {"stage": stages})

        # A key that an earlier release did not have is no change while it keeps its default.
        beyond_defaults = differing(defaults=False)
        changed = [key for key in differing(defaults=True) if key in beyond_defaults and not self._may_change(key)]
        in_order = list(self._begun) == [stage.name for stage in self._recipe.stage[: len(self._begun)]]
        return changed or ([] if in_order else ["order of stages"])

    def _may_change(self, key: str) -> bool:
        match key.split("."):
            case ["stage", _]:
                return False
            case ["stage", name, "steps" | "epochs"]:
                return self.lengthened is not None and self.lengthened.name == name
            case ["stage", name, "eval_every"]:
                return self._begun[name].get("keep") != "best"
            case ["stage", name, "keep"]:
                return self._begun[name].get("keep") == "best" and not self._folder.is_trained(name)
            case ["eval", "data"] if not self._recipe.evaluation.data:
                return False
            case ["grader"] | ["stage", _, "grader"] | ["eval", "grader" | "reward" | "limit" | "data", *_]:
                return "model" in self._state  # The digests then tell what was trained or scored with another.
            case ["stage", name, last] if last in FUNCTION_KEYS:
                was_users = _USERS_FUNCTION.search(str(self._begun[name].get(last)))
                return bool(was_users) and name == self._unfinished
            case parts:
                return parts[0] in INCIDENTAL_KEYS or parts[-1] in INCIDENTAL_KEYS

    def _refuse(self, changed: list[str]) -> None:
        if changed:
            raise AnabranchError(
                f"{self._folder.path} holds a run with another {', '.join(changed)}. "
                "Restore that, or choose another --out."
            )


def record_stage(folder: RunFolder, inputs: Inputs, stage: Stage) -> None:
    """Store the digests of a stage's inputs. Any that differ from those it began with are noted, with the step."""
    state, new = folder.state(), inputs.stage_digests(stage)
    stored = state.get("stages", {})
    old = stored.get(stage.name, new)
    if folder.is_trained(stage.name):
        step = folder.steps_logged().get(stage.name, 0) + 1
    else:
        step = max(checkpoints.steps_in(folder.checkpoints(stage.name)), default=0) + 1
    changes = state.get("changes", [])
    for key in differences(old, new):
        changes.append({"stage": stage.name, "step": step, "input": key, "from": old.get(key), "to": new.get(key)})
        earlier = f"It trained up to step {step - 1} with the earlier one, and run.json records that."
        log.warning(f"The {key} of stage {stage.name} has changed. {earlier if step > 1 else 'It starts again.'}")
    folder.update_state(stages=stored | {stage.name: new}, changes=changes)


def record_evaluation(folder: RunFolder, inputs: Inputs, stage: Stage | None, step: int | None = None) -> None:
    folder.note("evaluations", evaluation_name(stage.name if stage else BASE, step), _scored_with(inputs, stage))


def outdated(folder: RunFolder, inputs: Inputs, stage: Stage | None, step: int | None = None) -> list[str]:
    """What an evaluation was made with that is no longer so: `prompts`, `data`, `grader`, `reward` or `rules`."""
    stored = folder.noted("evaluations", evaluation_name(stage.name if stage else BASE, step))
    return differences(stored or {}, _scored_with(inputs, stage))


def lacks_evaluation(
    folder: RunFolder, recipe: Recipe, inputs: Inputs, stage: Stage | None, step: int | None = None
) -> bool:
    """Whether the run lacks the results of this stage, or of `base`, for the problems and functions as they are now.

    Comparisons read a final evaluation's own folder, so that must hold the same results. A run that skips `base` but
    has its results from before keeps them up to date.
    """
    name = stage.name if stage else BASE
    rows = [row for row in folder.result_rows() if (row["stage"], row.get("step")) == (name, step)]
    own_rows = rows if step else folder.evaluation(name).results()
    agree = len(rows) == len(own_rows) and all(own.items() <= rows[i].items() for i, own in enumerate(own_rows))
    return (not agree or bool(outdated(folder, inputs, stage, step))) if rows else bool(stage or recipe.eval.base)


def _scored_with(inputs: Inputs, stage: Stage | None) -> dict[str, str]:
    return inputs.evaluation_digests(stage) | {"rules": str(RULES_VERSION)}


def _files_in(digests: str) -> set[str]:
    """The digests of a setting's functions, without the names that they have in their files or the built-in ones."""
    return {each.partition(":")[0] for each in digests.split() if _DIGEST.match(each)}
