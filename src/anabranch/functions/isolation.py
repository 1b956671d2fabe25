"""Keeps what a user's function changes, in its arguments or in the process, from reaching the rest of a run."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def copied(value: Any) -> Any:
    """A deep copy that is quick on long lists of numbers. Callables, and objects that refuse a copy, are shared."""
    kind = type(value)
    if kind in _SCALARS or callable(value):
        return value
    if kind is list or kind is tuple:
        return kind(value if _SCALARS.issuperset(map(type, value)) else map(copied, value))
    if kind is dict:
        return {key: copied(each) for key, each in value.items()}
    if kind.__module__.startswith("anabranch."):
        if is_dataclass(kind):  # The copy has none of the original's cached properties.
            return replace(value, **{each.name: copied(getattr(value, each.name)) for each in fields(kind)})
        if isinstance(value, tuple):  # Our named tuples hold nothing that can change.
            return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.clone()  # Gradients flow through it.
    with suppress(Exception):
        return deepcopy(value)
    return value


@contextmanager
def process_restored() -> Iterator[None]:
    """After the block, the directory, the streams, the signals that stop a run and PyTorch's modes are as before."""
    with ExitStack() as stack:

        def keep(read: Callable[[], Any], write: Callable[[Any], object]) -> None:
            if (before := _current(read)) is not None:
                stack.callback(lambda: write(before) if _current(read) != before else None)

        keep(os.getcwd, os.chdir)
        for name in ("stdout", "stderr"):
            keep(partial(getattr, sys, name), partial(setattr, sys, name))
        for number in (signal.SIGINT, signal.SIGTERM):
            keep(partial(signal.getsignal, number), partial(signal.signal, number))
        if torch := sys.modules.get("torch"):
            keep(torch.get_num_threads, torch.set_num_threads)
            keep(torch.get_default_dtype, torch.set_default_dtype)
            # Naming the CPU as the default would slow every later call of PyTorch.
            keep(torch.get_default_device, lambda old: torch.set_default_device(None if old.type == "cpu" else old))
            keep(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
            keep(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
            has_gradients = torch.is_grad_enabled()
            # Leaving this restores the modes of inference, gradients and autocast. Entering it sets that of gradients.
            stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled()))
            torch.set_grad_enabled(has_gradients)
        yield


def _current(read: Callable[[], Any]) -> Any:
    """None where a setting cannot be read, as when the directory has been deleted."""
    with suppress(OSError, RuntimeError):
        return read()
