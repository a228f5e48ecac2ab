"""Sends a run's points, log and sample replies to its ClearML task, as the server's "events".

The store marks a point or a log entry as sent only once the server has taken it, so an outage loses nothing.
"""

import json
import time
from collections.abc import Mapping
from typing import Any

from clearml_ops.server.client import Client
from mlkit_core.store import history, mirrors
from mlkit_core.store.history import SINGLE_STEP, SINGLE_VALUES, MetricPoint, Series
from mlkit_core.store.runs import Run

EVENT_BATCH = 2000
_SAMPLE_COLUMNS = {"prompt": "prompt", "reference": "reference", "base_reply": "before", "reply": "after"}
"""This maps the keys of a sample to the headings of the table that shows the samples."""


class EventSender:
    """Sends events to one task."""

    def __init__(self, client: Client, task_id: str) -> None:
        self._client = client
        self._task_id = task_id

    def send_points(self, run_id: str) -> None:
        """Send the metric points that the server does not have yet."""
        while points := history.unsent_points(run_id, EVENT_BATCH):
            self._client.add_events([self._point_event(point) for point in points])
            mirrors.mark_points_sent(run_id, points)

    def send_log(self, run_id: str) -> None:
        """Send the log entries that the server does not have yet."""
        while entries := history.unsent_log(run_id, EVENT_BATCH):
            events = [self._event("log", entry.time, level=entry.level, msg=entry.text) for entry in entries]
            self._client.add_events(events)
            mirrors.mark_log_sent(entries)

    def send_values(self, step: int, values: Mapping[Series, float]) -> None:
        """Send values that the local store does not keep, such as the machine's load."""
        points = [MetricPoint(*series, step, value, time.time()) for series, value in values.items()]
        self._client.add_events([self._point_event(point) for point in points])

    def send_message(self, text: str) -> None:
        """Send a log entry that the local store does not keep."""
        self._client.add_events([self._event("log", time.time(), level="info", msg=text)])

    def send_outcome(self, run: Run) -> None:
        """Send a completed run's speed, peak memory and sample replies."""
        result = run.result or {}
        values = {}
        if result.get("train_seconds") and result["tokens"]:
            values[SINGLE_VALUES, "tokens_per_second"] = result["tokens"] / result["train_seconds"]
        if result.get("peak_bytes"):
            values[SINGLE_VALUES, "peak_memory_mib"] = result["peak_bytes"] / 2**20
        self.send_values(SINGLE_STEP, values)

        if samples := result.get("samples"):
            plot = _samples_table(samples)
            event = self._event("plot", time.time(), metric="samples", variant="val", iter=run.step, plot_str=plot)
            self._client.add_events([event])

    def _point_event(self, point: MetricPoint) -> dict[str, Any]:
        """Return the event for a point. One that is not finite becomes a warning in the log."""
        if point.value is None:  # The server refuses a NaN, and sending 0 as the SDK does would mislead.
            text = f"{point.metric}/{point.variant} is not finite at step {point.step}"
            return self._event("log", point.time, level="warning", msg=text)
        fields = {"metric": point.metric, "variant": point.variant, "iter": point.step, "value": point.value}
        return self._event("training_stats_scalar", point.time, **fields)

    def _event(self, kind: str, seconds: float, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "task": self._task_id, "timestamp": int(seconds * 1000), **fields}


def _samples_table(samples: list[dict[str, Any]]) -> str:
    """Return the sample replies as a table in Plotly's JSON, which is how ClearML stores plots."""
    columns = {heading: [sample[key] or "" for sample in samples] for key, heading in _SAMPLE_COLUMNS.items()}
    rewards = [sample.get("reward") for sample in samples]
    if any(reward is not None for reward in rewards):
        columns["reward"] = rewards
    table = {"type": "table", "header": {"values": list(columns)}, "cells": {"values": list(columns.values())}}
    return json.dumps({"data": [table], "layout": {"title": "Sample replies"}})
