"""Pages of a listing."""

import base64
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from mlkit_core.errors import BadInput
from mlkit_core.operation import Flag, Request, Result
from mlkit_core.text import digest_of

ItemT = TypeVar("ItemT", bound=Result)


class Page(Result, Generic[ItemT]):
    items: list[ItemT]
    """This page's rows."""
    total: int
    """The rows on all pages."""
    next_cursor: str | None
    """Pass this as the cursor for the next page; null on the last."""


@dataclass(frozen=True)
class Window:
    start: int = 0
    size: int | None = None
    """None for all the rest."""

    def of(self, rows: list[Any]) -> list[Any]:
        return rows[self.start :][: self.size]


class PageRequest(Request):
    limit: Annotated[int, Field(ge=1, le=10_000)] = 20
    """The most rows to give."""
    cursor: str | None = None
    """Where to go on from, as the page before gave it."""
    all: Annotated[bool, Flag(for_tools=False)] = False
    """Give every row, whatever the limit."""

    def window(self) -> Window:
        start = 0
        if self.cursor:
            try:
                start = int(base64.urlsafe_b64decode(self.cursor).partition(b":")[0])
            except ValueError:
                start = -1
            if start < 0 or self.cursor != self._cursor_at(start):
                hint = "Pass next_cursor as it was given, with the same filters."
                raise BadInput("bad_cursor", "The cursor does not belong to this listing.", hint)
        return Window(start, None if self.all else self.limit)

    def page(self, items: list[Any], total: int) -> dict[str, Any]:
        """The fields of a `Page` that holds `items`, the rows in `window()`."""
        end = self.window().start + len(items)
        more = items and end < total and not self.all
        return {"items": items, "total": total, "next_cursor": self._cursor_at(end) if more else None}

    def _cursor_at(self, start: int) -> str:
        listing = self.model_dump_json(exclude=set(PageRequest.model_fields))
        digest = digest_of(listing)[:6]
        return base64.urlsafe_b64encode(f"{start}:{digest}".encode()).decode()
