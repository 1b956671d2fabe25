"""A run's model as a plain Hugging Face folder with a model card, ready to be shared."""

import shutil
from pathlib import Path

import torch

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import suggest
from anabranch.distributed.devices import choose_precision
from anabranch.errors import AnabranchError
from anabranch.model.loading import load_model
from anabranch.report.card import Exported, model_card
from anabranch.report.folders import RunView, read_folder
from anabranch.storage import files
from anabranch.tokenizer.prompts import messages


def export_model(
    run: str | Path, *, out: str | Path | None = None, stage: str | None = None, precision: str = "fp32"
) -> Path:
    """Write the model after `stage`, by default the last that finished, into a new or empty folder, and return it.

    `out` defaults to `exports/` and the run's name. `precision` is `fp32`, `bf16` or `fp16`.
    """
    folder = read_folder(run)
    out = Path(out or Path("exports", folder.path.name + (f"-{stage}" if stage else ""))).expanduser()
    stage, source = _find_model(folder, stage)
    dtype = choose_precision(precision, torch.device("cpu"))
    _check_target(out, folder.path)
    # Adapters are merged in fp32, so that the weights are rounded only once.
    model = load_model(source, device="cpu", precision="fp32")
    weights = list(model.network.transformer.to(dtype).parameters())
    if not all(weight.isfinite().all() for weight in weights):
        raise AnabranchError(f"Some weights of stage {stage} are not finite in {precision}.")
    exported = Exported(
        name=out.resolve().name,
        stage=stage,
        parameters=sum(weight.numel() for weight in weights),
        precision=str(dtype).removeprefix("torch."),
        branches=model.forks,
        sampling=model.sampling,
        messages=messages(Problem("", "{problem}"), model.prompt, str),
        templated=bool(model.tokenizer.hf.chat_template),
        prompt=model.prompt,
    )
    with files.atomic(out.resolve()) as draft:
        model.save(draft)
        (draft / "README.md").write_text(model_card(folder, exported), encoding="utf-8")
        for file in draft.glob("*.safetensors"):  # Their writer lets nobody else read them.
            shutil.copymode(draft / "README.md", file)
        _check_target(out, folder.path)  # Writing can take minutes, and the rename replaces what is there.
    return out


def _find_model(folder: RunView, stage: str | None) -> tuple[str, Path]:
    if not folder.recipe:
        raise AnabranchError(f"{folder.path} is not a run's folder: it has no recipe.toml.")
    finished = [each["name"] for each in folder.stages if folder.finished(each["name"])]
    if not finished:
        raise AnabranchError(f"No stage of {folder.path} has finished, so it has no model yet.")
    if stage is None and len(finished) < len(folder.stages):
        log.warning(f"The run has not finished. This is its model after stage {finished[-1]}.")
    stage = stage or finished[-1]
    if stage not in finished:
        raise AnabranchError(f"{folder.path} has no finished stage '{stage}'. {suggest(stage, finished)}")
    own = folder.run.stage_model(stage)
    return stage, own if own.exists() or stage != finished[-1] else folder.run.model


def _check_target(out: Path, run: Path) -> None:
    if out.resolve().is_relative_to(run):
        raise AnabranchError(f"{out} is in the run's folder, which an export leaves as it is. Choose another --out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise AnabranchError(f"{out} exists and is not an empty folder. Remove it, or choose another --out.")
