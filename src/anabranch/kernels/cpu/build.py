"""Compiles the C kernels for this processor with the system's C compiler, once, into the user's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from anabranch.storage.files import atomic

_SOURCES = sorted(Path(__file__).parent.glob("*.c"))
_HEADERS = sorted(Path(__file__).parent.glob("*.h"))


def load() -> ctypes.CDLL:
    """Raises `OSError` where there is no compiler with OpenMP."""
    file = name()
    try:
        return _open(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anabranch", file))
    except (OSError, RuntimeError):  # There is no home, or it is read-only.
        with tempfile.TemporaryDirectory() as folder:
            return _open(Path(folder, file))


def name() -> str:
    """The library's file name, which depends on the sources, the compiler and the processor's instructions.

    The machines of a cluster may share a home folder and differ in the last two, which the predefined macros reveal.
    """
    macros = sorted(_run([*_compiler(), "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    inputs = repr((macros, _compiler(), [path.read_bytes() for path in _HEADERS + _SOURCES]))
    return f"cpu-{hashlib.blake2b(inputs.encode(), digest_size=8).hexdigest()}.so"


def _compiler() -> list[str]:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    return [*shlex.split(os.environ.get("CC") or "cc"), native, "-O2", "-ffp-contract=fast", "-fopenmp"]


def _open(path: Path) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    with atomic(path) as temporary:
        _run([*_compiler(), "-shared", "-fPIC", *map(str, _SOURCES), "-o", str(temporary), "-lm"])
    return ctypes.CDLL(str(path))


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise OSError(next((line for line in lines if "error" in line), f"{command[0]} failed"))
    return done.stdout
