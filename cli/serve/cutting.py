"""Keeping a reply small enough for an agent's context, and saying what was left out."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from mlkit_core.operation import Operation, Request

MAX_CHARACTERS = 36_000
"""About 20,000 tokens where the JSON is all numbers, and half as many where it is prose."""
FEWEST_POINTS = 50
MAX_FIELDS = 60
"""An object with more keys than this is a user's mapping, and not one of the results' own."""

Document = dict[str, Any]


def as_json(document: Document) -> str:
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False)


async def fitted(
    operation: Operation[Any, Any], request: Request, run: Callable[[Request], Awaitable[Document]]
) -> Document:
    """A read is asked again for less, so that its cursor stays true. What is still too large is trimmed."""
    document, lowered = await run(request), dict[str, int]()
    while operation.safety.read_only and (share := MAX_CHARACTERS / _size(document)) < 1:
        if not (less := _ask_for_less(request, document, 0.9 * share)):
            break
        lowered |= less
        request = request.model_copy(update=less)
        document = await run(request)

    notes = [f"{name} was lowered to {value}." for name, value in lowered.items()]
    if document.get("next_cursor") and lowered:
        notes.append("Pass next_cursor as cursor for the rest.")
    whole, characters = document, MAX_CHARACTERS
    while _size(document) > MAX_CHARACTERS and characters > 1:
        characters = characters * 2 // 3
        document = _trimmed(whole, characters)
    if document is not whole:
        notes.append("Long texts end in … and long lists were shortened.")
    if document is not whole or "points" in lowered:
        # Running a write again would repeat it.
        reader = (
            operation.command if operation.safety.read_only else "session show" if "session_id" in document else None
        )
        notes += ["Ask for less at once to get more of each."] * operation.safety.read_only
        notes += [f"The command `mlkit {reader} --json` gives all of it."] * bool(reader)
    return document | {"cut": " ".join(["The reply was too large.", *notes])} if notes else document


def _size(document: Document) -> int:
    """In bytes, since a script that needs more of them also needs more tokens."""
    return len(as_json(document).encode(errors="replace"))


def _ask_for_less(request: Request, document: Document, share: float) -> dict[str, int]:
    if (points := getattr(request, "points", None) or 0) > FEWEST_POINTS:
        return {"points": max(FEWEST_POINTS, min(int(points * share), MAX_CHARACTERS // 10))}
    listed = sum(len(value) for key, value in document.items() if isinstance(value, list) and key != "warnings")
    for name in ("limit", "tail"):
        if (most := min(listed, getattr(request, name, 0))) > 1:
            return {name: max(1, int(most * share))}
    return {}


def _trimmed(value: Any, characters: int) -> Any:
    entries = max(2, characters // 20)
    match value:
        case str() if len(value) > max(100, characters):
            return value[: max(100, characters)] + "…"
        case list():
            return [_trimmed(each, characters) for each in value[:entries]]
        case dict():
            kept = list(value.items())[: max(MAX_FIELDS, entries)]
            return {key[:1000]: _trimmed(each, characters) for key, each in kept}
    return value
