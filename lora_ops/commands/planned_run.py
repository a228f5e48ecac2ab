"""Describes the run that is being planned, and makes its planner for any device."""

import math
from typing import TYPE_CHECKING, NamedTuple

from lora_ops.architectures.execution import Execution, choose_execution, choose_precision
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from lora_ops.commands.requests import PlanRequest
from lora_ops.kernels.cpu.builds import is_built
from lora_ops.loading.adapter_files import Adapter
from lora_ops.loading.teacher import TeacherForm
from lora_ops.memory.generation import NO_GENERATION, generation_needs
from lora_ops.memory.planner import Budget, MemoryPlan, Planner, estimate
from lora_ops.memory.streaming import (
    cannot_stream,
    streaming_obstacle,
)
from lora_ops.memory.target import RUNTIME_BYTES, Target
from lora_ops.memory.teacher import teacher_dtypes, with_teacher
from lora_ops.objectives import DEFAULT_OBJECTIVES, objective_class, samples_replies
from lora_ops.objectives.interface import Objective

if TYPE_CHECKING:
    from lora_ops.commands.plan_data import PlannedData


class PlannedTeacher(NamedTuple):
    spec: ModelSpec
    adapter: Adapter | None
    form: TeacherForm


class PlannerOnDevice(NamedTuple):
    planner: Planner
    execution: Execution
    teacher: MemoryPlan | None


class PlannedRun(NamedTuple):
    """What is planned, whatever the device."""

    request: PlanRequest
    model: str
    spec: ModelSpec
    lora: LoraSpec
    length: int
    """The longest sequence has this many tokens."""
    data: "PlannedData | None"
    teacher: PlannedTeacher | None
    """This is None unless a teacher needs weights of its own."""

    @property
    def sampled_tokens(self) -> int:
        """Return how many of the longest sequence's tokens are a reply that the model samples."""
        return self.request.max_tokens if samples_replies(self.request.objective) else 0

    @property
    def rows_per_rank(self) -> int:
        """Return the rows in one rank's part of a step. Each sampled reply counts as a row, with its own prompt."""
        replies = self.request.group_size if self.sampled_tokens else 1
        return math.ceil(self.request.batch_size / self.request.nproc) * replies

    @property
    def objective(self) -> type[Objective]:
        """Return the objective's class. Without data, `auto` is planned for single replies."""
        name = self.data.settings.objective if self.data else self.request.objective
        return objective_class(DEFAULT_OBJECTIVES["replies"] if name == "auto" else name)

    @property
    def sequences_per_row(self) -> int:
        """Return 2 for preference pairs, which are planned as if their replies shared no prompt, and 1 otherwise."""
        return 2 if self.objective.data_kind == "pairs" else 1

    def planner_on(self, target: Target) -> PlannerOnDevice:
        """Return the planner for this run on a device, with what else the run would have there."""
        request = self.request
        spec = self.spec
        precision = choose_precision(request.dtype, request.weight_dtype, target.native_dtype, spec)
        execution = choose_execution(spec, self.lora, precision)
        quantized = request.quantize == "nf4" or spec.stored_in_4_bits
        shards = request.nproc if request.shard else 1
        obstacle = streaming_obstacle(spec.storage, execution, shards)
        if obstacle and request.stream_weights == "on":
            raise cannot_stream(obstacle)
        footprint = estimate(spec, self.lora, execution, target.device, quantized, shards, target.threads, is_built())
        generation = NO_GENERATION
        if self.sampled_tokens:
            generation = generation_needs(footprint.setup, self.length, self.rows_per_rank, execution.path == "fused")
        planner = Planner(
            footprint,
            Budget(target.memory, RUNTIME_BYTES[target.device], target.host_memory),
            "keep" if execution.path == "stock" else request.memory,
            longest_row=self.sequences_per_row * self.length,
            sequences_per_row=self.sequences_per_row,
            stream_weights=request.stream_weights,
            can_stream=obstacle is None,
            can_stream_vocabulary=not self.lora.changes_vocabulary(spec),
            generation=generation,
            sampled_tokens=self.sampled_tokens,
        )
        if self.teacher is None:
            return PlannerOnDevice(planner, execution, teacher=None)
        teacher_planner = self._teacher_planner(self.teacher, planner, execution, target)
        planner, teacher_plan = with_teacher(planner, teacher_planner, request.nproc * self.rows_per_rank * self.length)
        return PlannerOnDevice(planner, execution, teacher_plan)

    def _teacher_planner(
        self, teacher: PlannedTeacher, student: Planner, of_student: Execution, target: Target
    ) -> Planner:
        request = self.request
        spec = teacher.spec
        lora = teacher.form.lora
        precision = choose_precision(*teacher_dtypes(of_student.precision.dtype, spec), target.native_dtype, spec)
        execution = choose_execution(spec, lora, precision)
        obstacle = streaming_obstacle(spec.storage, execution, shards=1)
        if not obstacle and teacher.adapter:
            obstacle = teacher.adapter.streaming_obstacle
        if obstacle and request.teacher_stream_weights == "on":
            raise cannot_stream(obstacle)
        quantized = teacher.form.quantize == "nf4"
        return Planner(
            estimate(spec, lora, execution, target.device, quantized, 1, target.threads, is_built()),
            student.budget,
            "auto",
            longest_row=self.length,
            stream_weights=request.teacher_stream_weights,
            can_stream=obstacle is None,
            can_stream_vocabulary=not lora.changes_vocabulary(spec),
        ).for_evaluation()
