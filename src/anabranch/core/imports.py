"""Imports large libraries faster, in a process that is all our own."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def uncollected() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector should pass them over."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton reports a leak if its objects outlive the interpreter.


def import_models() -> None:
    """Import PyTorch and transformers, before any of the user's code."""
    if "torch" not in sys.modules:
        with uncollected():
            import_module("anabranch.model.loading")
