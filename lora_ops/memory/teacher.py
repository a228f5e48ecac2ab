"""Divides a device's memory between a student and its teacher.

Both keep their weights for the whole run, and take turns with the memory that is left.
"""

from dataclasses import replace
from typing import cast

from lora_ops.architectures.execution import choose_precision
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import DType
from lora_ops.memory.footprint import CheckpointPolicy
from lora_ops.memory.planner import USABLE_SHARE, MemoryPlan, Planner


def teacher_dtypes(student_dtype: str, spec: ModelSpec) -> tuple[DType, DType]:
    """Return the compute dtype and the weights' dtype to ask for. The teacher computes as its student does."""
    if student_dtype == "bfloat16":
        return "bfloat16", "auto"
    if student_dtype == "float16":  # This teacher may overflow in float16, although the student does not.
        return "auto", "auto"
    # The weights are held as they would be on a device whose own dtype is float32.
    precision = choose_precision("auto", "auto", "float32", spec)
    return "float32", cast(DType, precision.weight_dtype)


def with_teacher(student: Planner, teacher: Planner, step_tokens: int) -> tuple[Planner, MemoryPlan]:
    """Plan for the teacher in the memory that the student can spare. Return the student's planner for what is left.

    The student comes first, because it reads its weights for every token that it samples, and the teacher only once.
    """
    footprint = student.footprint
    efficient_tokens = max(student.longest_row, min(step_tokens, footprint.tiling.efficient_tokens))
    student_step = max(footprint.step_bytes(efficient_tokens, CheckpointPolicy(0)), student.generation.wanted_bytes)

    def plan_teacher(reserved: int) -> MemoryPlan:
        budget = replace(student.budget, reserved=reserved, host_bytes=None)
        return replace(teacher, budget=budget).choose(footprint.tiling.micro_batch_tokens, step_tokens=step_tokens)

    # The teacher's planner leaves room for the teacher's own step. A first plan shows how large that is. If the
    # student's step is larger, a second plan reserves the difference too, with its allowance for fragmentation.
    plan = plan_teacher(footprint.setup.resident_bytes)
    shortfall = int(max(0, student_step - plan.step_bytes) / USABLE_SHARE)
    plan = plan_teacher(footprint.setup.resident_bytes + shortfall)

    budget = replace(student.budget, reserved=plan.footprint.setup.resident_bytes)
    generation = student.generation._replace(least_bytes=max(student.generation.least_bytes, plan.step_bytes))
    return replace(student, budget=budget, generation=generation), plan
