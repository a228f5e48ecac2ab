"""Sends a run's points, log and samples. The store marks each as sent only once the server has taken it."""

import json
import time
from collections.abc import Mapping
from typing import Any

from clearml_ops.server.client import Client
from mlkit_core.store import history, mirrors
from mlkit_core.store.history import SINGLE_STEP, SINGLE_VALUES, MetricPoint, Series
from mlkit_core.store.runs import Run

BATCH = 2000
_SAMPLE_COLUMNS = {"prompt": "prompt", "reference": "reference", "base_reply": "before", "reply": "after"}


class Events:
    def __init__(self, client: Client, task_id: str) -> None:
        self._client, self._task_id = client, task_id

    def send_points(self, run_id: str) -> None:
        while points := history.unsent_points(run_id, BATCH):
            self._client.add_events(list(map(self._point, points)))
            mirrors.mark_points_sent(run_id, points)

    def send_log(self, run_id: str) -> None:
        while entries := history.unsent_log(run_id, BATCH):
            self._client.add_events(
                [self._event("log", each.time, level=each.level, msg=each.text) for each in entries]
            )
            mirrors.mark_log_sent(entries)

    def send_values(self, step: int, values: Mapping[Series, float]) -> None:
        self._client.add_events(
            [self._point(MetricPoint(*series, step, value, time.time())) for series, value in values.items()]
        )

    def send_outcome(self, run: Run) -> None:
        """What a finished run has beside its series."""
        result = run.result or {}
        figures = {
            "tokens_per_second": result.get("train_seconds") and result["tokens"] / result["train_seconds"],
            "peak_memory_mib": result.get("peak_bytes") and result["peak_bytes"] / 2**20,
        }
        self.send_values(SINGLE_STEP, {(SINGLE_VALUES, name): value for name, value in figures.items() if value})
        if samples := result.get("samples"):
            cells = [[sample[key] or "" for sample in samples] for key in _SAMPLE_COLUMNS]
            table = {"type": "table", "header": {"values": list(_SAMPLE_COLUMNS.values())}, "cells": {"values": cells}}
            plot = json.dumps({"data": [table], "layout": {"title": "Sample replies"}})
            event = self._event("plot", time.time(), metric="samples", variant="val", iter=run.step, plot_str=plot)
            self._client.add_events([event])

    def _point(self, point: MetricPoint) -> dict[str, Any]:
        if point.value is None:  # the server refuses a NaN, and the SDK would store it as 0
            text = f"{point.metric}/{point.variant} is not finite at step {point.step}"
            return self._event("log", point.time, level="warning", msg=text)
        fields = {"metric": point.metric, "variant": point.variant, "iter": point.step, "value": point.value}
        return self._event("training_stats_scalar", point.time, **fields)

    def _event(self, kind: str, seconds: float, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "task": self._task_id, "timestamp": int(seconds * 1000), **fields}
