"""Training runs: finding them, and changing their records."""

import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mlkit_core.errors import BadInput, MlkitError, NotFound
from mlkit_core.files import STAGING, sole_writer
from mlkit_core.locks import is_held
from mlkit_core.store.database import transaction
from mlkit_core.store.history import SINGLE_STEP, SINGLE_VALUES, add_points
from mlkit_core.store.run_file import recorded_run
from mlkit_core.text import digest_of

Status = Literal["queued", "in_progress", "completed", "stopped", "failed"]
ALIVE = ("queued", "in_progress")

_SELECT_RUNS = """
    SELECT runs.*, (SELECT task_id FROM mirrors WHERE run_id = runs.id) AS clearml_id, (
        SELECT id FROM runs later
        WHERE later.output = runs.output AND later.status = 'completed' AND later.finished > runs.finished
    ) AS replaced_by FROM runs
"""


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    project: str
    tags: list[str]
    user: str
    output: str
    parameters: dict[str, Any]
    result: dict[str, Any] | None
    status: Status
    status_reason: str
    step: int
    total_steps: int | None
    created: float
    updated: float
    finished: float | None
    archived: bool
    attempt: int
    """Counts from 1, and rises each time that the run is resumed."""
    facts: dict[str, Any]
    """About its machine, its code and its data."""
    seconds_per_step: float | None
    tokens_per_second: float | None
    tracking_problem: str
    clearml_id: str | None
    replaced_by: str | None
    """A later run in this store that wrote its own adapter to the same folder."""

    def overwritten_by(self) -> str | None:
        """The run whose adapter is now in this one's folder, from whichever store."""
        writer = recorded_run(Path(self.output)).task_id
        return self.replaced_by if writer is None else writer if writer != self.id else None


def new_run_id(seed: str | None = None) -> str:
    """A seed always gives the same id in this store, and another in a colleague's, since both may reach one server."""
    if seed is None:
        return f"local-{uuid.uuid4().hex[:12]}"
    with transaction() as db:
        return f"local-{digest_of(db.execute('SELECT id FROM store').fetchone()[0] + seed)[:12]}"


def is_run_id(text: str) -> bool:
    return re.fullmatch(r"local-[0-9a-f]{12}", text) is not None


def all_runs() -> list[Run]:
    return select_runs("ORDER BY created")


def queued_runs() -> list[Run]:
    return select_runs("WHERE status = 'queued' ORDER BY created")


def runs_starting_with(prefix: str, limit: int = 10) -> list[Run]:
    """By the local id, with or without its local-, or by the id of the run's ClearML task."""
    clauses = """
        WHERE id IN (
            SELECT id FROM runs WHERE id >= ?1 AND id < ?1 || '~'
            UNION SELECT id FROM runs WHERE id >= 'local-' || ?1 AND id < 'local-' || ?1 || '~'
            UNION SELECT run_id FROM mirrors WHERE task_id >= ?1 AND task_id < ?1 || '~'
        ) ORDER BY id LIMIT ?2
    """
    return select_runs(clauses, [prefix, limit])


def find_run(id_or_prefix: str) -> Run:
    runs = runs_starting_with(id_or_prefix, limit=2)
    if not runs:
        raise NotFound("task_not_found", f"No run has the id {id_or_prefix}.", "See: mlkit tasks list --source local")
    if len(runs) > 1 and runs[0].id != id_or_prefix:
        raise BadInput("ambiguous_id", f"Several ids begin with {id_or_prefix}.", "Give more of the id.")
    return runs[0]


def select_runs(clauses: str, values: Sequence[Any] = ()) -> list[Run]:
    end_dead_runs()
    with transaction() as db:
        rows = [dict(row) for row in db.execute(_SELECT_RUNS + clauses, values)]
    for row in rows:
        del row["stop_wanted"]
        row |= {column: json.loads(row[column] or "null") for column in ("tags", "parameters", "result", "facts")}
        row["archived"] = bool(row["archived"])
    return [Run(**row) for row in rows]


def request_stop(run_id: str) -> None:
    with transaction() as db:
        db.execute("UPDATE runs SET stop_wanted = 1 WHERE id = ? AND status IN (?, ?)", (run_id, *ALIVE))


def update_run(run_id: str, **columns: Any) -> None:
    with transaction() as db:
        db.execute(
            f"UPDATE runs SET {', '.join(f'{name} = :{name}' for name in columns)} WHERE id = :id",
            columns | {"id": run_id},
        )


def delete_run(run_id: str) -> None:
    with transaction() as db:
        db.execute("DELETE FROM runs WHERE id = ?", (run_id,))


def complete_run(run_id: str, figures: Mapping[str, float]) -> None:
    now = time.time()
    with transaction(durable=True) as db:
        add_points(db, run_id, SINGLE_STEP, {(SINGLE_VALUES, name): value for name, value in figures.items()})
        query = "UPDATE runs SET status = 'completed', status_reason = '', finished = ?1, updated = ?1 WHERE id = ?2"
        db.execute(query, (now, run_id))


def complete_if_saved(run_id: str, output: Path) -> bool:
    """For a run that was cut off: it has finished if its adapter is in its folder."""
    if (output / STAGING).exists():
        with suppress(MlkitError, OSError), sole_writer(output):  # which clears up after an interrupted write
            pass
    if (recorded := recorded_run(output)).task_id == run_id:
        complete_run(run_id, recorded.figures)
    return recorded.task_id == run_id


def end_dead_runs() -> None:
    """A live run holds its lock, so a run in progress whose lock is free has lost its process."""
    with transaction() as db:
        alive = db.execute("SELECT id, output, updated FROM runs WHERE status IN (?, ?)", ALIVE).fetchall()
    for run_id, output, updated in alive:
        if not is_held(run_id) and not complete_if_saved(run_id, Path(output)):
            with transaction() as db:  # matching on `updated` spares a run that ended or resumed since the query above
                db.execute(
                    "UPDATE runs SET status = 'failed', status_reason = ?, result = NULL, finished = updated"
                    " WHERE id = ? AND updated = ?",
                    ("The training process died.", run_id, updated),
                )
