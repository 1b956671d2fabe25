"""Imports a user's Python file by its path.

The file runs once, and again only when it has been edited. It imports the files beside it as a script would. Its
module's name spells out its path, so a process that is started by `spawn` can import it from that name alone.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from anabranch.functions.identity import digest_file

__path__: list[str] = []  # This makes the module a package, under which users' files are imported.

_loaded: dict[Path, str] = {}
"""The digest that each file had when it was run."""
_siblings: dict[str, tuple[Path, str]] = {}
"""For each module that users' files imported from their own folder, its file and that file's digest."""


def import_file(file: Path) -> ModuleType:
    file = file.resolve()
    name, digest = f"{__name__}.{os.fsencode(file).hex()}", digest_file(file)
    if _siblings.get(file.stem) == (file, digest) and file.stem in sys.modules:
        return sys.modules[file.stem]  # Another of the user's files has imported it.
    if _loaded.get(file) != digest:
        sys.modules.pop(name, None)
    module = importlib.import_module(name)
    _loaded[file] = digest
    return module


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, spelled = name.rpartition(".")
        if package != __name__:
            return None
        file = os.fsdecode(bytes.fromhex(spelled))
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        file = Path(self.path)
        with _importing_from(file.parent):
            if _is_free_name(file):  # A file beside it may import it in turn, which must not run it again.
                sys.modules[file.stem] = module
            try:  # Cached bytecode is passed over, since it misses an edit within the same second.
                exec(self.source_to_code(file.read_bytes(), self.path), vars(module))
            except BaseException:
                if sys.modules.get(file.stem) is module:
                    del sys.modules[file.stem]
                raise


def _is_free_name(file: Path) -> bool:
    """Whether `import NAME` would find this file, and has not yet been used."""
    if not file.stem.isidentifier() or file.stem in sys.modules:
        return False
    return getattr(importlib.util.find_spec(file.stem), "origin", None) == str(file)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder comes first in the block. Afterwards it comes last, where its files can hide no library."""
    if not all(file.is_relative_to(folder) and _is_unchanged(file, digest) for file, digest in _siblings.values()):
        for name in _siblings:
            sys.modules.pop(name, None)
        _siblings.clear()
    known, writes_no_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
        with suppress(ValueError):
            sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        for name in sys.modules.keys() - known:
            _remember_if_sibling(name, folder)


def _remember_if_sibling(name: str, folder: Path) -> None:
    place = folder.joinpath(*name.split("."))
    file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
    if file in (place.with_name(f"{place.name}.py"), place / "__init__.py"):
        _siblings[name] = file, digest_file(file)


def _is_unchanged(file: Path, digest: str) -> bool:
    return file.is_file() and digest_file(file) == digest


sys.meta_path.append(_Finder())
