"""Writes points through TensorBoard's and W&B's own libraries. A curve is named METRIC/VARIANT, as in ClearML."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from lora_ops.choices import Dashboard
from mlkit_core.links import require_no_link_below
from mlkit_core.store.history import SINGLE_VALUES, MetricPoint
from mlkit_core.store.run_file import TENSORBOARD_FOLDER
from mlkit_core.store.runs import Run


class DashboardWriter(Protocol):
    def add_points(self, points: Sequence[MetricPoint]) -> None:
        """Send some points, which are sorted by their step."""

    def close(self, run: Run, single_values: Mapping[str, float]) -> None:
        """Send the figures of a run that has ended, and wait until everything is written."""


class TensorBoardWriter:
    """Writes an event file in OUTPUT/tensorboard/RUN_ID."""

    def __init__(self, run: Run) -> None:
        self._output = Path(run.output)
        self._subfolder = Path(TENSORBOARD_FOLDER, run.id)
        self._file: Any = None
        """This is opened for the first point, so that the output folder stays empty until it has a checkpoint."""

    def add_points(self, points: Sequence[MetricPoint]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        if self._file is None:
            self._open(first=points[0])
        for point in points:
            value = Summary.Value(tag=_curve_name(point), simple_value=_value_of(point))
            self._file.add_event(Event(wall_time=point.time, step=point.step, summary=Summary(value=[value])))
        self._file.flush()

    def close(self, run: Run, single_values: Mapping[str, float]) -> None:
        for name, value in single_values.items():
            self.add_points([MetricPoint(SINGLE_VALUES, name, run.step, value, run.updated)])
        if self._file is not None:
            self._file.close()

    def _open(self, first: MetricPoint) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        require_no_link_below(self._output, self._subfolder / "events")
        self._file = EventFileWriter(str(self._output / self._subfolder))
        # This event makes TensorBoard forget the steps that a killed run took after its checkpoint.
        restart = SessionLog(status=SessionLog.START)
        first_new_step = first.step if first.variant == "train" else first.step + 1
        self._file.add_event(Event(wall_time=first.time, step=first_new_step, session_log=restart))


class WandbWriter:
    """Reports to the W&B run that has this run's id. W&B's environment variables choose the account and the mode."""

    def __init__(self, run: Run) -> None:
        import wandb

        project = os.environ.get("WANDB_PROJECT") if run.project == "mlkit" else None
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            name=run.name,
            project=project or re.sub(r"[/\\#?%:]", "-", run.project),  # W&B refuses these characters.
            tags=run.tags,
            config=run.parameters,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )
        # W&B drops a point whose own step is not above the last one, and a resumed run may repeat steps.
        self._run.define_metric("*", step_metric="step")

    def add_points(self, points: Sequence[MetricPoint]) -> None:
        for step, of_step in groupby(points, key=lambda point: point.step):
            self._run.log({"step": step} | {_curve_name(point): _value_of(point) for point in of_step})

    def close(self, run: Run, single_values: Mapping[str, float]) -> None:
        self._run.summary.update(dict(single_values))
        self._run.finish(exit_code=0 if run.status == "completed" else 1)


WRITERS: dict[Dashboard, Callable[[Run], DashboardWriter]] = {"tensorboard": TensorBoardWriter, "wandb": WandbWriter}


def _curve_name(point: MetricPoint) -> str:
    return f"{point.metric}/{point.variant}"


def _value_of(point: MetricPoint) -> float:
    return math.nan if point.value is None else point.value
