"""Imports a user's Python file by its path.

The file runs once, and again only when it has been edited. It imports the files beside it as a script would. Its
module's name spells out its path, so a process that is started by `spawn` can import it from that name alone.
"""

import importlib.util
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from anabranch.functions.identity import digest_file

__path__: list[str] = []  # This makes the module a package, under which users' files are imported.

_siblings: dict[str, tuple[Path, str]] = {}
"""For each module that users' files can import from their own folder, its file and that file's digest."""


def import_file(file: Path) -> ModuleType:
    file = file.resolve()
    digest = digest_file(file)
    if _siblings.get(file.stem) == (file, digest) and file.stem in sys.modules:
        return sys.modules[file.stem]  # Another of the user's files has imported it.
    return importlib.import_module(f"{__name__}.{digest}_{os.fsencode(file).hex()}")


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        file = os.fsdecode(bytes.fromhex(name.rpartition("_")[2]))
        return importlib.util.spec_from_file_location(name, file, loader=cls(name, file))

    def exec_module(self, module: ModuleType) -> None:
        """The file's folder comes first while it runs. Afterwards it comes last, where it can hide no library."""
        file = Path(self.path)
        folder = str(file.parent)
        _forget_outdated_siblings(file.parent)
        known, writes_no_bytecode = set(sys.modules), sys.dont_write_bytecode
        sys.path.insert(0, folder)
        sys.dont_write_bytecode = True  # Cached bytecode misses an edit within the same second.
        importlib.invalidate_caches()
        try:
            if _is_free_name(file):  # A file beside it may import it in turn, which must not run it again.
                sys.modules[file.stem] = module
            exec(self.source_to_code(file.read_bytes(), self.path), vars(module))
        except BaseException:
            if sys.modules.get(file.stem) is module:
                del sys.modules[file.stem]
            raise
        finally:
            sys.dont_write_bytecode = writes_no_bytecode
            with suppress(ValueError):
                sys.path.remove(folder)
            if folder not in sys.path:
                sys.path.append(folder)
            for name in sys.modules.keys() - known:
                _remember_if_sibling(name, file.parent)


def _is_free_name(file: Path) -> bool:
    """Whether `import NAME` would find this file, and has not yet been used."""
    is_unused = file.stem.isidentifier() and file.stem not in sys.modules
    return is_unused and getattr(importlib.util.find_spec(file.stem), "origin", None) == str(file)


def _forget_outdated_siblings(folder: Path) -> None:
    for file, digest in _siblings.values():
        if not (file.is_relative_to(folder) and file.is_file() and digest_file(file) == digest):
            while _siblings:  # Any of them may hold what it imported from that one.
                sys.modules.pop(_siblings.popitem()[0], None)
            return


def _remember_if_sibling(name: str, folder: Path) -> None:
    place = folder.joinpath(*name.split("."))
    file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
    if file in (place.with_name(f"{place.name}.py"), place / "__init__.py"):
        _siblings[name] = file, digest_file(file)


sys.meta_path.append(_Importer)
