"""A run's folder: what is stored where, and whether a recipe may go on in it."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from anabranch import files
from anabranch.errors import AnabranchError
from anabranch.evaluation.scores import Score
from anabranch.model.model import Model
from anabranch.progress import log
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.toml import read_toml, resolved
from anabranch.sampling.chat import EndpointSettings
from anabranch.settings import differences
from anabranch.trace import Trace, read_traces
from anabranch.training.checkpoints import last_step

VERSION = 1
_LOG_SUFFIXES = (".log", ".out", ".err")  # A shell or a job scheduler may have made these for this very run.
# These change how a run fits the machine or what it keeps, and not what it learns.
_FREE_KEYS = {"description", "engine", "device", "micro_batch_tokens", "checkpoint_activations", "save_every"}
_FREE_KEYS |= {"keep_rollouts", "reward_timeout", "max_logprob_gap", "endpoint", *EndpointSettings.model_fields}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._state = path / "run.json"
        self._metrics = path / "metrics.jsonl"
        self._results = path / "results.json"

    def stage_model(self, stage: str) -> Path:
        """It exists once the stage has finished."""
        return self.path / "stages" / stage

    def checkpoints(self, stage: str) -> Path:
        return self.path / "checkpoints" / stage

    def evaluation(self, stage: str) -> Path:
        return self.path / "evals" / stage

    def offline(self, name: str) -> Path:
        """A folder for the files of an offline stage. If a run beside this one has it, it starts as a copy."""
        own = self.path / "offline" / name
        if not own.exists() and (others := sorted(self.path.absolute().parent.glob(f"*/offline/{name}"))):
            fullest = max(others, key=lambda other: sum(file.stat().st_size for file in other.glob("[!.]*")))
            log.info(f"Reusing the samples in {fullest}.")
            with files.atomic(own) as draft:
                shutil.copytree(fullest, draft, ignore=shutil.ignore_patterns(".*"))
        return own

    def check(self, recipe: Recipe) -> None:
        """Refuse a folder that holds something else, or work that this recipe would have done differently."""
        if not self._state.exists():
            if any(entry.suffix not in _LOG_SUFFIXES for entry in self.path.glob("[!.]*")):
                raise AnabranchError(f"{self.path} is not empty, and is not a run's folder. Choose another --out.")
            return
        files.check_version(files.read_json(self._state).get("version"), VERSION, self.path)
        if not (self.path / "recipe.toml").exists():
            return
        old = read_toml(self.path / "recipe.toml")
        begun = {stage["name"]: stage for stage in old["stage"] if self._begun(stage["name"])}
        if not begun and not any(self.path.glob("evals/*/traces.jsonl")):
            return
        for stage in recipe.stage:
            if stage.name in begun and stage.steps and 0 < last_step(self.checkpoints(stage.name)) <= stage.steps:
                begun[stage.name]["steps"] = stage.steps

        def differing(defaults: bool) -> list[str]:
            new = resolved(recipe, defaults=defaults)
            stages = {stage["name"]: stage for stage in new["stage"][: len(begun)]}
            return differences(old | {"stage": begun}, new | {"stage": stages})

        # A key that an earlier release did not have is no change while it keeps its default.
        in_earnest = differing(defaults=False)
        changed = [key for key in differing(defaults=True) if key in in_earnest and not _is_free(key)]
        if list(begun) != [stage.name for stage in recipe.stage[: len(begun)]]:
            changed = changed or ["order of stages"]
        if changed:
            keys = ", ".join(changed)
            raise AnabranchError(f"{self.path} holds a run with another {keys}. Restore that, or choose another --out.")

    def begin(self, recipe: Recipe, engine: dict[str, Any]) -> dict[str, Any]:
        """Record the recipe, and return the engine choices that the run first made, so that a resume repeats them."""
        if not self._state.exists():
            files.write_json(self._state, {"version": VERSION, "engine": engine})
        with files.atomic(self.path / "recipe.toml") as draft:
            draft.write_text(tomli_w.dumps(resolved(recipe), multiline_strings=True), encoding="utf-8")
        if not self._results.exists():
            files.write_json(self._results, [])
        return files.read_json(self._state)["engine"]

    def rewind(self, stage: str, step: int) -> None:
        """Forget what was logged after the checkpoint that training goes on from."""
        rows = list(files.recover_lines(self._metrics))
        kept = [
            row
            for row in rows
            if self.stage_model(row["stage"]).exists() or (row["stage"] == stage and row["step"] <= step)
        ]
        files.write_lines(self._metrics, kept)

    def log(self, row: dict[str, Any], rollouts: Sequence[Trace]) -> None:
        if rollouts:
            path = self.path / "rollouts" / row["stage"] / f"{row['step']:06}.jsonl"
            files.write_lines(path, (trace.to_row() for trace in rollouts))
        files.append_lines(self._metrics, [row])

    def finish_stage(self, stage: str, model: Model) -> None:
        model.save(self.stage_model(stage))
        self.publish(stage)

    def publish(self, stage: str) -> None:
        """Make a finished stage's model the run's, and drop the checkpoints that led to it."""
        with files.atomic(self.path / "model") as draft:
            shutil.copytree(self.stage_model(stage), draft, copy_function=_link_weights)
        shutil.rmtree(self.path / "checkpoints" / stage, ignore_errors=True)

    def results(self) -> dict[str, list[Score]]:
        by_stage: dict[str, list[Score]] = {}
        for row in files.read_json(self._results):
            by_stage.setdefault(row["stage"], []).append(Score.from_row(row))
        return by_stage

    def add_results(self, stage: str, scores: Sequence[Score]) -> None:
        rows = [{"stage": stage, **score.to_row()} for score in scores]
        files.write_json(self._results, [*files.read_json(self._results), *rows])

    def example(self, stage: str) -> Trace | None:
        """A trace of the stage to show: the first that branches and is correct, or else the nearest to that."""
        paths = [*sorted(self.path.glob(f"rollouts/{stage}/*.jsonl")), *self.evaluation(stage).glob("traces.jsonl")]
        traces = read_traces(paths[-1]) if paths else ()
        return max(traces, key=lambda trace: (bool(trace.spans), trace.correct, trace.finish == "stop"), default=None)

    def _begun(self, stage: str) -> bool:
        return self.stage_model(stage).exists() or last_step(self.checkpoints(stage)) > 0


def _is_free(key: str) -> bool:
    parts = key.split(".")
    return parts[0] in _FREE_KEYS or (parts[-1] in _FREE_KEYS and parts[:-1] != ["stage"])


def _link_weights(source: str, target: str) -> None:
    """Weights take no second copy's space. Small files are copied, so that editing one leaves the other."""
    if source.endswith(".safetensors"):
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target)
