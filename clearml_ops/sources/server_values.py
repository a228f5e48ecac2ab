"""ClearML stores values as text. These read them back by their stored type, never by their looks."""

import ast
import json
import math
import re
from collections.abc import Callable
from typing import Any

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?)")
_INCLUDE = re.compile(r'(?<!")include\s*(?:["#/]|\w+\s*\()', re.IGNORECASE)


def typed_value(text: Any, kind: str | None) -> Any:
    kind = (kind or "").partition("/")[0]
    if not isinstance(text, str) or kind == "str":
        return text
    if not text:
        return None
    readers: dict[str, Callable[[str], Any]] = {
        "int": int,
        "float": _finite_float,
        "bool": lambda word: {"true": True, "false": False}[word.lower()],
        **dict.fromkeys(("list", "tuple", "dict"), _container),
    }
    try:
        return readers[kind](text)
    except (KeyError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def configuration_value(text: Any, kind: str | None) -> Any:
    """The SDK writes a dictionary as HOCON. Includes and variables are left as text: they would read this machine."""
    if not isinstance(text, str) or kind not in ("dictionary", "json", "hocon"):
        return text
    if kind != "json" and _INCLUDE.search(text):
        return text
    from pyhocon import ConfigFactory

    try:
        if kind == "json":
            return json.loads(text)
        return ConfigFactory.parse_string(text, resolve=False).as_plain_ordered_dict()
    except Exception:  # noqa: BLE001 - the parser raises many kinds
        return text


def log_lines(message: str) -> list[str]:
    """An event's lines as a terminal would have left them: of a progress bar, only its last state."""
    lines = _ESCAPE_SEQUENCE.sub("", message).removesuffix("\n").split("\n")
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def _finite_float(text: str) -> float | str:
    return value if math.isfinite(value := float(text)) else text


def _container(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text)))


def long_enough(name: str) -> str:
    """The server refuses names of under three characters."""
    return name.ljust(3, "_")
