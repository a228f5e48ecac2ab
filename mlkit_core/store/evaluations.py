"""Stores the evaluations of a run's adapter, each as the last point of a series that is named after its data."""

import json
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mlkit_core.store.database import transaction
from mlkit_core.store.history import Series, add_points
from mlkit_core.store.runs import Run

METHODS_FACT = "evaluation_methods"
"""Under this key, a run's facts have a digest for each evaluated series, of the rows and the settings behind it."""


class Evaluation(NamedTuple):
    data_name: str
    values: Mapping[str, float]
    methods: Mapping[str, str]
    """Two runs' values can be compared if their digests here are the same."""
    description: str
    """This sentence goes into the run's log."""

    @property
    def points(self) -> dict[Series, float]:
        return {(self.data_name, name): value for name, value in self.values.items()}


def store_evaluation(run: Run, evaluation: Evaluation) -> None:
    """Add an evaluation to a run. A figure that the run already has for data of that name is replaced."""
    facts = {METHODS_FACT: {evaluation.data_name: dict(evaluation.methods)}}
    with transaction() as db:
        add_points(db, run.id, run.step, evaluation.points)
        db.execute("UPDATE runs SET facts = json_patch(facts, ?) WHERE id = ?", (json.dumps(facts), run.id))
        entry = (run.id, evaluation.description, time.time())
        db.execute("INSERT INTO logs (run_id, level, text, time) VALUES (?, 'info', ?, ?)", entry)


def methods_of(task_ids: Collection[str]) -> dict[str, dict[str, dict[str, str]]]:
    """Return the digests of these runs' evaluations, by run, data name and figure. An id may be local or ClearML's."""
    query = """
        SELECT wanted.value, json_extract(facts, ?) AS methods FROM json_each(?) AS wanted JOIN runs
        ON runs.id = coalesce((SELECT run_id FROM mirrors WHERE task_id = wanted.value), wanted.value)
        WHERE methods NOT NULL
    """
    with transaction() as db:
        rows = db.execute(query, (f"$.{METHODS_FACT}", json.dumps(list(task_ids))))
        return {task_id: json.loads(methods) for task_id, methods in rows}


def replaced_figures(run: Run, evaluation: Evaluation) -> list[str]:
    """Return the evaluation's figures that the run already has from other rows or settings."""
    earlier = run.facts.get(METHODS_FACT, {}).get(evaluation.data_name, {})
    return [name for name, method in evaluation.methods.items() if earlier.get(name, method) != method]
