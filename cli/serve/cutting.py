"""Keeping a reply small enough for an agent's context, and saying what was left out."""

import json
from typing import Any

from clearml_ops.domain.curves import downsample
from clearml_ops.domain.entities import Point
from mlkit_core.operation import Request
from mlkit_core.page import CursorRequest

MAX_BYTES = 36_000
"""Of a result as it is sent, which holds its document twice: as text, and as structured content."""
ROOM_FOR_THE_NOTE = 1000
FEWEST_POINTS = 50
MAX_FIELDS = 60
"""An object with more keys than this is a user's mapping, and not one of the results' own."""
Document = dict[str, Any]


def as_json(document: Any) -> str:
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False)


def fitted(document: Document, request: Request) -> Document:
    """Curves are thinned and pages shortened, with a cursor that stays true. What is still too large is trimmed."""
    notes = {}
    while (share := (MAX_BYTES - ROOM_FOR_THE_NOTE) / _size(document)) < 1:
        if points := _thin_curves(document, 0.9 * share):
            notes["points"] = f"points was lowered to {points}."
        elif rows := _shorten_page(document, request, 0.9 * share):
            notes["rows"] = f"It has only {rows} rows. Pass next_cursor as cursor for the rest."
        else:
            break
    whole, characters = document, MAX_BYTES
    while _size(document) > MAX_BYTES - ROOM_FOR_THE_NOTE and characters > 1:
        characters = characters * 2 // 3
        document = _trimmed(whole, characters)
        notes["texts"] = "Long texts end in … and long lists were shortened."
    if notes.keys() - {"rows"} and hasattr(request, "metrics"):
        notes["more"] = "Name fewer metrics to get more of each."
    return document | {"cut": " ".join(["The reply was too large.", *notes.values()])} if notes else document


def series_in(document: Document) -> list[Document]:
    holders = document["tasks"] if isinstance(document.get("tasks"), list) else [document]
    return [series for each in holders if isinstance(each.get("metrics"), list) for series in each["metrics"]]


def _size(document: Document) -> int:
    """In bytes, since a script that needs more of them also needs more tokens."""
    return len(as_json([text := as_json(document)]).encode(errors="replace")) + len(text.encode(errors="replace"))


def _thin_curves(document: Document, share: float) -> int | None:
    curved = [series for series in series_in(document) if series["curve"]]
    if (longest := max((len(series["curve"]) for series in curved), default=0)) <= FEWEST_POINTS:
        return None
    points = max(FEWEST_POINTS, int(longest * share))
    for series in curved:
        series["curve"] = list(map(list, downsample(list(map(Point._make, series["curve"])), points)))
    return points


def _shorten_page(document: Document, request: Request, share: float) -> int | None:
    lists = [value for key, value in document.items() if isinstance(value, list) and key not in ("warnings", "tools")]
    if "next_cursor" not in document or (rows := sum(map(len, lists))) <= 1:
        return None
    kept = room = max(1, int(rows * share))
    if isinstance(request, CursorRequest):
        for each in lists:
            del each[room:]
            room -= len(each)
        document |= request.counts(kept, document["total"])
    else:  # a log, whose cursor counts lines from the end
        del lists[0][:-kept]
        document |= {"truncated": True, "next_cursor": str(int(getattr(request, "cursor", None) or 0) + kept)}
    return kept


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
