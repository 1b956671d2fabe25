"""A run's folder: what is stored where. Everything that reads or writes a run goes through it."""

import filecmp
import math
import os
import shutil
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError, check_version
from anabranch.storage import checkpoints, files, outputs
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.log import Log

VERSION = 2
BASE = "base"
"""What results call the model before any stage."""
_LOG_SUFFIXES = (".log", ".out", ".err")  # A shell or a job scheduler may have made these for this very run.
_OWN_PLACES = ((), ("model",), ("stages",), ("checkpoints",), ("evals",), ("rollouts",), ("offline",))
_ADAPTER_README = """This is a LoRA adapter. `anabranch export` merges it into a whole model. In peft, load it with
`AutoPeftModelForCausalLM.from_pretrained(FOLDER)`, which gives the base's embeddings the rows for any new tags.
If it forks, call `merge_and_unload()`, and pass `generate` this folder's `tokenizer`, `custom_generate=FOLDER` and
`trust_remote_code=True`. Otherwise it writes its paths as flat text, and may lose most of its accuracy.
"""


def evaluation_name(stage: str, step: int | None) -> str:
    return stage if step is None else f"{stage}.{step:06}"


def run_around(path: Path) -> "RunFolder | None":
    """The run whose folder this is, or to which this model, checkpoint or file of traces belongs."""
    path = path.expanduser().resolve()
    for folder in (path, *path.parents):
        is_run = all((folder / name).exists() for name in ("run.json", "recipe.toml"))
        if is_run and path.relative_to(folder).parts[:1] in _OWN_PLACES:
            return RunFolder(folder)
    return None


class RunFolder:
    """Reading it is safe while another process writes there, but any file may then be missing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.exchange = path / "for-servers"
        """Where remote samplers read new weights from."""
        self.metrics = Log(path / "metrics.jsonl")
        self._recipe = path / "recipe.toml"
        self._results = path / "results.json"
        self._state = path / "run.json"

    def stage_model(self, stage: str) -> Path:
        return self.path / "stages" / stage

    def checkpoints(self, stage: str) -> Path:
        return self.path / "checkpoints" / stage

    def evaluation(self, stage: str, step: int | None = None) -> EvaluationFolder:
        """The evaluation that was made after a step of a stage, or else at its end."""
        return EvaluationFolder(self.path / "evals" / evaluation_name(stage, step))

    def rollouts(self, stage: str) -> dict[int, Path]:
        """The file of each step that kept some traces, in order."""
        paths = (self.path / "rollouts" / stage).glob("*.jsonl")
        return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))

    def exists(self) -> bool:
        return self._state.exists()

    def is_trained(self, stage: str) -> bool:
        """A user may delete the model of a stage that a later one has gone on from."""
        later = dropwhile(lambda each: each["name"] != stage, self.recipe().get("stage", []))
        return self.stage_model(stage).exists() or any(self.stage_model(each["name"]).exists() for each in later)

    def state(self) -> dict[str, Any]:
        """The content of `run.json`."""
        state = files.read_json(self._state)
        check_version(state.get("version"), VERSION, self.path)
        return state

    def last_written(self) -> float:
        return self._state.stat().st_mtime

    def date(self) -> str | None:
        """When the run began, if its prompts hold the date."""
        return self.state().get("date") if self.exists() else None

    def recipe(self) -> dict[str, Any]:
        """The recipe that the run last began with, with every default written out. It is empty until then.

        It comes from `run.json`, since users edit `recipe.toml`. Version 1 stored only that file.
        """
        if self.exists() and (text := self.state().get("recipe")):
            return tomllib.loads(text)
        recipe = files.read_toml(self._recipe) if self._recipe.exists() else {}
        # Version 1 split a holdout by the problems' text alone. Any other split would now evaluate on training rows.
        for table in (*recipe.get("stage", []), recipe.get("eval", {})):
            for data in table.get("data", []) if "kind" not in table else [table.get("data")]:
                if isinstance(data, dict) and (table.get("holdout") or data.get("holdout")):
                    data["same_if"] = "text"
        return recipe

    def begun_recipe(self) -> dict[str, Any]:
        """The recipe with only the stages that have left a model or a checkpoint. It is empty if none has."""
        recipe = self.recipe() if self.exists() else {}
        begun = [
            stage
            for stage in recipe.get("stage", [])
            if self.is_trained(stage["name"]) or checkpoints.steps_in(self.checkpoints(stage["name"]))
        ]
        return recipe | {"stage": begun} if begun else {}

    def results(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of each finished evaluation, in order: first `base`, and then each stage's final one."""
        by_stage: dict[str, list[dict[str, Any]]] = {}
        for row in self.result_rows():
            if "step" not in row:
                by_stage.setdefault(row["stage"], []).append(row)
        return by_stage

    def step_results(self) -> list[dict[str, Any]]:
        """The rows of the evaluations that were made during stages, in order. Each has a `stage` and a `step`."""
        return [row for row in self.result_rows() if "step" in row]

    def result_rows(self) -> list[dict[str, Any]]:
        return files.read_json(self._results) if self._results.exists() else []

    def steps_logged(self) -> dict[str, int]:
        return {row["stage"]: row["step"] for row in self.metrics}

    def check_own(self) -> None:
        """Refuse a folder that holds anything but a run."""
        if self.exists():
            self.state()
        elif any(entry.suffix not in _LOG_SUFFIXES for entry in self.path.glob("[!.]*")):
            raise AnabranchError(f"{self.path} is not empty, and is not a run's folder. Choose another --out.")

    def begin(self, recipe: dict[str, Any]) -> None:
        if not self.exists():
            files.write_json(self._state, {"version": VERSION})
        # The results of a stage that the user has deleted would pass for those of the one that takes its place.
        begun = [stage["name"] for stage in self.begun_recipe().get("stage", [])]
        ended = [BASE, *filter(self.is_trained, begun)]
        rows = [row for row in self.result_rows() if row["stage"] in (begun if "step" in row else ended)]
        files.write_toml(self._recipe, recipe)
        files.write_json(self._results, rows)
        self.update_state(recipe=self._recipe.read_text("utf-8"))

    def update_state(self, **values: Any) -> None:
        files.write_json(self._state, self.state() | values)

    def noted(self, key: str, name: str) -> Any:
        """What `run.json` holds under a key for one stage or evaluation, or None."""
        return self.state().get(key, {}).get(name)

    def note(self, key: str, name: str, value: Any) -> None:
        """Store a value under a key for one stage or evaluation. None removes it."""
        notes = self.state().get(key, {})
        if notes.get(name) != value:
            self.update_state(
                **{key: {each: kept for each, kept in (notes | {name: value}).items() if kept is not None}}
            )

    def remember(self, key: str, value: str) -> str:
        """The first value that the run was given for the key."""
        if key not in self.state():
            self.update_state(**{key: value})
        return self.state()[key]

    def remember_engine(self, stage: str, ranks: int, choose: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The choices that a stage first made on this many ranks, so that a resume computes the same numbers."""
        if (self.noted("engines", stage) or {}).get("ranks") != ranks:
            self.note("engines", stage, {"ranks": ranks, "choices": choose()})
        return self.noted("engines", stage)["choices"]

    def log_step(self, row: dict[str, Any], rollouts: Sequence[Trace]) -> None:
        if rollouts:
            path = self.path / "rollouts" / row["stage"] / f"{row['step']:06}.jsonl"
            files.write_lines(path, (trace.to_row() for trace in rollouts))
        self.metrics.append(row)

    def set_results(self, stage: str, rows: Sequence[dict[str, Any]], step: int | None = None) -> list[dict[str, Any]]:
        """Store an evaluation's rows in place of any that it had, and return them as stored.

        The file stays in the order of training.
        """
        names = [BASE, *(each["name"] for each in self.recipe()["stage"])]
        place = {"stage": stage} if step is None else {"stage": stage, "step": step}
        own = [place | row for row in rows]
        others = [row for row in self.result_rows() if (row["stage"], row.get("step")) != (stage, step)]
        in_order = sorted(others + own, key=lambda row: (names.index(row["stage"]), row.get("step", math.inf)))
        files.write_json(self._results, in_order)
        return own

    def clear_results(self) -> None:
        files.write_json(self._results, [])

    def rewind(self, stage: str, step: int) -> list[dict[str, Any]]:
        """Forget what was logged after the checkpoint that training goes on from. Return the stage's other rows."""
        is_trained = cache(self.is_trained)

        def survives(row: dict[str, Any]) -> bool:
            return row["step"] <= step if row["stage"] == stage else is_trained(row["stage"])

        kept = list(filter(survives, self.metrics.recover()))
        files.write_lines(self.metrics.path, kept)
        files.write_json(self._results, [row for row in self.result_rows() if "step" not in row or survives(row)])
        for later, path in self.rollouts(stage).items():
            if later > step:
                path.unlink()
        for path in self._step_evaluations(stage):
            if int(path.suffix[1:]) > step:
                EvaluationFolder(path).remove()
        if (self.noted("stopped", stage) or 0) > step:
            self.note("stopped", stage, None)
        return [row for row in kept if row["stage"] == stage]

    def reopen(self, stage: str) -> None:
        """Take back a finished stage's model and evaluation, so that it can go on from its last checkpoint."""
        self.note("stopped", stage, None)
        self.set_results(stage, [])
        self.evaluation(stage).remove()
        outputs.remove_own(self.stage_model(stage), outputs.MODEL_FILES)

    def publish(self, last: str) -> None:
        """Make a stage's model the run's."""
        files.sync(self.stage_model(last))
        with outputs.writing_model(self.model, shared=True) as temporary:
            temporary.mkdir()
            for entry in self.stage_model(last).iterdir():
                if outputs.MODEL_FILES.fullmatch(entry.name):
                    copy = shutil.copytree if entry.is_dir() else _link_weights
                    copy(str(entry), str(temporary / entry.name))
            if (temporary / "adapter_config.json").exists() and not (self.model / "README.md").exists():
                (temporary / "README.md").write_text(_ADAPTER_README, encoding="utf-8")

    def is_published(self, stage: str) -> bool:
        """Whether `model/` has the stage's weights. Its small files are the user's to edit."""
        weights = [file.name for file in self.stage_model(stage).glob("*.safetensors")]
        equal, _, _ = filecmp.cmpfiles(self.stage_model(stage), self.model, weights)
        return equal == weights and any((self.model / name).exists() for name in outputs.CONFIG_FILES)

    def offline(self, name: str) -> Path:
        """A folder for the files of an offline stage. If a run beside this one has it, it starts as a copy."""
        own = self.path / "offline" / name
        others = sorted(self.path.absolute().parent.glob(f"*/offline/{name}"))
        if others and not own.exists():
            fullest = max(others, key=lambda other: sum(file.stat().st_size for file in other.glob("[!.]*")))
            log.info(f"Reusing the samples in {fullest}.")
            with files.atomic(own) as temporary:
                shutil.copytree(fullest, temporary, ignore=shutil.ignore_patterns(".*"))
        return own

    def adopt(self, other: "RunFolder", stages: Sequence[str], evaluations: Sequence[str]) -> None:
        """Start as a copy of another run's first stages, and of its first evaluations."""
        state = other.state()
        state.pop("wandb", None)  # It names the run itself.
        by_stage = dict.fromkeys(("stages", "stopped", "kept", "engines"), stages)
        for key, names in (by_stage | {"evaluations": evaluations}).items():
            state[key] = {name: value for name, value in state.get(key, {}).items() if name.partition(".")[0] in names}
        state["changes"] = [change for change in state.get("changes", []) if change["stage"] in stages]
        files.write_json(self._state, state)
        files.write_lines(self.metrics.path, (row for row in other.metrics if row["stage"] in stages))
        files.write_json(self._results, [row for row in other.result_rows() if row["stage"] in evaluations])
        places = [f"{kind}/{name}" for kind in ("stages", "checkpoints", "rollouts") for name in stages]
        places += [f"evals/{name}" for name in evaluations]
        places += [f"evals/{path.name}" for name in evaluations for path in other._step_evaluations(name)]
        for place in places:
            if (other.path / place).exists():
                shutil.copytree(other.path / place, self.path / place, copy_function=_link_weights)

    def _step_evaluations(self, stage: str) -> list[Path]:
        return [path for path in self.path.glob(f"evals/{stage}.*") if path.suffix[1:].isdecimal()]


def _link_weights(source: str, target: str) -> None:
    """Weights take no second copy's space. Small files are copied, so that editing one leaves the other."""
    if source.endswith((".safetensors", ".distcp")):
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target)
