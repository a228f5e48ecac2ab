"""The results of requests that carried an id, for a retry to be given."""

import time
from typing import NamedTuple

from mlkit_core.store.database import transaction

KEPT_SECONDS = 30 * 24 * 3600


class StoredResult(NamedTuple):
    arguments_digest: str
    result_json: str


def find_result(key: str) -> StoredResult | None:
    with transaction() as db:
        row = db.execute("SELECT arguments_digest, result FROM answers WHERE key = ?", (key,)).fetchone()
    return StoredResult(*row) if row else None


def save_result(key: str, stored: StoredResult) -> None:
    with transaction(durable=True) as db:
        db.execute("DELETE FROM answers WHERE created < ?", (time.time() - KEPT_SECONDS,))
        db.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", (key, *stored, time.time()))
