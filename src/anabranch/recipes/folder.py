"""A run's folder: what is stored where, and whether a recipe may go on in it."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from anabranch.core.progress import log
from anabranch.core.settings import INCIDENTAL_KEYS, differences
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError, check_version
from anabranch.evaluation.behaviour import path_disagreement
from anabranch.evaluation.scores import Score
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.toml import read_toml, resolved
from anabranch.storage import files
from anabranch.storage.traces import read_traces
from anabranch.training import checkpoints
from anabranch.training.settings import Stage

VERSION = 1
_LOG_SUFFIXES = (".log", ".out", ".err")  # A shell or a job scheduler may have made these for this very run.
_INHERITED = ("version", "engine", "ranks")  # Of `run.json`: the rest names the run itself, as to a tracker.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.exchange = path / "for-servers"
        """Where remote samplers read new weights from."""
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
        check_version(files.read_json(self._state).get("version"), VERSION, self.path)
        if not (self.path / "recipe.toml").exists():
            return
        old = read_toml(self.path / "recipe.toml")
        begun = self._begun(old)
        if not begun and not any(self.path.glob("evals/*/*traces.jsonl*")):
            return
        if stage := self._lengthened(recipe, begun):
            length = {"steps": stage.steps, "epochs": stage.epochs}
            begun[stage.name] = {key: value for key, value in (begun[stage.name] | length).items() if value is not None}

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

    def has_reached(self, recipe: Recipe, stage: str) -> bool:
        """Whether the last stage, or `base`, is evaluated and has nothing left to do. It refuses what `check` does."""
        self.check(recipe)
        if not (self.path / "recipe.toml").exists() or not (stage == "base" or (self.path / "model").exists()):
            return False
        lengthened = self._lengthened(recipe, self._begun(read_toml(self.path / "recipe.toml")))
        return not lengthened and stage in self.results()

    def tidy(self, recipe: Recipe) -> None:
        """Clear away what a killed process left, and reopen a finished stage that the recipe has made longer."""
        files.remove_temporaries(self.path)
        files.remove(self.exchange)
        if (self.path / "recipe.toml").exists():
            stage = self._lengthened(recipe, self._begun(read_toml(self.path / "recipe.toml")))
            if stage and self.stage_model(stage.name).exists():
                files.write_json(self._results, [r for r in files.read_json(self._results) if r["stage"] != stage.name])
                files.remove(self.evaluation(stage.name))
                files.remove(self.stage_model(stage.name))

    def begin(self, recipe: Recipe) -> None:
        if not self._state.exists():
            files.write_json(self._state, {"version": VERSION, "engine": {}})
        if not self._results.exists():
            files.write_json(self._results, [])
        with files.atomic(self.path / "recipe.toml") as draft:
            draft.write_text(tomli_w.dumps(resolved(recipe), multiline_strings=True), encoding="utf-8")

    def adopt(self, other: "RunFolder", stages: Sequence[str], evaluations: Sequence[str]) -> None:
        """Start as a copy of another run's first stages, and of its first evaluations."""
        files.write_json(self._state, {k: v for k, v in files.read_json(other._state).items() if k in _INHERITED})
        files.write_lines(self._metrics, (row for row in files.read_lines(other._metrics) if row["stage"] in stages))
        files.write_json(self._results, [row for row in files.read_json(other._results) if row["stage"] in evaluations])
        places = [f"{kind}/{name}" for kind in ("stages", "rollouts") for name in stages]
        places += [f"evals/{name}" for name in evaluations] + [f"checkpoints/{name}" for name in stages[-1:]]
        for place in places:
            if (other.path / place).exists():
                shutil.copytree(other.path / place, self.path / place, copy_function=_link_weights)

    def remember_engine(self, choose: Callable[[], dict[str, Any]], ranks: int) -> dict[str, Any]:
        """The choices that the run first made on this many ranks, so that a resume computes the same numbers."""
        state = files.read_json(self._state)
        if not state["engine"] or state.get("ranks", 1) != ranks:
            files.write_json(self._state, state := state | {"engine": choose(), "ranks": ranks})
        return state["engine"]

    def remember(self, key: str, value: str) -> str:
        """The first value that the run was given for the key."""
        state = files.read_json(self._state)
        if key not in state:
            files.write_json(self._state, state := state | {key: value})
        return state[key]

    def rewind(self, stage: str, step: int) -> list[dict[str, Any]]:
        """Forget what was logged after the checkpoint that training goes on from. Return the stage's other rows."""
        rows = list(files.recover_lines(self._metrics))
        kept = [
            row
            for row in rows
            if self.stage_model(row["stage"]).exists() or (row["stage"] == stage and row["step"] <= step)
        ]
        files.write_lines(self._metrics, kept)
        for path in self.path.glob(f"rollouts/{stage}/[0-9]*.jsonl"):
            if int(path.stem) > step:
                path.unlink()
        return [row for row in kept if row["stage"] == stage]

    def log(self, row: dict[str, Any], rollouts: Sequence[Trace]) -> None:
        if rollouts:
            path = self.path / "rollouts" / row["stage"] / f"{row['step']:06}.jsonl"
            files.write_lines(path, (trace.to_row() for trace in rollouts))
        files.append_lines(self._metrics, [row])

    def sync_log(self) -> None:
        """A checkpoint must not outlive the rows that led to it."""
        files.sync(self._metrics)

    def steps_logged(self) -> dict[str, int]:
        rows = files.read_lines(self._metrics) if self._metrics.exists() else ()
        return {row["stage"]: row["step"] for row in rows}

    def publish(self, finished: Sequence[str]) -> None:
        """Make the last finished stage's model the run's, and drop the checkpoints that can serve no more.

        That stage keeps its final one, from which it could go on. Each keeps its best, unless that is its end.
        """
        *earlier, last = finished
        files.sync(self.stage_model(last))
        with files.atomic(self.path / "model") as draft:
            shutil.copytree(self.stage_model(last), draft, copy_function=_link_weights)
        checkpoints.prune(self.checkpoints(last), 1)
        logged = self.steps_logged()
        for stage in earlier:
            checkpoints.prune(self.checkpoints(stage), 0)
            if checkpoints.best_step(self.checkpoints(stage)) in (None, logged.get(stage)):
                files.remove(self.checkpoints(stage))

    def results(self) -> dict[str, list[Score]]:
        by_stage: dict[str, list[Score]] = {}
        for row in files.read_json(self._results):
            by_stage.setdefault(row["stage"], []).append(Score.from_row(row))
        return by_stage

    def add_results(self, stage: str, scores: Sequence[Score]) -> None:
        rows = [{"stage": stage, **score.to_row()} for score in scores]
        files.write_json(self._results, [*files.read_json(self._results), *rows])

    def example(self, stage: str) -> Trace | None:
        """A trace of the stage to show: the first that branches, is correct and has agreeing paths, or the nearest."""
        paths = [*sorted(self.path.glob(f"rollouts/{stage}/*.jsonl")), *self.evaluation(stage).glob("traces.jsonl")]
        traces = read_traces(paths[-1]) if paths else ()
        return max(
            traces,
            key=lambda trace: (
                bool(trace.spans),
                trace.correct,
                trace.finish == "stop",
                not path_disagreement([trace]),
            ),
            default=None,
        )

    def _begun(self, stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The stored recipe's stages that have left something to go on from."""
        return {
            stage["name"]: stage
            for stage in stored["stage"]
            if self.stage_model(stage["name"]).exists() or checkpoints.steps_in(self.checkpoints(stage["name"]))
        }

    def _lengthened(self, recipe: Recipe, begun: dict[str, dict[str, Any]]) -> Stage | None:
        """The last stage that has begun, if the recipe gives it another length that its checkpoint can reach."""
        stage = next((each for each in recipe.stage if each.name in list(begun)[-1:]), None)
        if stage is None or not (saved := checkpoints.steps_in(self.checkpoints(stage.name))):
            return None
        old = begun[stage.name]
        if stage.steps:
            reached = self.steps_logged().get(stage.name, 0) + 1 if self.stage_model(stage.name).exists() else saved[-1]
            return stage if stage.steps != old.get("steps") and stage.steps >= reached else None
        return stage if "steps" not in old and (stage.epochs or 1) > old.get("epochs", 1) else None


def _is_free(key: str) -> bool:
    parts = key.split(".")
    return parts[0] in INCIDENTAL_KEYS or (parts[-1] in INCIDENTAL_KEYS and parts[:-1] != ["stage"])


def _link_weights(source: str, target: str) -> None:
    """Weights take no second copy's space. Small files are copied, so that editing one leaves the other."""
    if source.endswith((".safetensors", ".distcp")):
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target)
