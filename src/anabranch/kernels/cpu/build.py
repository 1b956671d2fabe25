"""Compiles a library for this processor with the system's compiler, once, into the user's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from anabranch.storage.files import atomic

_HERE = Path(__file__).parent


class Library(NamedTuple):
    compiler: list[str]
    sources: list[Path]
    flags: list[str]

    def load(self) -> ctypes.CDLL:
        """Raises `OSError` where it cannot be compiled."""
        file = self.name()
        try:
            return self._open(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anabranch", file))
        except (OSError, RuntimeError):  # There is no home, or it is read-only.
            with tempfile.TemporaryDirectory() as folder:
                return self._open(Path(folder, file))

    def name(self) -> str:
        """The file's name, which depends on the sources, PyTorch, the compiler and the processor's instructions.

        The machines of a cluster may share a home folder and differ in the last two, which predefined macros reveal.
        """
        macros = sorted(_run([*self.compiler, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
        texts = [path.read_bytes() for path in (*self.sources, *sorted(_HERE.glob("*.h")))]
        inputs = repr((macros, self.compiler, torch.__version__, texts))
        return f"cpu-{hashlib.blake2b(inputs.encode(), digest_size=8).hexdigest()}.so"

    def _open(self, path: Path) -> ctypes.CDLL:
        """A library ends with its own digest, since loading one that is damaged could kill the process."""
        with suppress(OSError):
            stored = path.read_bytes()
            if stored == _sealed(stored[: -hashlib.sha256().digest_size]):
                return ctypes.CDLL(str(path))
        with atomic(path) as temporary:
            _run([*self.compiler, "-shared", "-fPIC", *map(str, self.sources), "-o", str(temporary), *self.flags])
            temporary.write_bytes(_sealed(temporary.read_bytes()))
        return ctypes.CDLL(str(path))


def kernels(*flags: str) -> Library:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), native, "-O2", "-ffp-contract=fast", "-fopenmp", *flags]
    return Library(compiler, sorted(_HERE.glob("*.c")), ["-lm"])


def arena() -> Library:
    pytorch = Path(torch.__file__).parent
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), "-O2"]
    flags = ["-std=c++20", f"-I{pytorch / 'include'}", f"-L{pytorch / 'lib'}", "-lc10"]
    return Library(compiler, [_HERE / "arena.cpp"], flags)


def _sealed(contents: bytes) -> bytes:
    return contents + hashlib.sha256(contents).digest()


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise OSError(next((line for line in lines if "error" in line), f"{command[0]} failed"))
    return done.stdout
