"""Training runs: their state, metrics and log."""

import getpass
import json
import math
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from filelock import Timeout

from mlkit_core.errors import BadInput, Interrupted, MlkitError, NotFound, explain
from mlkit_core.locks import is_held, named_lock
from mlkit_core.store.database import transaction
from mlkit_core.text import digest_of

Status = Literal["queued", "in_progress", "completed", "stopped", "failed"]
ALIVE = ("queued", "in_progress")
Series = tuple[str, str]
"""A metric and its variant, such as ("loss", "train")."""


_SELECT_RUNS = """
    SELECT *, (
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
    replaced_by: str | None
    """A later run that wrote its own adapter to the same folder."""


def new_run_id(seed: str | None = None) -> str:
    return f"local-{(digest_of(seed) if seed else uuid.uuid4().hex)[:12]}"


def all_runs() -> list[Run]:
    return _select_runs("ORDER BY created")


def queued_runs() -> list[Run]:
    return _select_runs("WHERE status = 'queued' ORDER BY created")


def find_run(id_or_prefix: str) -> Run:
    runs = _select_runs("WHERE substr(id, 1, length(?1)) = ?1 ORDER BY id LIMIT 2", id_or_prefix)
    if not runs:
        raise NotFound("task_not_found", f"No run has the id {id_or_prefix}.", "See: mlkit tasks list --source local")
    if len(runs) > 1 and runs[0].id != id_or_prefix:
        raise BadInput("ambiguous_id", f"Several ids begin with {id_or_prefix}.", "Give more of the id.")
    return runs[0]


def _select_runs(clauses: str, *values: str) -> list[Run]:
    _mark_dead_runs()
    with transaction() as db:
        rows = [dict(row) for row in db.execute(_SELECT_RUNS + clauses, values)]
    for row in rows:
        del row["stop_wanted"]
        row |= {column: json.loads(row[column] or "null") for column in ("tags", "parameters", "result")}
    return [Run(**row) for row in rows]


def request_stop(run_id: str) -> None:
    with transaction() as db:
        db.execute("UPDATE runs SET stop_wanted = 1 WHERE id = ? AND status IN (?, ?)", (run_id, *ALIVE))


def _mark_dead_runs() -> None:
    """A live run holds its lock, so a run in progress whose lock is free has lost its process."""
    with transaction() as db:
        for run_id, updated in db.execute("SELECT id, updated FROM runs WHERE status IN (?, ?)", ALIVE).fetchall():
            if not is_held(run_id):
                # Matching on `updated` spares a run that finished or resumed since the query above.
                db.execute(
                    "UPDATE runs SET status = 'failed', status_reason = ?, finished = updated"
                    " WHERE id = ? AND updated = ?",
                    ("The training process died.", run_id, updated),
                )


class RunRecorder:
    """Writes one run to the store."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id

    def log(self, text: str, level: Literal["info", "warning", "error"] = "info") -> None:
        with transaction() as db:
            db.execute(
                "INSERT INTO logs (run_id, level, text, time) VALUES (?, ?, ?, ?)", (self.id, level, text, time.time())
            )

    def start_at(self, step: int, total_steps: int, parameters: Mapping[str, Any]) -> None:
        """Record the resolved settings, and forget points past `step`: a resumed run takes those steps again."""
        with transaction() as db:
            db.execute("DELETE FROM metrics WHERE run_id = ? AND step > ?", (self.id, step))
        self._update(step=step, total_steps=total_steps, parameters=json.dumps(parameters))

    def report(self, step: int, values: Mapping[Series, float]) -> None:
        now = time.time()
        points = [
            (self.id, *series, step, value if math.isfinite(value) else None, now) for series, value in values.items()
        ]
        with transaction() as db:
            db.executemany("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?, ?, ?, 0)", points)
            db.execute("UPDATE runs SET step = ?, updated = ? WHERE id = ?", (step, now, self.id))

    def stop_wanted(self) -> bool:
        with transaction() as db:
            return bool(db.execute("SELECT stop_wanted FROM runs WHERE id = ?", (self.id,)).fetchone()[0])

    def set_queued(self, queued: bool) -> None:
        self._update(status="queued" if queued else "in_progress")

    def complete(self, result_json: str) -> None:
        self._update(status="completed", result=result_json, finished=time.time())

    def fail(self, error: MlkitError) -> None:
        stopped = isinstance(error, Interrupted)
        self._update(status="stopped" if stopped else "failed", status_reason=str(error), finished=time.time())
        self.log(str(error), "info" if stopped else "error")

    def _update(self, **columns: str | float) -> None:
        columns["updated"] = time.time()
        assignments = ", ".join(f"{name} = :{name}" for name in columns)
        with transaction() as db:
            db.execute(f"UPDATE runs SET {assignments} WHERE id = :id", {**columns, "id": self.id})


@contextmanager
def recording(
    run_id: str, *, name: str, project: str, tags: Sequence[str], output: str, parameters: Mapping[str, Any]
) -> Iterator[RunRecorder]:
    """Create or reopen a run. An exception that leaves the block marks it as stopped or failed."""
    try:
        held = named_lock(run_id).acquire(timeout=1)
    except Timeout:
        hint = f"Stop it with: mlkit optimize cancel {run_id}"
        raise BadInput("run_in_progress", f"The run {run_id} is still in progress.", hint) from None
    with held:
        now = time.time()
        with transaction() as db:
            db.execute(
                """
                INSERT INTO runs (id, name, project, tags, user, output, parameters, status, created, updated)
                VALUES (?, ?, ?, ?, ?, ?, ?, 'in_progress', ?, ?)
                ON CONFLICT (id) DO UPDATE SET status = 'in_progress', status_reason = '', stop_wanted = 0,
                    finished = NULL, output = excluded.output, updated = excluded.updated
                """,
                (run_id, name, project, json.dumps(list(tags)), _user(), output, json.dumps(parameters), now, now),
            )
        recorder = RunRecorder(run_id)
        try:
            yield recorder
        except BaseException as error:
            # On a full disk this write fails too; the freed lock then marks the run as failed.
            with suppress(MlkitError):
                recorder.fail(explain(error))
            raise


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
