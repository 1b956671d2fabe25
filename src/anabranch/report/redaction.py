"""Reports and model cards get passed on, so the settings in them name no local folder, server or secret."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_KEY = re.compile(r"(?:^|[._-])(?:endpoint|urls?|key|token|secret|password|authorization)$", re.IGNORECASE)
_SECRET = re.compile(r"\b(?:hf_|sk-|ghp_)[\w-]{16,}|(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+)\?\S+")
_ROOT = r"(?:~?/|[A-Za-z]:\\|\\\\)"
_FOLDERS_IN_PROSE = re.compile(rf"(?:file://|(?<![^\s\"'`(=])){_ROOT}(?:[\w.@+-]+[/\\])+")
_PROSE_KEYS = ("description", "prompt", "template", "system")


def redacted(value: Any, key: str = "") -> Any:
    """A copy of the settings in which secrets are withheld, and a path keeps only its last name."""
    if isinstance(value, Mapping):
        return {name: redacted(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [redacted(each, key) for each in value]
    if not isinstance(value, str):
        return value
    if _SECRET_KEY.search(key):
        return "<withheld>"
    if key.rpartition(".")[2] not in _PROSE_KEYS and re.match(_ROOT, value):
        value = re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return _FOLDERS_IN_PROSE.sub("", _SECRET.sub("<withheld>", _QUERY.sub(r"\1", value)))
