"""Models that the operator has given a name."""

from dataclasses import astuple, dataclass

from mlkit_core.store.database import transaction


@dataclass(frozen=True)
class Registered:
    name: str
    model: str
    adapter: str | None
    url: str | None
    api_key_env: str | None


def all_registered() -> list[Registered]:
    with transaction() as db:
        return [Registered(**row) for row in db.execute("SELECT * FROM registered_models ORDER BY name")]


def find_registered(name: str) -> Registered | None:
    return next((entry for entry in all_registered() if entry.name == name), None)


def save_registered(entry: Registered) -> None:
    with transaction() as db:
        db.execute("INSERT OR REPLACE INTO registered_models VALUES (?, ?, ?, ?, ?)", astuple(entry))


def delete_registered(name: str) -> None:
    with transaction() as db:
        db.execute("DELETE FROM registered_models WHERE name = ?", (name,))
