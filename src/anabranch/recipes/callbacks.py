"""Callbacks: a user's functions that get each row of a run's metrics and results."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function, FunctionError, UserFunction, names_file


class StopStage(Exception):
    """A callback raises this to end the stage that is training. The stage then counts as finished."""


class Callbacks:
    """Making one loads the functions and checks their signatures."""

    def __init__(self, functions: Sequence[Function] = ()) -> None:
        if not isinstance(functions, list | tuple) or not all(callable(each) or names_file(each) for each in functions):
            raise AnabranchError("callbacks must be a list of functions, or of names such as 'file.py:function'.")
        self._functions = [UserFunction(each, "callback", ("row",)) for each in functions]

    def notify(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Give every function its own copy of every row. Return whether any raised `StopStage`."""
        stop = False
        for row in rows:
            for function in self._functions:
                try:
                    function(json.loads(json.dumps(row)), where=f"on a row of stage {row['stage']}")
                except FunctionError as error:
                    if not isinstance(error.__cause__, StopStage):
                        raise
                    stop = True
        return stop
