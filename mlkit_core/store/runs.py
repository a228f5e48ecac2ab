"""Finds training runs in the store, and changes their records."""

import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal

from mlkit_core.errors import BadInput, MlkitError, NotFound
from mlkit_core.files import STAGING, sole_writer
from mlkit_core.locks import is_held
from mlkit_core.spelling import command, flag
from mlkit_core.store.database import transaction
from mlkit_core.store.history import SINGLE_STEP, SINGLE_VALUES, add_points
from mlkit_core.store.run_file import recorded_run
from mlkit_core.text import digest_of

Status = Literal["queued", "in_progress", "completed", "stopped", "failed"]
ALIVE = ("queued", "in_progress")
GIVEN_SETTINGS_FACT = "given_settings"
"""This fact holds the settings that a run was given, so that it can be resumed before it has a checkpoint."""

_SELECT_RUNS = """
    SELECT runs.*, (SELECT task_id FROM mirrors WHERE run_id = runs.id) AS clearml_id, (
        SELECT id FROM runs later
        WHERE later.output = runs.output AND later.status = 'completed' AND later.finished > runs.finished
    ) AS replaced_by FROM runs
"""


class StopRequest(IntEnum):
    """What another process has asked of a live run."""

    NONE = 0
    STOP = 1
    """The run is to stop, with a checkpoint to resume from."""
    SAVE = 2
    """The run is to end for good, with the best adapter that it has so far."""


@dataclass(frozen=True)
class Run:
    """A training run as the store holds it."""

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
    """This counts from 1, and rises each time that the run is resumed."""
    facts: dict[str, Any]
    """These describe the run's machine, code and data."""
    seconds_per_step: float | None
    tokens_per_second: float | None
    tracking_problem: str
    clearml_id: str | None
    replaced_by: str | None
    """This later run in the same store wrote its own adapter to the same folder."""

    def overwritten_by(self) -> str | None:
        """Return the id of another run whose adapter is now in this one's folder, even a run from another store."""
        writer = recorded_run(Path(self.output)).task_id
        if writer is None:
            return self.replaced_by
        return None if writer == self.id else writer


def new_run_id(seed: str | None = None) -> str:
    """Return a random id, or the id that belongs to `seed`.

    A seed always gives the same id in this store, and another in a colleague's, since both may reach one server.
    """
    if seed is None:
        return f"local-{uuid.uuid4().hex[:12]}"
    with transaction() as db:
        store_id = db.execute("SELECT id FROM store").fetchone()[0]
    return f"local-{digest_of(store_id + seed)[:12]}"


def is_run_id(text: str) -> bool:
    """Return whether the text has the form of a local run's full id."""
    return re.fullmatch(r"local-[0-9a-f]{12}", text) is not None


def all_runs() -> list[Run]:
    """Return every run, the oldest first."""
    return select_runs("ORDER BY created")


def latest_run_in(output: Path) -> Run | None:
    """Return the run that was last started or resumed with this output folder."""
    return next(iter(select_runs("WHERE output = ? ORDER BY updated DESC LIMIT 1", [str(output)])), None)


def queued_runs() -> list[Run]:
    """Return the runs that are waiting for their turn, the oldest first."""
    return select_runs("WHERE status = 'queued' ORDER BY created")


def runs_starting_with(prefix: str, limit: int = 10) -> list[Run]:
    """Return the runs whose local id, with or without "local-", or whose ClearML id begins with `prefix`."""
    # ~ sorts after every character of an id, so each range matches a prefix and can use an index.
    clauses = """
        WHERE id IN (
            SELECT id FROM runs WHERE id >= ?1 AND id < ?1 || '~'
            UNION SELECT id FROM runs WHERE id >= 'local-' || ?1 AND id < 'local-' || ?1 || '~'
            UNION SELECT run_id FROM mirrors WHERE task_id >= ?1 AND task_id < ?1 || '~'
        ) ORDER BY id LIMIT ?2
    """
    return select_runs(clauses, [prefix, limit])


def find_run(id_or_prefix: str) -> Run:
    """Return the one run whose id begins with the text. Raise if there is none, or several."""
    runs = runs_starting_with(id_or_prefix, limit=2)
    if not runs:
        hint = f"See: {command('tasks list')} {flag('--source', 'local')}"
        raise NotFound("task_not_found", f"No run has the id {id_or_prefix}.", hint)
    if len(runs) > 1 and runs[0].id != id_or_prefix:
        raise BadInput("ambiguous_id", f"Several ids begin with {id_or_prefix}.", "Give more of the id.")
    return runs[0]


def select_runs(clauses: str, values: Sequence[Any] = ()) -> list[Run]:
    """Return the runs that SQL clauses such as WHERE select, after marking those whose process has died."""
    end_dead_runs()
    with transaction() as db:
        rows = [dict(row) for row in db.execute(_SELECT_RUNS + clauses, values)]
    for row in rows:
        del row["stop_wanted"]
        for column in ("tags", "parameters", "result", "facts"):
            row[column] = json.loads(row[column] or "null")
        row["archived"] = bool(row["archived"])
    return [Run(**row) for row in rows]


def request_stop(run_id: str, request: StopRequest = StopRequest.STOP) -> None:
    """Set the flag that a live run polls to learn that it should stop. A request to save is never taken back."""
    query = "UPDATE runs SET stop_wanted = max(stop_wanted, ?) WHERE id = ? AND status IN (?, ?)"
    with transaction() as db:
        db.execute(query, (request, run_id, *ALIVE))


def update_run(run_id: str, **columns: str | float | None) -> None:
    """Set columns of a run's row. The names go into the SQL, so they must never come from a user."""
    assignments = ", ".join(f"{name} = :{name}" for name in columns)
    with transaction() as db:
        db.execute(f"UPDATE runs SET {assignments} WHERE id = :id", columns | {"id": run_id})


def delete_run(run_id: str) -> None:
    """Delete a run with its metrics and its log. Its files are left alone."""
    with transaction() as db:
        db.execute("DELETE FROM runs WHERE id = ?", (run_id,))


def complete_run(run_id: str, metrics: Mapping[str, float]) -> None:
    """Mark a run as completed, durably, and store its final metrics."""
    now = time.time()
    with transaction(durable=True) as db:
        add_points(db, run_id, SINGLE_STEP, {(SINGLE_VALUES, name): value for name, value in metrics.items()})
        query = "UPDATE runs SET status = 'completed', status_reason = '', finished = ?1, updated = ?1 WHERE id = ?2"
        db.execute(query, (now, run_id))


def complete_if_saved(run_id: str, output: Path) -> bool:
    """Complete a run that was cut off after its adapter reached its folder, and return whether that was so."""
    if (output / STAGING).exists():
        # Reserving the folder finishes or undoes an interrupted write.
        with suppress(MlkitError, OSError), sole_writer(output):
            pass
    recorded = recorded_run(output)
    if recorded.task_id != run_id or recorded.checkpoint_step is not None:
        return False
    complete_run(run_id, recorded.figures)
    return True


def end_dead_runs() -> None:
    """Mark each run that has lost its process as failed, or as completed if its adapter was saved.

    A live run holds its lock, so a run in progress whose lock is free is dead.
    """
    with transaction() as db:
        alive = db.execute("SELECT id, output, updated FROM runs WHERE status IN (?, ?)", ALIVE).fetchall()
    for run_id, output, updated in alive:
        if not is_held(run_id) and not complete_if_saved(run_id, Path(output)):
            # Matching on `updated` spares a run that has ended or resumed since the query above.
            with transaction() as db:
                db.execute(
                    "UPDATE runs SET status = 'failed', status_reason = ?, result = NULL, finished = updated"
                    " WHERE id = ? AND updated = ?",
                    ("The training process died.", run_id, updated),
                )
