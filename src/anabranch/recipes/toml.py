"""Recipes as TOML: the built-in ones, a user's file, `--set` changes, and the resolved copy that a run keeps."""

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from anabranch.core.settings import Decoding, Prompt, Settings, read_template, suggest
from anabranch.data import Data
from anabranch.data.sources import split_path
from anabranch.errors import AnabranchError
from anabranch.functions.calling import names_file
from anabranch.recipes.recipe import FUNCTION_KEYS, Recipe
from anabranch.storage.files import read_toml

# The key that a plain string stands for, in settings that are either a string or a table.
_SHORT_FORMS = {"data": "source", "prompt": "template"}
_PRIVATE_IN_ADDRESS = re.compile(r"[^/]*@|\?.*")
_VARIABLE = re.compile(r"\$?[A-Z_][A-Z0-9_]*")


class BuiltIn(NamedTuple):
    """The TOML files that a package ships in its `builtin` folder."""

    package: str
    noun: str

    def descriptions(self) -> dict[str, str]:
        return {name: tomllib.loads(text)["description"] for name, text in self._texts().items()}

    def text(self, name: str) -> str:
        if name not in (texts := self._texts()):
            raise AnabranchError(f"'{name}' is neither a file nor a built-in {self.noun}. {suggest(name, texts)}")
        return texts[name]

    def _texts(self) -> dict[str, str]:
        found = (file for file in (resources.files(self.package) / "builtin").iterdir() if file.name.endswith(".toml"))
        return dict(sorted((file.name.removesuffix(".toml"), file.read_text("utf-8")) for file in found))


RECIPES = BuiltIn("anabranch.recipes", "recipe")


def load_recipe(source: str | Path | Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Recipe:
    """Paths in a file are relative to it, and otherwise to the working directory."""
    here = Path.cwd()
    values, folder = read_recipe(source, here)
    return Recipe.parse(with_changes(values, changes or {}, (here, folder)))


def read_recipe(source: str | Path | Mapping[str, Any], here: Path) -> tuple[dict[str, Any], Path]:
    """A recipe's unchecked values with their paths made absolute, and the folder that they were relative to."""
    if isinstance(source, Mapping):
        values, folder = dict(source), here
    elif (here / source).is_file():
        values, folder = read_toml(here / source), (here / source).absolute().parent
    else:
        values, folder = tomllib.loads(RECIPES.text(str(source))), here
    return _anchored(values, (folder, here)), folder


def with_changes(values: dict[str, Any], changes: Mapping[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    """A path in a change is relative to the first of the folders that has it."""
    for key, value in changes.items():
        values = _changed(values, key.split("."), value, key)
    return _anchored(values, folders)


def resolved(recipe: Recipe, *, defaults: bool = True) -> dict[str, Any]:
    """Plain values, with the defaults written out. Python objects become a description that tells them apart.

    It is stored and sent to trackers, so it lacks whatever may be a key: an address's password and query, and a value
    that stands in place of a variable's name.
    """
    return _plain(recipe, "", overrides=False, defaults=defaults)


def _plain(value: Any, key: str, overrides: bool, defaults: bool) -> Any:
    if isinstance(value, Settings):
        if overrides and isinstance(value, Decoding | Prompt):
            value = value.given()
        else:
            value = {k: v for k, v in value if defaults or isinstance(v, Settings) or v != _default(value, k)}
    if isinstance(value, Mapping):
        return {
            k: _plain(v, k, overrides or k in ("stage", "eval"), defaults) for k, v in value.items() if v is not None
        }
    if key == "source" and isinstance(value, list):
        digest = hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()
        return f"<{len(value)} rows in memory, {digest}>"
    if isinstance(value, list | tuple):
        return [_plain(each, key, overrides, defaults) for each in value]
    if isinstance(value, str) and key in ("endpoint", "urls"):
        return _PRIVATE_IN_ADDRESS.sub("", value)
    if isinstance(value, str) and key.endswith("key_variable"):
        return value if value in os.environ or _VARIABLE.fullmatch(value) else "<not a variable>"
    return f"<function {getattr(value, '__qualname__', type(value).__name__)}>" if callable(value) else value


def _default(settings: Settings, key: str) -> Any:
    return type(settings).model_fields[key].get_default(call_default_factory=True)


def _changed(table: Any, path: Sequence[str], value: Any, key: str) -> Any:
    if not path:
        return value
    first, *rest = path
    if isinstance(table, list):
        names = [
            str(each.get("name", each.get("kind", i)) if isinstance(each, Mapping) else i)
            for i, each in enumerate(table)
        ]
        if first not in names:
            raise AnabranchError(f"Cannot set {key}: no entry is called '{first}'. {suggest(first, names)}")
        return [
            _changed(each, rest, value, key) if name == first else each for name, each in zip(names, table, strict=True)
        ]
    if not isinstance(table, Mapping):
        raise AnabranchError(f"Cannot set {key}: what comes before '{first}' is not a table.")
    inner = table.get(first, {})
    if isinstance(inner, str) and first in _SHORT_FORMS:
        inner = {_SHORT_FORMS[first]: inner}
    return {**table, first: _changed(inner, rest, value, key)}


def _anchored(value: Any, folders: Sequence[Path], key: str = "") -> Any:
    """Make paths absolute from the first folder in which they exist, and read prompt files."""
    name = key.rpartition(".")[2]
    if name == "source" and not isinstance(value, str | Path):
        return value
    if isinstance(value, Mapping):
        return {inner: _anchored(each, folders, f"{key}.{inner}") for inner, each in value.items()}
    if isinstance(value, list):
        return value if key == ".stage.data" else [_anchored(each, folders, key) for each in value]
    if not isinstance(value, str | Path) or not value:
        return value
    value = str(value)
    if name in ("data", "source"):
        folder = next((folder for folder in folders if split_path(value, folder)), folders[0])
        return Data.parse(value).relative_to(folder).source
    if name in ("prompt", "template"):
        return read_template(value, *folders)
    if key in (".model.name", ".stage.verify.judge", ".stage.teacher"):
        return _existing(value, folders)
    if name in FUNCTION_KEYS and names_file(value):
        file, _, function = value.rpartition(":")
        return f"{_existing(file, folders)}:{function}"
    return value


def _existing(path: str, folders: Sequence[Path]) -> str:
    return next((str((folder / path).resolve()) for folder in folders if (folder / path).exists()), path)
