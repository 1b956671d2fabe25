"""Compiles the C kernels for this processor with the system's C compiler, once, into the user's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from anabranch.files import atomic

_FILES = [Path(__file__).with_name(name) for name in ("vectors.h", "products.c", "decode.c")]
_ARGUMENTS = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_SIGNATURES = {
    "linear": "pppp iiiii",
    "product": "pii pii pp iiiii",
    "attend": "pii pii pii pp pppp p iiii di",
    "layer": "pdd ppp pp pppp pp ii",
}


def load() -> ctypes.CDLL:
    """Raises `OSError` where there is no compiler with OpenMP."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), native, "-O2", "-ffp-contract=fast", "-fopenmp"]
    # The predefined macros name the compiler and the processor's instructions, which differ between the machines
    # that share a home folder on a cluster.
    macros = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
    sources = b"".join(path.read_bytes() for path in _FILES)
    digest = hashlib.blake2b(macros + repr(compiler).encode() + sources, digest_size=8).hexdigest()
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anabranch")
        return _open(compiler, cache / f"cpu-{digest}.so")
    except (OSError, RuntimeError):  # There is no home, or it is read-only.
        with tempfile.TemporaryDirectory() as folder:
            return _open(compiler, Path(folder, "cpu.so"))


def _open(compiler: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        with atomic(path) as draft:
            _run([*compiler, "-shared", "-fPIC", *map(str, _FILES[1:]), "-o", str(draft), "-lm"])
    library = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_ARGUMENTS[code] for code in signature if code != " "], None
    return library


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise OSError(next((line for line in lines if "error" in line), f"{command[0]} failed"))
    return done.stdout
