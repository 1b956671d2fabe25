"""A run's model as a plain Hugging Face folder with a model card, ready to be shared."""

from pathlib import Path
from typing import NamedTuple

import torch

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import suggest
from anabranch.distributed.devices import choose_precision
from anabranch.errors import AnabranchError
from anabranch.model import freezing
from anabranch.model.loading import load_model
from anabranch.report.card import Exported, model_card
from anabranch.report.folders import RunView, read_folder
from anabranch.storage import files
from anabranch.storage.outputs import CHECKPOINT_FILE
from anabranch.storage.run_folder import RunFolder, run_around
from anabranch.tokenizer.prompts import messages


class _Source(NamedTuple):
    path: Path
    name: str
    folder: RunView
    stage: str
    step: int | None = None


def export_model(
    run: str | Path, *, out: str | Path | None = None, stage: str | None = None, precision: str = "fp32"
) -> Path:
    """Write a run's model, or a checkpoint's, into a new or empty folder, and return that.

    A run's model is the one after `stage`, by default the last that finished. `out` defaults to `exports/` and the
    run's name. `precision` is `fp32`, `bf16` or `fp16`.
    """
    given = Path(run).expanduser().resolve()
    is_checkpoint = (given / CHECKPOINT_FILE).exists()
    if is_checkpoint and stage:
        raise AnabranchError(f"{run} is a checkpoint, so there is no stage to choose.")
    source = _find_checkpoint(given) if is_checkpoint else _find_model(read_folder(run), stage)
    out = Path(out or Path("exports", source.name)).expanduser()
    dtype = choose_precision(precision, torch.device("cpu"))
    _check_target(out, source.folder.path)
    # Adapters are merged in fp32, so that the weights are rounded only once.
    model = load_model(source.path, device="cpu", precision="fp32")
    if table := source.folder.stages_until(source.stage).get(source.stage):
        model.scoring = table.get("scoring")  # A model of 0.1.0 does not record it.
    freezing.thaw(model.network)
    weights = list(model.network.transformer.to(dtype).parameters())
    if not all(weight.isfinite().all() for weight in weights):
        raise AnabranchError(f"Some weights of {source.path} are not finite in {precision}.")
    exported = Exported(
        name=out.resolve().name,
        stage=source.stage,
        step=source.step,
        parameters=sum(weight.numel() for weight in weights),
        precision=str(dtype).removeprefix("torch."),
        branches=model.forks,
        flat=model.scoring == "flat",
        calls=bool(model.tokenizer.grammar.calls),
        sampling=model.sampling,
        messages=messages(Problem("", "{problem}"), model.prompt, str),
        templated=bool(model.tokenizer.hf.chat_template),
        prompt=model.prompt,
    )
    with files.atomic(out.resolve()) as draft:
        model.save(draft)
        (draft / "README.md").write_text(model_card(source.folder, exported), encoding="utf-8")
        _check_target(out, source.folder.path)  # Writing can take minutes, and the rename replaces what is there.
    if model.forks:
        log.info(
            "This model forks in Anabranch, and in transformers with trust_remote_code=True. Other engines "
            f"{'write its paths one after another' if exported.flat else 'stop at its first fork'}. See its README.md."
        )
    return out


def _find_checkpoint(path: Path) -> _Source:
    """One that has left its run gets a card without a recipe or results."""
    step, run = files.read_json(path / CHECKPOINT_FILE).get("step"), run_around(path)
    if run is None:
        return _Source(path, path.name, RunView(RunFolder(path), {}, [], {}, {}), "", step)
    return _Source(
        path, f"{run.path.name}-{path.parent.name}-{path.name}", read_folder(run.path), path.parent.name, step
    )


def _find_model(folder: RunView, stage: str | None) -> _Source:
    if not folder.recipe:
        raise AnabranchError(f"{folder.path} is not a run's folder: it has no recipe.toml.")
    finished = [each["name"] for each in folder.stages if folder.finished(each["name"])]
    if not finished:
        raise AnabranchError(f"No stage of {folder.path} has finished, so it has no model yet.")
    if stage is None and len(finished) < len(folder.stages):
        log.warning(f"The run has not finished. This is its model after stage {finished[-1]}.")
    name = folder.path.name + (f"-{stage}" if stage else "")
    stage = stage or finished[-1]
    if stage not in finished:
        raise AnabranchError(f"{folder.path} has no finished stage '{stage}'. {suggest(stage, finished)}")
    own = folder.run.stage_model(stage)
    return _Source(own if own.exists() or stage != finished[-1] else folder.run.model, name, folder, stage)


def _check_target(out: Path, run: Path) -> None:
    if out.resolve().is_relative_to(run):
        raise AnabranchError(f"{out} is in the run's folder, which an export leaves as it is. Choose another --out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise AnabranchError(f"{out} exists and is not an empty folder. Remove it, or choose another --out.")
