"""Loads the data of a planned run, to learn its lengths and its number of steps."""

from typing import NamedTuple

from lora_ops.commands.requests import PlanRequest
from lora_ops.data.examples import Example, count_tokens, sequences_of
from lora_ops.data.sources import locate
from lora_ops.launch.objective import objective_for
from lora_ops.launch.precedence import given_settings
from lora_ops.launch.rollout_data import longest_group
from lora_ops.launch.settings import TrainSettings
from lora_ops.launch.training_data import load_training_data
from lora_ops.loading.pretrained import find_pretrained
from lora_ops.loading.teacher import find_teacher, require_same_tokens
from lora_ops.training.schedule import Schedule, ScheduleConfig
from lora_ops.training.state import TrainingState
from mlkit_core.progress import Progress

TIMED_STEPS = 3


class PlannedData(NamedTuple):
    settings: TrainSettings
    """In these settings the data's paths are absolute, and the objective is chosen."""
    examples: list[Example]
    """If the objective samples its own replies, these have the longest that it can draw."""
    schedule: Schedule

    @property
    def lengths(self) -> list[int]:
        """Return the length of every sequence."""
        return list(map(len, sequences_of(self.examples)))

    @property
    def tokens(self) -> int:
        """Return the number of tokens in all the steps."""
        whole_epochs = self.schedule.total_steps // self.schedule.steps_per_epoch
        last_steps = range(whole_epochs * self.schedule.steps_per_epoch, self.schedule.total_steps)
        in_last_steps = sum(count_tokens(self._batch(step)) for step in last_steps)
        return whole_epochs * count_tokens(self.examples) + in_last_steps

    def first_steps(self) -> list[list[Example]]:
        """Return the examples of the few steps that are timed."""
        return [self._batch(step) for step in range(min(TIMED_STEPS, self.schedule.total_steps))]

    def _batch(self, step: int) -> list[Example]:
        return [self.examples[index] for index in self.schedule.indices(step)]


def plan_data(request: PlanRequest, model: str, progress: Progress) -> PlannedData:
    """Load the data exactly as a run with the request's settings would."""
    settings = TrainSettings.parse(given_settings(request) | {"model": model, "data": locate(request.data)})
    pretrained = find_pretrained(model, revision=request.revision)
    data = load_training_data(settings, pretrained, TrainingState.new(task_id=""), progress)
    chosen = {"objective": objective_for(settings.objective, data.dataset), "max_length": data.dataset.max_length}
    schedule = Schedule(len(data.train), settings.pick(ScheduleConfig))
    if data.images:
        progress.warn("The plan leaves out the vision tower, which runs on each image once, before training begins.")
    examples = data.train
    if data.rollout_prompts:
        if settings.teacher:
            require_same_tokens(find_teacher(settings.teacher), pretrained)
        # Only their lengths matter, so the prompts of one length share a group.
        by_length = {len(prompt): prompt for prompt in data.train}
        groups = {key: longest_group(each, settings.group_size, settings.max_tokens) for key, each in by_length.items()}
        examples = [groups[len(prompt)] for prompt in data.train]
    return PlannedData(settings.model_copy(update=chosen), examples, schedule)
